"""Against FP64 products. Without a GPU, Triton's interpreter runs the kernels for few tokens."""

import pytest
import torch

pytest.importorskip("triton")

from fmha_serve.models.products.hopper_linear import HopperLinear
from fmha_serve.models.products.linear import Norm

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cuda" and torch.cuda.get_device_capability() != (9, 0):
    pytest.skip("these kernels are for SM90", allow_module_level=True)

DTYPES = (
    [torch.float16, torch.bfloat16] if DEVICE == "cuda" else [torch.float16]
)  # the interpreter has no BF16
SMALL = [
    (1, 70, 576, True),
    (1, 6, 5000, False),
    (1, 132, 64, False),
    (3, 70, 200, True),
    (32, 128, 256, False),
]
LARGE = [
    (1, 24576, 4096, False),
    (1, 1024, 28672, True),
    (17, 4096, 12288, False),
    (33, 6144, 1024, True),
    (64, 6144, 1024, False),
    (65, 6144, 1024, False),
    (512, 192, 64, False),
    (700, 3072, 576, True),
    (1157, 2 * 1416, 1000, False),
    (8192, 6144, 1024, False),
]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("tokens", "outputs", "inputs", "has_bias"),
    [*SMALL, *(pytest.param(*case, marks=pytest.mark.gpu) for case in LARGE)],
)
def test_every_form_of_the_product(dtype, tokens, outputs, inputs, has_bias):
    random = torch.Generator(DEVICE).manual_seed(0)

    def normal(*shape, size=1.0):
        return (torch.randn(shape, generator=random, device=DEVICE) * size).to(dtype)

    def assert_close(actual, exact):
        # The normed input, the gate, the up and the result are each rounded at most once.
        errors = (actual - exact).abs() / (exact.abs() + 4 * exact.square().mean().sqrt())
        assert errors.max() < 4 * torch.finfo(dtype).eps

    values, weight = normal(tokens, inputs, size=3), normal(outputs, inputs, size=inputs**-0.5)
    bias, norm = normal(outputs) if has_bias else None, Norm(normal(inputs), 0.5)
    linear, wide = HopperLinear(weight, bias), values.double()
    normed = wide / (wide.square().mean(1, keepdim=True) + norm.eps).sqrt() * norm.weight
    plain, of_normed = (x @ weight.double().T + (bias if has_bias else 0) for x in (wide, normed))
    gate, up = of_normed.chunk(2, dim=1)

    assert_close(linear(values), plain)
    assert_close(linear.normed(values, norm), of_normed)
    assert_close(linear.gated(values, norm), gate * gate.sigmoid() * up)
    before = normal(tokens + 1, outputs)
    residual = before.clone()
    linear.add_to(residual[:tokens], values)
    assert_close(residual[:tokens], before[:tokens] + plain)
    assert torch.equal(residual[tokens], before[tokens])
