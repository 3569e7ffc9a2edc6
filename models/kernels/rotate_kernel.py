"""From the QKV product to attention in one launch: head norm, RoPE, transform, quantisation and cache write.

It is in Gluon: left to choose layouts, Triton sends each stage of the transform through shared memory.
"""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fmha_serve.core import overlap
from fmha_serve.kvcache.write import Destination, value_heads
from fmha_serve.kvcache.write_kernel import (
    HEADS_PER_PROGRAM,
    indices,
    load_rows,
    page_format,
    store_rows,
    warps_for,
)
from fmha_serve.models.head_transform import HeadTransform, mixed_pairs

_ROWS = gl.constexpr(HEADS_PER_PROGRAM)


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
    counts = all_heads - kv_heads - value_heads(pages.layout), kv_heads, value_heads(pages.layout)
    rotate_and_write_heads[(num_tokens * programs_for(*counts),)](
        heads,
        heads.stride(0),
        torch.view_as_real(turns),
        norm_weights,
        transform.centre if transform else None,
        transform.gain if transform else None,
        pages.keys.as_pointers,
        pages.values.as_pointers,
        slots,
        1 / pages.keys.scale,
        1 / pages.values.scale,
        None,
        F=page_format(pages.layout),
        QUERY_HEADS=counts[0],
        VALUE_HEADS=counts[2],
        PAIRS=turns.shape[1],
        EPS=eps,
        MIX_STAGES=mixed_pairs(head_dim).bit_length() - 1,
        num_warps=warps_for(pages.layout),
        **overlap.launch_options(),
    )


def programs_for(*head_counts: int) -> int:
    """Of one token. No program has heads of two kinds."""
    return sum(-(-count // HEADS_PER_PROGRAM) for count in head_counts)


@gluon.jit
def rotate_and_write_heads(
    heads, token_stride, turns, norm_weights, centre, gain, key_pool, value_pool, slots, key_factor,
    value_factor, first_program, F: gl.constexpr, QUERY_HEADS: gl.constexpr, VALUE_HEADS: gl.constexpr,
    PAIRS: gl.constexpr, EPS: gl.constexpr, MIX_STAGES: gl.constexpr, OVERLAPPED: gl.constexpr,
):  # fmt: skip
    """A program takes some of one token's query heads, key heads or value heads.

    `first_program` is for a kernel that gives only the rest of its grid to this one.
    """
    QUERY_BLOCKS: gl.constexpr = (QUERY_HEADS + _ROWS - 1) // _ROWS
    KV_BLOCKS: gl.constexpr = (F.KV_HEADS + _ROWS - 1) // _ROWS
    BLOCKS: gl.constexpr = QUERY_BLOCKS + KV_BLOCKS + (VALUE_HEADS + _ROWS - 1) // _ROWS
    overlap.let_next_kernel_start(OVERLAPPED)
    program = gl.program_id(0)
    if first_program is not None:
        program -= first_program
    token, block = (program // BLOCKS).to(gl.int64), program % BLOCKS
    heads += token * token_stride
    slot = gl.load(slots + token)
    if block >= QUERY_BLOCKS + KV_BLOCKS:
        first = (block - QUERY_BLOCKS - KV_BLOCKS) * _ROWS
        overlap.wait_for_earlier_kernels(OVERLAPPED)
        x = load_rows(heads + (QUERY_HEADS + F.KV_HEADS) * F.HEAD_DIM, first, F)
        store_rows(value_pool, x, value_factor, (slot, first), F, F.INTERLEAVED)
    else:
        is_key = block >= QUERY_BLOCKS
        first = gl.where(is_key, QUERY_HEADS + (block - QUERY_BLOCKS) * _ROWS, block * _ROWS)
        rows, pair = indices(F.BLOCK_DIM // 2, 8)
        live = (first + rows < QUERY_HEADS + gl.where(is_key, F.KV_HEADS, 0)) & (pair < F.HEAD_DIM // 2)
        at = (first + rows) * F.HEAD_DIM + pair
        norms = _halves(norm_weights, at, live, F)
        centres, gains = _halves(centre, at, live, F), _halves(gain, at, live, F)
        overlap.wait_for_earlier_kernels(OVERLAPPED)
        low, high = _halves(heads, at, live, F)
        turns += token * (2 * PAIRS)
        cos, sin = _cos_and_sin(turns, pair % PAIRS, pair < 2 * PAIRS)
        scale = 1.0
        if norm_weights is not None:
            scale = gl.rsqrt(gl.sum(low * low + high * high, 1) / F.HEAD_DIM + EPS)[:, None]
            low, high = low * scale * norms[0], high * scale * norms[1]
        if 2 * PAIRS == F.HEAD_DIM:
            low, high = low * cos - high * sin, high * cos + low * sin
        else:
            source = (heads, (first + rows) * F.HEAD_DIM, live, scale)
            low = _turn_first_channels(low, pair, (cos, sin), source, norm_weights, PAIRS)
            if 2 * PAIRS > F.HEAD_DIM // 2:
                upper = pair + F.HEAD_DIM // 2
                turn = _cos_and_sin(turns, upper % PAIRS, upper < 2 * PAIRS)
                high = _turn_first_channels(high, upper, turn, source, norm_weights, PAIRS)
        if gain is not None:
            low, high = (low - centres[0]) * gains[0], (high - centres[1]) * gains[1]
            low, high = low + high, low - high
            for stage in gl.static_range(MIX_STAGES):
                low, high = _butterfly(low, pair, 1 << stage), _butterfly(high, pair, 1 << stage)
        low, high = low.to(heads.dtype.element_ty), high.to(heads.dtype.element_ty)
        if is_key:
            store_rows(
                key_pool, _side_by_side(low, high, F), key_factor, (slot, first - QUERY_HEADS), F, False
            )
        else:
            gl.store(heads + at, low, live)
            gl.store(heads + at + F.HEAD_DIM // 2, high, live)


@gluon.jit
def _halves(table, at, live, F: gl.constexpr):
    """The two halves of each head, from a table that may be absent."""
    if table is None:
        return 0.0, 0.0
    else:
        low, high = gl.load(table + at, live, 0.0), gl.load(table + at + F.HEAD_DIM // 2, live, 0.0)
        return low.to(gl.float32), high.to(gl.float32)


@gluon.jit
def _cos_and_sin(turns, pair, live):
    both = gl.load(turns.to(gl.pointer_type(gl.int64)) + pair, live, 0)
    return both.to(gl.int32).to(gl.float32, bitcast=True), (both >> 32).to(gl.int32).to(
        gl.float32, bitcast=True
    )


@gluon.jit
def _turn_first_channels(x, channel, turn, source, norm_weights, PAIRS: gl.constexpr):
    """RoPE of part of a head. A channel's partner is then another thread's, so it is loaded and normed again.

    One warp holds a whole head, so those loads precede the stores over them.
    """
    heads, head, live, scale = source
    at, is_turned = head + (channel + PAIRS) % (2 * PAIRS), live & (channel < 2 * PAIRS)
    partner = gl.load(heads + at, is_turned, 0.0).to(gl.float32) * scale
    if norm_weights is not None:
        partner *= gl.load(norm_weights + at, is_turned, 0.0).to(gl.float32)
    return gl.where(is_turned, x * turn[0] + gl.where(channel < PAIRS, -partner, partner) * turn[1], x)


@gluon.jit
def _butterfly(x, columns, DISTANCE: gl.constexpr):
    """Turns columns a and b, `DISTANCE` apart, into a + b and a - b. A sum keeps them in registers."""
    pairs = x.reshape(x.shape[0], x.shape[1] // (2 * DISTANCE), 2, DISTANCE)
    total = gl.sum(pairs, 2, keep_dims=True).broadcast_to(pairs.shape).reshape(x.shape)
    total = gl.convert_layout(total, x.type.layout, assert_trivial=True)
    return total + gl.where(columns & DISTANCE != 0, -2.0, 0.0) * x


@gluon.jit
def _side_by_side(low, high, F: gl.constexpr):
    both = gl.join(low, high).permute(0, 2, 1).reshape(_ROWS, F.BLOCK_DIM)
    if F.BLOCK_DIM > F.HEAD_DIM:  # the padding of `low` moves to the end
        _, dims = indices(F.BLOCK_DIM, 16)
        sources = dims + gl.where(dims < F.HEAD_DIM // 2, 0, (F.BLOCK_DIM - F.HEAD_DIM) // 2)
        both = gl.gather(both, gl.minimum(sources, F.BLOCK_DIM - 1).broadcast_to(both.shape), 1)
    return both
