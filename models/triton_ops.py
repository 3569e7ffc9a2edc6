"""The functions of `torch_ops`, each as one kernel that computes in FP32.

The number of tokens appears only in the grid, and every tensor starts on a 16-byte boundary.
So Triton has nothing to specialise on, and one compilation serves every batch.
"""

import torch
import triton
import triton.language as tl

from fmha_serve.core import overlap
from fmha_serve.kvcache.write import Destination
from fmha_serve.kvcache.write_kernel import load_rows, page_format, store_rows
from fmha_serve.models.head_transform import HeadTransform, mixed_pairs

_HEADS_PER_PROGRAM = 8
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
def _rotate_and_write(
    heads, turns, norm_weights, centre, gain, key_pool, value_pool, slots, key_factor, value_factor,
    F: tl.constexpr, QUERY_HEADS: tl.constexpr, ROWS: tl.constexpr, EPS: tl.constexpr,
    MIX_STAGES: tl.constexpr, OVERLAPPED: tl.constexpr,
):  # fmt: skip
    """A program takes some of one token's query heads, key heads or value heads."""
    QUERY_BLOCKS: tl.constexpr = (QUERY_HEADS + ROWS - 1) // ROWS
    KV_BLOCKS: tl.constexpr = (F.KV_HEADS + ROWS - 1) // ROWS
    overlap.let_next_kernel_start(OVERLAPPED)
    token = (tl.program_id(0) // (QUERY_BLOCKS + 2 * KV_BLOCKS)).to(tl.int64)
    block = tl.program_id(0) % (QUERY_BLOCKS + 2 * KV_BLOCKS)
    heads += token * ((QUERY_HEADS + 2 * F.KV_HEADS) * F.HEAD_DIM)
    rows = tl.arange(0, ROWS)[:, None]
    slot = tl.load(slots + token)
    if block >= QUERY_BLOCKS + KV_BLOCKS:
        kv_head = (block - QUERY_BLOCKS - KV_BLOCKS) * ROWS + rows
        overlap.wait_for_earlier_kernels(OVERLAPPED)
        x = load_rows(heads + (QUERY_HEADS + F.KV_HEADS + kv_head) * F.HEAD_DIM, kv_head < F.KV_HEADS, F)
        store_rows(value_pool, x, value_factor, slot, kv_head, F, F.INTERLEAVED)
    else:
        is_key = block >= QUERY_BLOCKS
        head = tl.where(is_key, QUERY_HEADS + (block - QUERY_BLOCKS) * ROWS, block * ROWS) + rows
        pair = tl.arange(0, F.BLOCK_DIM // 2)[None, :]
        live = (head < QUERY_HEADS + tl.where(is_key, F.KV_HEADS, 0)) & (pair < F.HEAD_DIM // 2)
        at = head * F.HEAD_DIM + pair
        norms, centres, gains = (
            _halves(norm_weights, at, live, F), _halves(centre, at, live, F), _halves(gain, at, live, F)
        )  # fmt: skip
        overlap.wait_for_earlier_kernels(OVERLAPPED)
        low, high = _halves(heads, at, live, F)
        parts = tl.arange(0, F.BLOCK_DIM)[None, :]
        turn = tl.load(turns + token * F.HEAD_DIM + parts, parts < F.HEAD_DIM, 0.0)
        cos, sin = turn.reshape(1, F.BLOCK_DIM // 2, 2).split()
        if norm_weights is not None:
            scale = tl.rsqrt(tl.sum(low * low + high * high, axis=1) / F.HEAD_DIM + EPS)[:, None]
            low, high = low * scale * norms[0], high * scale * norms[1]
        low, high = low * cos - high * sin, high * cos + low * sin
        if gain is not None:
            low, high = (low - centres[0]) * gains[0], (high - centres[1]) * gains[1]
            low, high = low + high, low - high
            for stage in tl.static_range(MIX_STAGES):
                low, high = _butterfly(low, 1 << stage), _butterfly(high, 1 << stage)
        low, high = low.to(heads.dtype.element_ty), high.to(heads.dtype.element_ty)
        if is_key:
            store_rows(key_pool, _side_by_side(low, high, F), key_factor, slot, head - QUERY_HEADS, F, False)
        else:
            tl.store(heads + at, low, live)
            tl.store(heads + at + F.HEAD_DIM // 2, high, live)


@triton.jit
def _halves(table, at, live, F: tl.constexpr):
    """The channels that RoPE pairs, from a table that may be absent."""
    if table is None:
        return 0.0, 0.0
    else:
        low, high = tl.load(table + at, live, 0.0), tl.load(table + at + F.HEAD_DIM // 2, live, 0.0)
        return low.to(tl.float32), high.to(tl.float32)


@triton.jit
def _side_by_side(low, high, F: tl.constexpr):
    rows = tl.join(low, high).permute(0, 2, 1).reshape(low.shape[0], F.BLOCK_DIM)
    if F.BLOCK_DIM > F.HEAD_DIM:  # the padding of `low` moves to the end
        dims = tl.arange(0, F.BLOCK_DIM)[None, :]
        sources = dims + tl.where(dims < F.HEAD_DIM // 2, 0, (F.BLOCK_DIM - F.HEAD_DIM) // 2)
        rows = tl.gather(rows, tl.minimum(sources, F.BLOCK_DIM - 1).broadcast_to(rows.shape), 1)
    return rows


@triton.jit
def _butterfly(x, DISTANCE: tl.constexpr):
    """Turns columns a and b, `DISTANCE` apart, into a + b and a - b. A sum keeps them in registers."""
    pairs = x.reshape(x.shape[0], x.shape[1] // (2 * DISTANCE), 2, DISTANCE)
    total = tl.sum(pairs, 2, keep_dims=True)
    is_second = tl.arange(0, 2)[None, None, :, None] == 1
    return tl.where(is_second, total - 2 * pairs, total).reshape(x.shape[0], x.shape[1])


@triton.jit
def swiglu(gate, up):
    return gate * tl.sigmoid(gate) * up


@triton.jit
def _silu_and_mul(gate_up, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAPPED: tl.constexpr):
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    overlap.let_next_kernel_start(OVERLAPPED)
    token = (tl.program_id(0) // BLOCKS).to(tl.int64)
    channels = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    live = channels < WIDTH
    at = gate_up + token * (2 * WIDTH) + channels
    overlap.wait_for_earlier_kernels(OVERLAPPED)
    gate, up = tl.load(at, live, 0.0).to(tl.float32), tl.load(at + WIDTH, live, 0.0).to(tl.float32)
    tl.store(out + token * WIDTH + channels, swiglu(gate, up), live)


def rms_norm(values: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    num_tokens, width = values.shape
    out, block = torch.empty_like(values), triton.next_power_of_2(width)
    num_warps = min(max(block // 1024, 1), 16)
    _rms_norm[(num_tokens,)](
        values, weight, out, eps, width, block, num_warps=num_warps, **overlap.launch_options()
    )
    return out


def rotate_and_write(
    heads: torch.Tensor,
    turns: torch.Tensor,
    norm_weights: torch.Tensor | None,
    eps: float,
    transform: HeadTransform | None,
    destination: Destination,
) -> None:
    pages, slots = destination
    num_tokens, all_heads, head_dim = heads.shape
    kv_heads = pages.layout.num_kv_heads
    query_heads = all_heads - 2 * kv_heads
    blocks = -(-query_heads // _HEADS_PER_PROGRAM) + 2 * -(-kv_heads // _HEADS_PER_PROGRAM)
    _rotate_and_write[(num_tokens * blocks,)](
        heads,
        torch.view_as_real(turns),
        norm_weights,
        transform.centre if transform else None,
        transform.gain if transform else None,
        pages.keys.as_pointers,
        pages.values.as_pointers,
        slots,
        1 / pages.keys.scale,
        1 / pages.values.scale,
        F=page_format(pages.layout),
        QUERY_HEADS=query_heads,
        ROWS=_HEADS_PER_PROGRAM,
        EPS=eps,
        MIX_STAGES=mixed_pairs(head_dim).bit_length() - 1,
        num_warps=2,
        **overlap.launch_options(),
    )


def silu_and_mul(gate_up: torch.Tensor) -> torch.Tensor:
    num_tokens, width = gate_up.shape[0], gate_up.shape[1] // 2
    out = gate_up.new_empty(num_tokens, width)
    grid = (num_tokens * -(-width // _CHANNELS_PER_PROGRAM),)
    _silu_and_mul[grid](gate_up, out, width, _CHANNELS_PER_PROGRAM, **overlap.launch_options())
    return out
