"""Random quantized matrices, each of which keeps the magnitude of its input."""

import math
from collections.abc import Sequence

import torch

from fmha_serve.kvcache.codecs import E2M1_MAGNITUDES, E4M3_MAX
from fmha_serve.models.products.fp8_scales import BLOCK, FP8, Scales, block_grid, fuse_scales
from fmha_serve.models.products.matrix import E8M0_BIAS, FOUR_BIT, Matrix, WeightFormat

_E2M1_POWER = sum(size**2 for size in E2M1_MAGNITUDES) / len(E2M1_MAGNITUDES)
_E4M3_POWER = E4M3_MAX**2 / 3
_GROUP_SCALES = 64.0, 448.0
"""The range of NVFP4's."""

_PIECE = 2**26
"""E4M3 is drawn in FP32, this many values at a time."""


def random_fp8(outputs: Sequence[int], inputs: int, has_blocks: bool, generator: torch.Generator) -> Matrix:
    def scales(size: int) -> Scales:
        shape, rows = (block_grid(size, inputs), BLOCK) if has_blocks else ((size, 1), 1)
        return Scales(torch.full(shape, (inputs * _E4M3_POWER) ** -0.5), rows)

    fused = fuse_scales(list(map(scales, outputs)), outputs)
    codes = torch.empty(sum(outputs), inputs, dtype=FP8, device=generator.device)
    _fill_e4m3(codes, -E4M3_MAX, E4M3_MAX, generator)
    return Matrix(WeightFormat.FP8, codes, fused.values.to(generator.device), fused.rows_per_scale)


def random_in_groups(format: WeightFormat, outputs: int, inputs: int, generator: torch.Generator) -> Matrix:
    matrix = Matrix.empty(format, outputs, inputs, generator.device)
    assert matrix.scales is not None
    if format in FOUR_BIT:
        matrix.values.random_(generator=generator)
    else:
        _fill_e4m3(matrix.values, -E4M3_MAX, E4M3_MAX, generator)
    power = 1 / (inputs * (_E2M1_POWER if format in FOUR_BIT else _E4M3_POWER))  # the scales' mean square
    if matrix.row_scales is not None:
        low, high = _GROUP_SCALES
        _fill_e4m3(matrix.scales, low, high, generator)
        matrix.row_scales.fill_(math.sqrt(3 * power / (low**2 + low * high + high**2)))
    else:  # the two powers of two around it, mixed to that mean square
        exponent = math.floor(math.log(power, 4))
        share = min(max((power / 4**exponent - 1) / 3, 0), 1)
        matrix.scales.bernoulli_(share, generator=generator).add_(exponent + E8M0_BIAS)
    return matrix


def _fill_e4m3(target: torch.Tensor, low: float, high: float, generator: torch.Generator) -> None:
    for piece in target.view(-1).split(_PIECE):
        piece.copy_(torch.empty_like(piece, dtype=torch.float32).uniform_(low, high, generator=generator))
