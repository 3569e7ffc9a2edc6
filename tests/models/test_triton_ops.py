"""On a GPU these run the compiled kernels, and elsewhere Triton's interpreter."""

import os
import subprocess
import sys

import pytest
import torch

pytest.importorskip("triton")

from fmha_serve.models import decoder, torch_ops, triton_ops
from fmha_serve.models.head_transform import HeadTransform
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
def test_add_rms_norm(dtype, width):
    (hidden, residual), weight = randn(2, 3, width, dtype=dtype), randn(width, dtype=dtype)
    exact = [tensor.to(torch.float32, copy=True) for tensor in (hidden, residual)]
    torch_ops.add_rms_norm(*exact, weight.float(), 0.1)
    triton_ops.add_rms_norm(hidden, residual, weight, 0.1)
    assert_close(hidden, exact[0])
    assert_close(residual, exact[1])


@each_dtype
@pytest.mark.parametrize(("rotated", "head_dim", "normed"), [(12, 64, False), (40, 128, True), (3, 80, True)])
def test_norm_and_rotate_changes_queries_and_keys_and_leaves_values(dtype, rotated, head_dim, normed):
    heads, angles = randn(3, rotated + 2, head_dim, dtype=dtype), randn(3, head_dim // 2)
    weights = randn(rotated, head_dim, dtype=dtype) if normed else None
    exact = heads.to(torch.float32, copy=True)
    torch_ops.norm_and_rotate(exact[:, :rotated], angles.cos(), angles.sin(), weights, 0.1)
    triton_ops.norm_and_rotate(heads[:, :rotated], angles.cos(), angles.sin(), weights, 0.1)
    assert_close(heads, exact)


@each_dtype
@pytest.mark.parametrize(
    ("rotated", "head_dim", "normed"),
    [(12, 64, False), (10, 128, True), (3, 80, True), (5, 96, False), (2, 256, True)],
)
def test_norm_and_rotate_ends_with_the_transform(dtype, rotated, head_dim, normed):
    heads, angles = randn(3, rotated + 2, head_dim, dtype=dtype), randn(3, head_dim // 2)
    weights = randn(rotated, head_dim, dtype=dtype) if normed else None
    centre, gain = randn(2, rotated, head_dim)
    arguments = angles.cos(), angles.sin(), weights, 0.1, HeadTransform(centre, gain / head_dim**0.5)
    exact = heads.to(torch.float32, copy=True)
    torch_ops.norm_and_rotate(exact[:, :rotated], *arguments)
    triton_ops.norm_and_rotate(heads[:, :rotated], *arguments)
    assert_close(heads, exact)


@each_dtype
@pytest.mark.parametrize("width", [96, 1536])
def test_silu_and_mul(dtype, width):
    gate_up = randn(3, 2 * width, dtype=dtype) * 4
    assert_close(triton_ops.silu_and_mul(gate_up), torch_ops.silu_and_mul(gate_up.float()))


@pytest.mark.skipif(DEVICE == "cuda", reason="on a GPU, every engine test runs the decoder on these kernels")
@pytest.mark.parametrize("variant", ["llama", "qwen3-yarn"])
def test_the_decoder_gives_the_same_tokens_on_these_kernels(variant, tmp_path, monkeypatch):
    monkeypatch.setattr(decoder, "_ops_for", lambda device: triton_ops)
    model, prompts = save_tiny_model(variant, tmp_path), random_prompts(7, 3)
    results = generate(start_engine(tmp_path, max_num_tokens=6), prompts, greedy(3))
    for prompt, result in zip(prompts, results, strict=True):
        assert_greedy(model, prompt, result.tokens)


COMPILE = """
import sys
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from fmha_serve.models import triton_ops as ops

rope = dict(EPS=1e-6, TOKEN_STRIDE=6144, NUM_HEADS=40, HALF=64, BLOCK_HEADS=8, BLOCK_HALF=64, MIX_STAGES=6)
for kernel, constants in [
    (ops.add_rms_norm_kernel, dict(EPS=1e-6, WIDTH=4096, BLOCK=4096)),
    (ops.norm_and_rotate_kernel, rope),
    (ops.norm_and_rotate_kernel, dict(rope, HALF=40, MIX_STAGES=3)),
    (ops.norm_and_rotate_kernel, dict(rope, norm_weights=None, centre=None, gain=None)),
    (ops.silu_and_mul_kernel, dict(WIDTH=12288, BLOCK=1024)),
]:
    types = dict.fromkeys(["cos", "sin", "centre", "gain"], "*fp32") | dict.fromkeys(constants, "constexpr")
    signature = {name: types.get(name, "*bf16") for name in kernel.arg_names}
    target = GPUTarget("cuda", int(sys.argv[1]), 32)
    compiled = triton.compile(ASTSource(kernel, signature, constants), target=target)
    assert compiled.asm["cubin"]
"""


@pytest.mark.parametrize("sm", ["80", "90"])
def test_the_kernels_compile(sm):
    # In a process of its own, since this one may have defined them for the interpreter.
    subprocess.run(
        [sys.executable, "-c", COMPILE, sm], env=os.environ | {"TRITON_INTERPRET": "0"}, check=True
    )
