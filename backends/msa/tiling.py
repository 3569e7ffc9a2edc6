"""The shapes of the sparse kernels. The rules come from measurements on an H100."""

from typing import NamedTuple

from fmha_serve.backends.native.tiling import MergeTiling, next_power_of_2
from fmha_serve.core.case import AttentionCase, Phase


class Shape(NamedTuple):
    rows: int
    warps: int
    programs_per_sm: int
    is_hopper: bool = False
    """The kernel is the one that is written for SM90."""

    max_registers: int | None = None

    @property
    def options(self) -> dict[str, int | None]:
        return {"ROWS": self.rows, "num_warps": self.warps, "num_stages": 2, "maxnreg": self.max_registers}


MERGE = MergeTiling(parts=8, heads=4, dims=128)


def score_shape(case: AttentionCase) -> Shape:
    """In verify, a tile holds all tokens of a request, so that its index keys are read once."""
    if case.phase is Phase.PREFILL:
        # With fewer rows, the tensor cores would wait for L2.
        return Shape(256, 8, 1, is_hopper=True) if case.device.sm == 90 else Shape(128, 4, 2)
    # Many programs with one block in flight each keep memory busier than a few with deep pipelines.
    rows = next_power_of_2(case.layer.num_kv_heads * case.query_len)
    return Shape(min(max(rows, 16), 128), 4, 6)


def select_piece(case: AttentionCase) -> int:
    """How many scores a warp holds. Prefill has enough warps to hide its loads, and decode has not."""
    return 256 if case.phase is Phase.PREFILL else 512


def attend_shape(case: AttentionCase) -> Shape:
    return Shape(64, 4, 3, is_hopper=True, max_registers=168) if case.device.sm == 90 else Shape(64, 4, 2)
