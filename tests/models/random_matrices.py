"""Matrices in every format, with every code and with scales that differ widely."""

import pytest
import torch

from fmha_serve.models.products.fp8_scales import FP8, block_grid
from fmha_serve.models.products.matrix import Matrix, WeightFormat

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# The interpreter has no BF16.
DTYPES = (torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu))


def normal(*shape, dtype=torch.float32, size=1.0):
    return (torch.randn(shape, device=DEVICE) * size).to(dtype)


def random_matrix(name, *shape, dtype):
    """It keeps its input's magnitude, more or less."""
    *experts, outputs, inputs = shape

    def integers(low, high, *sizes):
        return torch.randint(low, high, (*experts, *sizes), dtype=torch.uint8, device=DEVICE)

    def factors(*sizes):
        return (torch.rand(*experts, *sizes, device=DEVICE) + 0.2) / (100 * inputs**0.5)

    if name == "plain":
        return Matrix(WeightFormat.PLAIN, normal(*shape, dtype=dtype, size=inputs**-0.5))
    if "fp8" in name:
        codes = (integers(0, 127, outputs, inputs) | integers(0, 2, outputs, inputs) << 7).view(FP8)
    else:
        codes = integers(0, 256, outputs, inputs // 2)
    if name == "fp8-blocks":
        return Matrix(WeightFormat.FP8, codes, factors(*block_grid(outputs, inputs)), 128)
    if name == "fp8-rows":
        return Matrix(WeightFormat.FP8, codes, factors(outputs, 1))
    if name == "nvfp4":
        scales = integers(0, 127, outputs, inputs // 16).view(FP8)
        return Matrix(WeightFormat.NVFP4, codes, scales, row_scales=factors(outputs) / 2)
    top = (123 if name == "mxfp8" else 128) - inputs.bit_length() // 2
    return Matrix(WeightFormat(name), codes, integers(top - 6, top, outputs, inputs // 32))


def assert_close(actual, exact, name):
    """Inputs, inner values and results are each rounded once. FP8's block scales are rounded to BF16."""
    eps = torch.finfo(torch.bfloat16 if name == "fp8-blocks" else actual.dtype).eps
    errors = (actual - exact).abs() / (exact.abs() + 4 * exact.square().mean(1, keepdim=True).sqrt())
    assert errors.max() < 2 * eps
