"""On a GPU these run the compiled kernels, and elsewhere Triton's interpreter."""

import os
import subprocess
import sys

import pytest
import torch

pytest.importorskip("triton")

from fmha_serve.core.batch import NO_SLOT
from fmha_serve.core.case import Dtype, ScaleOrder
from fmha_serve.core.device import detect_device
from fmha_serve.kvcache.layout import PoolLayout
from fmha_serve.kvcache.pools import allocate_pools
from fmha_serve.kvcache.write import Destination
from fmha_serve.models import self_attention, torch_ops, triton_ops
from fmha_serve.models.activation import activate
from fmha_serve.models.feed_forward_spec import SWIGLU, ClampedSwiGlu, Situ
from fmha_serve.models.head_transform import HeadTransform
from fmha_serve.models.products import linear
from tests.engine.driving import generate, greedy, random_prompts, start_engine
from tests.models.tiny_models import assert_greedy, save_tiny_model

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Two roundings to the dtype. The interpreter truncates to bf16 where a GPU rounds.
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
each_dtype = pytest.mark.parametrize("dtype", TOLERANCES)


def randn(*shape, dtype=torch.float32):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE, dtype)


def assert_close(actual, exact):
    tolerance = TOLERANCES[actual.dtype]
    torch.testing.assert_close(actual.float(), exact, atol=tolerance, rtol=tolerance)


@each_dtype
@pytest.mark.parametrize("width", [576, 4096])
def test_rms_norm(dtype, width):
    values, weight = randn(3, width, dtype=dtype), randn(width, dtype=dtype)
    assert_close(triton_ops.rms_norm(values, weight, 0.1), torch_ops.rms_norm(values.float(), weight, 0.1))


@pytest.mark.parametrize(
    ("dtype", "kv_dtype", "query_heads", "kv_heads", "head_dim", "normed", "transformed"),
    [
        (torch.float32, "fp32", 9, 3, 64, False, False),
        (torch.bfloat16, "bf16", 32, 8, 128, True, False),
        (torch.float16, "fp16", 2, 1, 80, True, False),
        (torch.float32, "fp32", 10, 10, 96, False, True),
        (torch.float16, "fp8", 4, 2, 256, True, True),
        (torch.bfloat16, "nvfp4", 16, 8, 128, True, True),
        (torch.float16, "nvfp4", 3, 1, 80, False, True),
        (torch.float16, "fp8_nvfp4", 4, 4, 64, False, True),
    ],
)
@pytest.mark.parametrize("scale_order", ScaleOrder)
def test_rotate_and_write(dtype, kv_dtype, query_heads, kv_heads, head_dim, normed, transformed, scale_order):
    turned = query_heads + kv_heads
    heads, angles = randn(4, turned + kv_heads, head_dim, dtype=dtype), randn(4, head_dim // 2)
    centre, gain = randn(2, turned, head_dim)
    layout = PoolLayout(kv_heads, head_dim, 16, Dtype(kv_dtype), scale_order)
    slots = torch.tensor([37, NO_SLOT, 16, 63], device=DEVICE)
    results = []
    for ops in (triton_ops, torch_ops):
        pages, changed = allocate_pools({0: layout}, 4, detect_device(), {0: (0.5, 0.25)})[0], heads.clone()
        ops.rotate_and_write(
            changed,
            torch.polar(torch.full_like(angles, 1.25), angles),
            randn(turned, head_dim, dtype=dtype) if normed else None,
            0.1,
            HeadTransform(centre, gain / head_dim**0.5) if transformed else None,
            Destination(pages, slots),
        )
        cached = (
            side.read(torch.arange(4, device=DEVICE), torch.float32) for side in (pages.keys, pages.values)
        )
        results.append((changed[:, :query_heads], *cached))
    (queries, keys, values), (exact_queries, exact_keys, exact_values) = results
    assert_close(queries, exact_queries.float())
    assert torch.equal(values, exact_values)
    if not layout.kv_dtype.is_quantized:
        assert_close(keys.to(dtype), exact_keys)
    # A last bit that differs can send a value to the next code, but a wrong place or scale moves them all.
    assert (keys - exact_keys).norm() < 0.05 * exact_keys.norm()


@each_dtype
@pytest.mark.parametrize("width", [96, 1536])
@pytest.mark.parametrize("activation", [SWIGLU, ClampedSwiGlu(), Situ()])
def test_activate(dtype, width, activation):
    gate_up = randn(3, 2 * width, dtype=dtype) * 4
    assert_close(triton_ops.activate(gate_up, activation), activate(gate_up.float(), activation))


@pytest.mark.skipif(DEVICE == "cuda", reason="on a GPU, every engine test runs the decoder on these kernels")
@pytest.mark.parametrize("variant", ["llama", "qwen3-yarn"])
def test_the_decoder_gives_the_same_tokens_on_these_kernels(variant, tmp_path, monkeypatch):
    for module in (linear, self_attention):
        monkeypatch.setattr(module, "ops_for", lambda device: triton_ops)
    model, prompts = save_tiny_model(variant, tmp_path), random_prompts(7, 3)
    results = generate(start_engine(tmp_path, max_num_tokens=6), prompts, greedy(3))
    for prompt, result in zip(prompts, results, strict=True):
        assert_greedy(model, prompt, result.tokens)


COMPILE = """
import sys
import torch
from fmha_serve.core.case import Dtype
from fmha_serve.core.device import CPU
from fmha_serve.kvcache.layout import PoolLayout
from fmha_serve.kvcache.pools import allocate_pools
from fmha_serve.kvcache.write import Destination
from fmha_serve.models import triton_ops as ops
from fmha_serve.models.feed_forward_spec import Situ
from fmha_serve.models.head_transform import HeadTransform
from fmha_serve.models.products.matrix import Matrix, WeightFormat
from fmha_serve.models.products.packed_products import GpuPackedLinear
from tests.backends.compile_only import compile_without_running

built = []
compile_without_running(int(sys.argv[1]), built.append)
rows = torch.zeros(2, 4096, dtype=torch.bfloat16)
ops.rms_norm(rows, rows[0], 1e-6)
ops.activate(rows, Situ())
for dim, kv_dtype in [(128, Dtype.BF16), (80, Dtype.NVFP4)]:
    pages = allocate_pools({0: PoolLayout(2, dim, 16, kv_dtype)}, 1, CPU, {})[0]
    transform = HeadTransform(*torch.zeros(2, 6, dim)) if kv_dtype.is_quantized else None
    heads, turns = rows.new_zeros(1, 8, dim), torch.zeros(1, dim // 2, dtype=torch.complex64)
    destination = Destination(pages, torch.zeros(1, dtype=torch.int64))
    ops.rotate_and_write(heads, turns, None if transform else heads[0], 1e-6, transform, destination)
matrix = Matrix(WeightFormat.MXFP4, *(torch.zeros(32, width, dtype=torch.uint8) for width in (32, 2)))
for num_tokens in (1, 3):
    GpuPackedLinear(matrix).gated(rows.new_zeros(num_tokens, 64), None)
if sys.argv[1] == "90":
    from fmha_serve.models.products.hopper_linear import HopperLinear, Norm

    for num_tokens in (1, 2, 512):
        HopperLinear(rows.new_zeros(256, 4096)).gated(rows.new_zeros(num_tokens, 4096), Norm(rows[0], 1e-6))
    assert {"_one_token_product", "_few_tokens_product", "_gated_product"} < {kernel.name for kernel in built}
assert built and all(kernel.asm["cubin"] for kernel in built)
"""


@pytest.mark.parametrize("sm", ["80", "90"])
def test_the_kernels_compile(sm):
    # In a process of its own, since this one may have defined them for the interpreter.
    subprocess.run(
        [sys.executable, "-c", COMPILE, sm], env=os.environ | {"TRITON_INTERPRET": "0"}, check=True
    )
