"""Matrix products over FP8 weights.

Activations are rounded to FP8 as they come, with a scale for each token, or for each 128 inputs of a token
where the weight has block scales. That costs no more than a checkpoint's fixed scale, and never clips.
"""

import torch
import torch.nn.functional as F

from fmha_serve.kvcache.codecs import E4M3_MAX
from fmha_serve.models.products.fp8_scales import (
    BLOCK,
    FP8,
    SMALLEST_PEAK,
    Scales,
    by_input,
    has_fp8_products,
)
from fmha_serve.models.products.linear import Linear, plain_linear
from fmha_serve.models.products.matrix import Matrix


class Fp8Linear(Linear):
    """In plain torch. `kernels.fp8_kernels.GpuFp8Linear` computes the same."""

    def __init__(self, weight: torch.Tensor, scales: Scales, bias: torch.Tensor | None) -> None:
        self.weight = weight
        self.scales = scales
        self.bias = bias

    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        inputs, spans = values.shape[1], self.scales.num_spans
        sizes = values.float().abs()
        if spans > 1:
            sizes = F.pad(sizes, (0, -inputs % BLOCK))
        peaks = by_input(sizes.unflatten(1, (spans, -1)).amax(2).clamp_min(SMALLEST_PEAK), inputs)
        rounded = (values * (E4M3_MAX / peaks)).to(FP8).float() * (peaks / E4M3_MAX)
        product = rounded @ self.scales.apply(self.weight).T
        return (product if self.bias is None else product + self.bias).to(values.dtype)


def fp8_linear(matrix: Matrix, bias: torch.Tensor | None, dtype: torch.dtype) -> Linear:
    assert matrix.scales is not None
    weight, scales = matrix.values, Scales(matrix.scales, matrix.rows_per_scale)
    if not has_fp8_products(weight.device):
        return plain_linear(matrix.decode(dtype), bias)
    if not weight.is_cuda:
        return Fp8Linear(weight, scales, bias)
    from fmha_serve.models.kernels.fp8_kernels import GpuFp8Linear  # a CPU install has no Triton

    return GpuFp8Linear(weight, scales, bias)
