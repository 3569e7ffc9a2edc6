"""Picks a kernel and its shape for a case. The rules come from measurements on an H100."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from fmha_serve.core.case import AttentionCase, Dtype, Phase
from fmha_serve.kvcache.layout import bytes_per_token
from fmha_serve.kvcache.sharing import SharingRule

MIN_SAVED_BYTES = 48 << 20
"""Reading this much takes about as long as a launch for shared pages and the merge after it."""


class KernelKind(Enum):
    FEW_ROWS = "few_rows"
    MANY_ROWS = "many_rows"
    HOPPER = "hopper"


@dataclass(frozen=True)
class Tiling:
    kernel: KernelKind
    rows: int
    tile: int
    """Keys that a program takes in one step."""

    stages: int
    warps: int
    programs_per_sm: int
    max_registers: int | None
    grain: int
    """Work is divided among programs in multiples of this many keys."""

    segment_cost: int
    """What starting and finishing a segment costs, in grains."""

    min_grains: int
    """A program with less work than this spends more on its start and its part than on keys."""


class MergeTiling(NamedTuple):
    parts: int
    heads: int
    dims: int


MERGE_TILINGS = (
    MergeTiling(8, 4, 128),
    MergeTiling(16, 4, 64),
    MergeTiling(64, 1, 32),
    MergeTiling(512, 1, 16),
)
"""The more parts a token has, the fewer tokens there are, and the more programs each must be spread over."""

WIDE_MERGE_TILINGS = (
    MergeTiling(4, 4, 512),
    MergeTiling(8, 4, 256),
    MergeTiling(16, 4, 128),
    MergeTiling(64, 1, 64),
    MergeTiling(256, 1, 32),
)
"""For results as wide as MLA's latents, which would otherwise take several waves of programs."""


def next_power_of_2(number: int) -> int:
    return 1 << (number - 1).bit_length()


def choose_tiling(case: AttentionCase) -> Tiling:
    layer = case.layer
    rows = next_power_of_2(layer.group_size * case.query_len)
    if case.phase is Phase.PREFILL or rows > 128:
        rows = max(128, next_power_of_2(layer.group_size))
    if layer.head_dim not in (64, 128, 256):
        return _many_rows(case, rows)
    if rows * layer.head_dim <= 2048:  # the sums and queries of more rows would not fit a warp's registers
        return _few_rows(case, max(8, rows))
    if case.device.sm == 90 and rows <= 128 and (case.kv_dtype.is_quantized or case.kv_dtype is layer.dtype):
        return _hopper(case, max(64, rows))
    return _many_rows(case, rows)


def _few_rows(case: AttentionCase, rows: int) -> Tiling:
    head_dim = case.layer.head_dim
    share = min((4096 if case.kv_dtype.is_quantized else 2048) // head_dim, 512 // rows, case.page_size)
    share = max(16, share)  # about 4 KiB of keys for each warp, if their logits fit its registers
    # One tile in flight for each warp keeps memory busy; more only delay the start of other programs.
    # Unpacking NVFP4 takes more warps to hide, or more tiles where registers allow no more warps.
    is_light = rows * head_dim <= 1024
    is_nvfp4 = case.kv_dtype is Dtype.NVFP4
    per_sm = 3 if is_nvfp4 and is_light else 2
    stages = 2 if is_nvfp4 and not is_light else 1
    return Tiling(
        KernelKind.FEW_ROWS, rows, 4 * share, stages, 4, per_sm, 168 if per_sm == 3 else 255, share, 6, 8
    )


def _hopper(case: AttentionCase, rows: int) -> Tiling:
    is_wide = case.layer.head_dim > 128
    tile = 64 if is_wide else 128
    stages = 2 if rows == 64 and not is_wide else 1
    return Tiling(KernelKind.HOPPER, rows, tile, stages, 4, 1, 248 if rows == 64 else 168, tile, 1, 2)


def _many_rows(case: AttentionCase, rows: int) -> Tiling:
    tile = 64
    if case.layer.head_dim > 128:  # some cards have only 99 KiB of shared memory
        tile, rows = 32, max(min(rows, 64), next_power_of_2(case.layer.group_size))
    warps, per_sm = (8, 1) if rows >= 128 else (4, 2)
    return Tiling(KernelKind.MANY_ROWS, max(16, rows), tile, 2, warps, per_sm, None, tile, 2, 4)


def choose_merge(likely_parts: int, tilings: Sequence[MergeTiling] = MERGE_TILINGS) -> MergeTiling:
    return next((tiling for tiling in tilings if likely_parts <= tiling.parts), tilings[-1])


def sharing_rule(case: AttentionCase) -> SharingRule | None:
    if case.phase is Phase.PREFILL or case.layer.window:
        return None
    # The shared pass is bound by arithmetic, so the smaller the format the more requests it takes to gain.
    min_requests = {Dtype.FP8: 3, Dtype.FP8_NVFP4: 3, Dtype.NVFP4: 4}.get(case.kv_dtype, 2)
    return SharingRule(min_requests, 256, MIN_SAVED_BYTES // bytes_per_token(case.layer, case.kv_dtype))
