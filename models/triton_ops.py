"""The functions of `torch_ops`, each as one kernel that computes in FP32.

The number of tokens appears only in the grid, and every tensor starts on a 16-byte boundary.
So Triton has nothing to specialise on, and one compilation serves every batch.
"""

import torch
import triton
import triton.language as tl

from fmha_serve.core import overlap
from fmha_serve.models.feed_forward_spec import Activation
from fmha_serve.models.kernels.activation import activated, as_constant
from fmha_serve.models.kernels.rotate_kernel import rotate_and_write as rotate_and_write

_CHANNELS_PER_PROGRAM = 2048


@triton.jit
def _rms_norm(
    values, weight, out, EPS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAPPED: tl.constexpr
):
    overlap.let_next_kernel_start(OVERLAPPED)
    channels = tl.arange(0, BLOCK)
    live = channels < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + channels
    gain = tl.load(weight + channels, live)
    overlap.wait_for_earlier_kernels(OVERLAPPED)
    x = tl.load(values + at, live, 0.0).to(tl.float32)
    tl.store(out + at, x * tl.rsqrt(tl.sum(x * x) / WIDTH + EPS) * gain.to(tl.float32), live)


@triton.jit
def _activate(
    gate_up, out, ACTIVATION: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAPPED: tl.constexpr
):
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    overlap.let_next_kernel_start(OVERLAPPED)
    token = (tl.program_id(0) // BLOCKS).to(tl.int64)
    channels = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    live = channels < WIDTH
    at = gate_up + token * (2 * WIDTH) + channels
    overlap.wait_for_earlier_kernels(OVERLAPPED)
    gate, up = tl.load(at, live, 0.0).to(tl.float32), tl.load(at + WIDTH, live, 0.0).to(tl.float32)
    tl.store(out + token * WIDTH + channels, activated(gate, up, ACTIVATION), live)


def rms_norm(values: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    num_tokens, width = values.shape
    out, block = torch.empty_like(values), triton.next_power_of_2(width)
    num_warps = min(max(block // 1024, 1), 16)
    _rms_norm[(num_tokens,)](
        values, weight, out, eps, width, block, num_warps=num_warps, **overlap.launch_options()
    )
    return out


def activate(gate_up: torch.Tensor, activation: Activation) -> torch.Tensor:
    num_tokens, width = gate_up.shape[0], gate_up.shape[1] // 2
    out = gate_up.new_empty(num_tokens, width)
    grid = (num_tokens * -(-width // _CHANNELS_PER_PROGRAM),)
    _activate[grid](
        gate_up, out, as_constant(activation), width, _CHANNELS_PER_PROGRAM, **overlap.launch_options()
    )
    return out
