"""`latent_attention.rotate_and_write` in one launch: norm, RoPE, quantisation and cache write."""

import torch
import triton
import triton.language as tl

from fmha_serve.core import overlap
from fmha_serve.kvcache.write import Destination
from fmha_serve.kvcache.write_kernel import e4m3_bytes, in_range, page_format
from fmha_serve.models.products.linear import Norm

HEADS_PER_PROGRAM = 16


def rotate_and_write(
    heads: torch.Tensor, rows: torch.Tensor, turns: torch.Tensor, norm: Norm, destination: Destination
) -> None:
    (pages, slots), (num_tokens, num_heads, head_dim) = destination, heads.shape
    latent_dim = pages.layout.latent_dim
    rotary_dim, is_turned = rows.shape[1] - latent_dim, turns.shape[1] > 0
    blocks = 1 + is_turned * triton.cdiv(num_heads, HEADS_PER_PROGRAM)
    write_latents[(num_tokens * blocks,)](
        heads, heads.stride(0), rows, rows.stride(0), torch.view_as_real(turns) if is_turned else None,
        norm.weight, pages.keys.as_pointers[0], slots, 1 / pages.keys.scale,
        num_heads, head_dim, latent_dim, triton.next_power_of_2(latent_dim),
        rotary_dim, triton.next_power_of_2(rotary_dim), HEADS_PER_PROGRAM, blocks,
        norm.eps, page_format(pages.layout).LARGEST, num_warps=2, **overlap.launch_options(),
    )  # fmt: skip


@triton.jit
def write_latents(
    heads, heads_stride, rows, rows_stride, turns, gain, pool, slots, factor,
    NUM_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, LATENT: tl.constexpr, LATENT_BLOCK: tl.constexpr,
    ROTARY: tl.constexpr, ROTARY_BLOCK: tl.constexpr, HEADS: tl.constexpr, BLOCKS: tl.constexpr,
    EPS: tl.constexpr, LARGEST: tl.constexpr, OVERLAPPED: tl.constexpr,
):  # fmt: skip
    """A token's first program caches its row, and each of its others turns some query heads."""
    overlap.let_next_kernel_start(OVERLAPPED)
    token, block = (tl.program_id(0) // BLOCKS).to(tl.int64), tl.program_id(0) % BLOCKS
    rotary = tl.arange(0, ROTARY_BLOCK)[None, :]
    overlap.wait_for_earlier_kernels(OVERLAPPED)
    if block == 0:
        slot, channels = tl.load(slots + token), tl.arange(0, LATENT_BLOCK)
        row, cached = rows + token * rows_stride, pool + slot * (LATENT + ROTARY)
        latent = tl.load(row + channels, channels < LATENT, 0.0).to(tl.float32)
        key = _turned(row + LATENT + rotary, rotary < ROTARY, turns, token, ROTARY)
        gains = tl.load(gain + channels, channels < LATENT, 0.0).to(tl.float32)
        latent *= tl.rsqrt(tl.sum(latent * latent) / LATENT + EPS) * gains
        _store(cached + channels, latent * factor, (slot >= 0) & (channels < LATENT), LARGEST)
        _store(cached + LATENT + rotary, key * factor, (slot >= 0) & (rotary < ROTARY), LARGEST)
    else:
        head = (block - 1) * HEADS + tl.arange(0, HEADS)[:, None]
        at = heads + token * heads_stride + (head * HEAD_DIM + HEAD_DIM - ROTARY + rotary)
        live = (head < NUM_HEADS) & (rotary < ROTARY)
        tl.store(at, _turned(at, live, turns, token, ROTARY), live)


@triton.jit
def _turned(at, live, turns, token, ROTARY: tl.constexpr):
    """Loads [head, channel]. A token's turns hold a cosine and a sine where the channels hold a pair."""
    x = tl.load(at, live, 0.0).to(tl.float32)
    if turns is not None:
        channels = tl.arange(0, x.shape[1])[None, :]
        cos, sin = _pairs(tl.load(turns + token * ROTARY + channels, channels < ROTARY, 0.0))
        even, odd = _pairs(x)
        x = tl.join(even * cos - odd * sin, odd * cos + even * sin).reshape(x.shape)
    return x


@triton.jit
def _pairs(x):
    return x.reshape(x.shape[0], x.shape[1] // 2, 2).split()


@triton.jit
def _store(at, x, live, LARGEST: tl.constexpr):
    x = in_range(x, LARGEST)
    if at.dtype.element_ty == tl.uint8:
        x = e4m3_bytes(x)
    tl.store(at, x.to(at.dtype.element_ty), live)
