"""Picks the kernel and its shape for a case, by rule."""

from dataclasses import dataclass

from fmha_serve.core.case import AttentionCase, Dtype, LayerSpec, Phase
from fmha_serve.kvcache.layout import bytes_per_token
from fmha_serve.kvcache.sharing import SharingRule

MIN_SAVED_BYTES = 48 << 20


@dataclass(frozen=True)
class Tiling:
    kernel: str
    rows: int
    tile: int
    warps: int
    programs_per_sm: int
    stages: int = 3
    min_tiles: int = 2
    segment_cost: int = 1
    maxnreg: int | None = None
    merge: tuple[int, int, int, int] | None = None
    overlapped: bool = True
    registers: int = 232
    turns: bool = True
    ring: int = 2


def next_power_of_2(number: int) -> int:
    return 1 << (number - 1).bit_length()


def choose_tiling(case: AttentionCase) -> Tiling:
    layer = case.layer
    rows = next_power_of_2(layer.group_size * case.query_len)
    is_wide, is_regular = layer.head_dim > 128, layer.head_dim in (64, 128, 256)
    if case.phase is not Phase.PREFILL and is_regular and rows <= (8 if is_wide else 16):
        share = min(case.page_size, 32 if case.kv_dtype is Dtype.NVFP4 and not is_wide else 16)
        return Tiling("few", max(8, rows), 4 * share, 4, 3, stages=2)
    quantized = case.kv_dtype.is_quantized
    if (
        case.device.sm == 90
        and is_regular
        and layer.group_size <= 128
        and (quantized or case.kv_dtype is layer.dtype)
    ):
        if case.phase is Phase.PREFILL or rows > 64:
            return Tiling(
                "hopper",
                128,
                64 if is_wide else 128,
                4,
                1,
                1,
                maxnreg=168,
                registers=216 if quantized else 224,
            )
        if is_wide:
            return Tiling("hopper", 64, 64, 4, 1, 1, maxnreg=248, registers=248)
        return Tiling("hopper", 64, 64, 4, 2, 2, maxnreg=128, registers=176, min_tiles=4, segment_cost=2)
    if case.phase is Phase.PREFILL or rows > 64:
        return Tiling(
            "many",
            max(128, next_power_of_2(layer.group_size)),
            32 if is_wide else 64,
            8,
            1,
            2,
            min_tiles=4,
            segment_cost=2,
        )
    return Tiling("many", max(16, rows), 32 if is_wide else 64, 4, 2, 2, min_tiles=4, segment_cost=2)


def merge_tiling(layer: LayerSpec, num_merges: int) -> tuple[int, int, int, int]:
    return (32, 1, 64, 2)


def sharing_rule(case: AttentionCase) -> SharingRule | None:
    if case.phase is Phase.PREFILL or case.layer.window:
        return None
    # The shared pass is bound by arithmetic, so the smaller the format the more requests it takes to gain.
    min_requests = {Dtype.FP8: 3, Dtype.FP8_NVFP4: 3, Dtype.NVFP4: 4}.get(case.kv_dtype, 2)
    return SharingRule(min_requests, 256, MIN_SAVED_BYTES // bytes_per_token(case.layer, case.kv_dtype))
