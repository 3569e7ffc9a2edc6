"""Against FP64 products over the decoded weights. Without a GPU, Triton's interpreter runs the kernels."""

import pytest
import torch

pytest.importorskip("triton")

from fmha_serve.models.products import packed_products, packed_tilings
from fmha_serve.models.products.linear import Norm
from fmha_serve.models.products.packed_products import GpuPackedLinear
from tests.models.random_matrices import DEVICE, DTYPES, assert_close, normal, random_matrix

SMALL = [
    ("mxfp8", 1, 16, 3616, True),
    ("nvfp4", 1, 21, 80, False),
    ("mxfp4", 1, 144, 800, True),
    ("mxfp4", 3, 80, 160, True),
]
LARGE = [
    ("mxfp8", 1, 6144, 8192, False),
    ("nvfp4", 2, 1040, 2880, True),
    ("mxfp4", 16, 1001, 2880, True),
    ("nvfp4", 50, 2048, 1040, False),
    ("mxfp8", 1300, 1552, 1056, True),
]


@pytest.fixture(autouse=True)
def sms_without_a_gpu(monkeypatch):
    if DEVICE == "cpu":  # with so few, some of the small matrices are cut into slices and some are not
        monkeypatch.setattr(packed_tilings, "num_sms", lambda: 8)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("name", "tokens", "outputs", "inputs", "has_bias"),
    [*SMALL, *(pytest.param(*case, marks=pytest.mark.gpu) for case in LARGE)],
)
def test_every_form_of_the_product(dtype, name, tokens, outputs, inputs, has_bias):
    torch.manual_seed(0)
    values, matrix = normal(tokens, inputs, dtype=dtype), random_matrix(name, outputs, inputs, dtype=dtype)
    bias, norm = normal(outputs, dtype=dtype) if has_bias else None, Norm(normal(inputs), 0.5)
    linear = GpuPackedLinear(matrix, bias)
    plain, of_normed = (
        x.double() @ matrix.decode().double().T + (bias if has_bias else 0) for x in (values, norm(values))
    )

    assert_close(linear(values), plain, name)
    if outputs % 2 == 0:
        gate, up = of_normed.chunk(2, dim=1)
        assert_close(linear.gated(values, norm), gate * gate.sigmoid() * up, name)
    before = normal(tokens + 1, outputs, dtype=dtype)
    residual = before.clone()
    linear.add_to(residual[:tokens], values)
    assert_close(residual[:tokens], before[:tokens] + plain, name)
    assert torch.equal(residual[tokens], before[tokens])


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [5, 200])
def test_the_product_for_other_gpus_than_hopper(tokens, monkeypatch):
    for module in (packed_products, packed_tilings):
        monkeypatch.setattr(module, "is_hopper", lambda: False)
    torch.manual_seed(0)
    values = normal(tokens, 608, dtype=torch.bfloat16)
    matrix = random_matrix("nvfp4", 336, 608, dtype=values.dtype)  # no other test has cached its tiling
    assert_close(GpuPackedLinear(matrix)(values), values.double() @ matrix.decode().double().T, "nvfp4")


@pytest.mark.parametrize("name", ["mxfp8", "mxfp4", "nvfp4"])
def test_weights_are_unpacked_exactly(name):
    torch.manual_seed(0)
    dtype = torch.bfloat16 if DEVICE == "cuda" else torch.float16
    matrix = random_matrix(name, 32, 64, dtype=dtype)
    weights = GpuPackedLinear(matrix)(torch.eye(64, dtype=dtype, device=DEVICE)).T
    # NVFP4's second scale is applied last, in another order than `decode` has.
    rtol = torch.finfo(dtype).eps if name == "nvfp4" else 0
    torch.testing.assert_close(weights, matrix.decode(dtype), rtol=rtol, atol=2**-24)
