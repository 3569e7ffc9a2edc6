"""How the products over packed weights are cut into programs. The rules come from an H100.

As with every product, a tiling changes only where the number of tokens passes a power of two. The warm-up
relies on that.
"""

from typing import NamedTuple

import triton
from triton.language.target_info import cuda_capability_geq

from fmha_serve.models.kernels.gated_product import num_sms
from fmha_serve.models.products.packing import TILE_ROWS, UNIT, Coding

MOST_WARPS = 16
_MOST_STEPS = 16
"""A lone product takes enough warps for each to have no more steps than this."""

_PROGRAM_BYTES = 96 << 10
"""Of shared memory, which every GPU from SM80 on gives a program."""

_SM_BYTES, _RESERVED_BYTES = 228 << 10, 1 << 10
"""Hopper's shared memory, and what each program takes beyond its own."""

_FEW_PROGRAMS = 256
"""With fewer, an SM has no second program to run while one waits, so programs shrink and look further on."""


class Tiling(NamedTuple):
    """A program has `tiles` of weights and `tokens`, and takes `units` of each tile in a step."""

    warps: int
    tiles: int
    tokens: int
    units: int
    stages: int
    slices: int = 1
    spare_stages: int = 0


def is_hopper() -> bool:
    return bool(cuda_capability_geq(9) and not cuda_capability_geq(10))


def lone_tiling(coding: Coding, rows: int, experts: int) -> Tiling:
    """For that many rows of results from a token, each of which sums over that many experts."""
    units = 1 if coding.bits == 16 else 2
    # With 4 bits, unpacking takes almost as long as reading, so the busiest SM sets the time.
    halving_helps = _busiest(2 * rows * coding.tiles) <= 1.5 * _busiest(rows * coding.tiles)
    slices = 2 if coding.bits == 4 and halving_helps else 1
    programs, steps = rows * coding.tiles * slices, triton.cdiv(coding.units, units * slices)
    splits = min(triton.next_power_of_2(triton.cdiv(steps, _MOST_STEPS)), MOST_WARPS // experts)
    tiling = Tiling(splits * experts, splits * experts, 1, units, 4, slices)
    input_bytes = tiling.warps * slices * units * UNIT * 2
    stage_bytes = _weight_bytes(coding, tiling) + input_bytes
    stages = 4 if 4 * stage_bytes * programs <= 24 << 20 else 3  # more would not be in flight at once
    stages = min(stages, _PROGRAM_BYTES // stage_bytes, triton.cdiv(steps, splits))
    return _spread(coding, tiling._replace(stages=stages), programs, input_bytes)


def tiled_tiling(coding: Coding, tokens: int, matrices: int) -> Tiling:
    """For up to that many tokens on each of that many matrices."""
    width = 16 if tokens <= 16 else 64 if tokens <= 64 or not is_hopper() else 128
    height = matrices * triton.cdiv(tokens, width)
    is_small = coding.bits < 16 and height * triton.cdiv(coding.tiles, 4) < _FEW_PROGRAMS
    if width == 16:
        tiling = Tiling(4, 4, 16, 1 if coding.bits == 16 else 2, 6 if is_small else 4)
    elif width == 64:
        tiling = Tiling(4, 4, 64, 1, 6) if is_small else Tiling(4, 8, 64, 1, 4)
    else:
        tiling = Tiling(4, 4, 128, 1, 4) if is_small else Tiling(8, 8, 128, 1, 3)
    if matrices > 1:  # how many of them have tokens is not known
        return tiling
    return _spread(
        coding, tiling, height * triton.cdiv(coding.tiles, tiling.tiles), width * tiling.units * UNIT * 2
    )


def _busiest(programs: int) -> int:
    """The most that an SM gets, if they are shared evenly."""
    return int(triton.cdiv(programs, num_sms()))


def _least_bytes(programs: int) -> int:
    """With this much shared memory each, no SM of a Hopper GPU holds more than its share of the programs."""
    return _SM_BYTES // (_busiest(programs) + 1) - _RESERVED_BYTES + 1


def _weight_bytes(coding: Coding, tiling: Tiling) -> int:
    """Of one stage, with their scales."""
    scale_bytes = {0: 0, 16: 64}.get(coding.group, 32)
    return tiling.tiles * tiling.units * (TILE_ROWS * UNIT * coding.bits // 8 + scale_bytes)


def _spread(coding: Coding, tiling: Tiling, programs: int, input_bytes: int) -> Tiling:
    """Pads the shared memory. A kernel that starts while another runs would otherwise fill the first SMs
    that come free, and leave the last idle."""
    if not is_hopper():
        return tiling
    missing = _least_bytes(programs) - tiling.stages * (_weight_bytes(coding, tiling) + input_bytes)
    return tiling._replace(spare_stages=max(0, triton.cdiv(missing, input_bytes)))
