"""The functions of `torch_ops`, each as one kernel that computes in FP32.

The number of tokens appears only in the grid, and every tensor starts where its allocation starts.
So Triton has nothing to specialise on, and one compilation serves every batch.
"""

import torch
import triton
import triton.language as tl

from fmha_serve.models.head_transform import HeadTransform, mixed_pairs

_HEADS_PER_PROGRAM = 8
_CHANNELS_PER_PROGRAM = 1024


@triton.jit
def add_rms_norm_kernel(
    hidden, residual, weight, EPS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    channels = tl.arange(0, BLOCK)
    live = channels < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + channels
    gain = tl.load(weight + channels, live).to(tl.float32)
    total = tl.load(hidden + at, live, 0.0).to(tl.float32) + tl.load(residual + at, live, 0.0).to(tl.float32)
    tl.store(residual + at, total, live)
    tl.store(hidden + at, total * tl.rsqrt(tl.sum(total * total) / WIDTH + EPS) * gain, live)


@triton.jit
def norm_and_rotate_kernel(
    heads,
    cos,
    sin,
    norm_weights,
    centre,
    gain,
    EPS: tl.constexpr,
    TOKEN_STRIDE: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    MIX_STAGES: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    pair = tl.arange(0, BLOCK_HALF)[None, :]
    live = (head < NUM_HEADS) & (pair < HALF)
    within = head * (2 * HALF) + pair
    at = heads + token * TOKEN_STRIDE + within
    low = tl.load(at, live, 0.0).to(tl.float32)
    high = tl.load(at + HALF, live, 0.0).to(tl.float32)
    if norm_weights is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, axis=1) / (2 * HALF) + EPS)[:, None]
        low *= scale * tl.load(norm_weights + within, live).to(tl.float32)
        high *= scale * tl.load(norm_weights + within + HALF, live).to(tl.float32)
    cosine = tl.load(cos + token * HALF + pair, pair < HALF)
    sine = tl.load(sin + token * HALF + pair, pair < HALF)
    low, high = low * cosine - high * sine, high * cosine + low * sine
    if gain is not None:
        low = (low - tl.load(centre + within, live, 0.0)) * tl.load(gain + within, live, 0.0)
        high = (high - tl.load(centre + within + HALF, live, 0.0)) * tl.load(gain + within + HALF, live, 0.0)
        low, high = low + high, low - high
        for stage in tl.static_range(MIX_STAGES):
            low, high = _butterfly(low, 1 << stage), _butterfly(high, 1 << stage)
    tl.store(at, low, live)
    tl.store(at + HALF, high, live)


@triton.jit
def _butterfly(x, DISTANCE: tl.constexpr):
    """Turns columns a and b, `DISTANCE` apart, into a + b and a - b. A sum keeps them in registers."""
    pairs = x.reshape(x.shape[0], x.shape[1] // (2 * DISTANCE), 2, DISTANCE)
    total = tl.sum(pairs, 2, keep_dims=True)
    is_second = tl.arange(0, 2)[None, None, :, None] == 1
    return tl.where(is_second, total - 2 * pairs, total).reshape(x.shape[0], x.shape[1])


@triton.jit
def silu_and_mul_kernel(gate_up, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live = channels < WIDTH
    at = gate_up + token * (2 * WIDTH) + channels
    gate = tl.load(at, live, 0.0).to(tl.float32)
    up = tl.load(at + WIDTH, live, 0.0).to(tl.float32)
    tl.store(out + token * WIDTH + channels, gate * tl.sigmoid(gate) * up, live)


def add_rms_norm(hidden: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float) -> None:
    num_tokens, width = hidden.shape
    block = triton.next_power_of_2(width)
    num_warps = min(max(block // 512, 1), 16)
    add_rms_norm_kernel[(num_tokens,)](hidden, residual, weight, eps, width, block, num_warps=num_warps)


def norm_and_rotate(
    heads: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    norm_weights: torch.Tensor | None,
    eps: float,
    transform: HeadTransform | None = None,
) -> None:
    num_tokens, num_heads, head_dim = heads.shape
    half = head_dim // 2
    norm_and_rotate_kernel[num_tokens, triton.cdiv(num_heads, _HEADS_PER_PROGRAM)](
        heads,
        cos,
        sin,
        norm_weights,
        transform.centre if transform else None,
        transform.gain if transform else None,
        eps,
        TOKEN_STRIDE=heads.stride(0),
        NUM_HEADS=num_heads,
        HALF=half,
        BLOCK_HEADS=_HEADS_PER_PROGRAM,
        BLOCK_HALF=triton.next_power_of_2(half),
        MIX_STAGES=mixed_pairs(head_dim).bit_length() - 1,
        num_warps=2,
    )


def silu_and_mul(gate_up: torch.Tensor) -> torch.Tensor:
    num_tokens, width = gate_up.shape[0], gate_up.shape[1] // 2
    out = gate_up.new_empty(num_tokens, width)
    grid = num_tokens, triton.cdiv(width, _CHANNELS_PER_PROGRAM)
    silu_and_mul_kernel[grid](gate_up, out, width, _CHANNELS_PER_PROGRAM)
    return out
