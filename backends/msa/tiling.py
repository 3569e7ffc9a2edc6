"""The shapes of the sparse kernels. The rules come from measurements on an H100."""

from typing import NamedTuple

from fmha_serve.backends.native.tiling import MergeTiling, next_power_of_2
from fmha_serve.core.case import AttentionCase, Phase


class Shape(NamedTuple):
    rows: int
    stages: int
    warps: int
    programs_per_sm: int
    extra: dict = {}


class SelectShape(NamedTuple):
    piece: int
    warps: int


MERGE = MergeTiling(16, 4, 128)


def score_shape(case: AttentionCase) -> Shape:
    if case.phase is Phase.PREFILL:
        return Shape(256, 3, 8, 1) if case.device.sm == 90 else Shape(128, 2, 4, 2)
    rows = max(16, next_power_of_2(case.layer.num_kv_heads * case.query_len))
    return Shape(min(rows, 128), 3, 4, 3)


def select_shape(case: AttentionCase) -> SelectShape:
    return SelectShape(256, 1) if case.phase is Phase.PREFILL else SelectShape(512, 1)


def attend_shape(case: AttentionCase) -> Shape:
    return Shape(64, 0, 4, 3, {"maxnreg": 168}) if case.device.sm == 90 else Shape(64, 2, 4, 2)
