"""Attention for many rows on any architecture, with layouts and pipelining left to Triton."""

import triton
import triton.language as tl

from fmha_serve.backends.native.kernels import steps
from fmha_serve.backends.native.kernels.unpack import interleave, pair_order, unpack_rows
from fmha_serve.core import overlap


@triton.jit(do_not_specialize=["entries_at", "segments_at"])
def attend_many_rows(
    query, keys, values, results, tables, entries_at, segments_at, query_stride, logit_scale, out_scale,
    G: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    rows, dims, offsets = tl.arange(0, ROWS), tl.arange(0, G.BLOCK_DIM)[None, :], tl.arange(0, TILE)
    plan = steps.Tables(tables, tables + entries_at, tables + segments_at)
    overlap.let_next_kernel_start(G.OVERLAPPED)
    segment = steps.first_segment(plan, G)
    overlap.wait_for_earlier_kernels(G.OVERLAPPED)
    while segment.num_tokens > 0:
        q = _query_parts(query, query_stride, keys, segment, rows[:, None], G)
        peak = tl.full([ROWS], steps.LOGIT_FLOOR, tl.float32)
        total = tl.zeros([ROWS], tl.float32)
        acc = tl.zeros([ROWS, G.BLOCK_DIM], tl.float32)
        # Pages are looked up a step early, or the pipeline would spend half of its stages on them.
        pages = steps.find_pages(segment, segment.first_key + offsets, G)
        for start in tl.range(segment.first_key, segment.end_key, TILE, num_stages=STAGES):
            positions = start + offsets
            cache_rows = steps.cache_rows(pages, positions, segment, G)[:, None]
            pages = steps.find_pages(segment, positions + TILE, G)
            valid = positions[:, None] < segment.end_key
            if G.DENSE:
                v = _load_strided(values, cache_rows, valid, segment)
                logits = tl.zeros([ROWS, TILE], tl.float32)
                for part in tl.static_range(len(keys)):
                    logits = tl.dot(q[part], _load_strided(keys[part], cache_rows, valid, segment).T, logits)
            else:
                k = load_tile(keys, cache_rows, valid, G.KEY_PAIRS, G)
                v = load_tile(values, cache_rows, valid, G.VALUE_PAIRS, G)
                logits = tl.dot(q[0], k.to(q[0].dtype).T)
            logits = steps.cap_logits(logits, logit_scale, G)
            if steps.hides_keys(segment, start, start + TILE, G):
                logits = steps.mask_logits(logits, segment, rows[:, None], start, offsets[None, :], G)
            weights, decay, peak = steps.softmax_step(logits, tl.max(logits, 1), logit_scale, peak)
            total = total * decay + tl.sum(weights, 1)
            acc = tl.dot(weights.to(q[0].dtype), v.to(q[0].dtype), acc * decay[:, None])
        acc = pair_order(acc * out_scale, G.VALUE_PAIRS, UNDO=True)
        steps.store_segment(acc, peak, total, results, segment, rows, dims, G)
        segment = steps.next_segment(plan, segment, G)


@triton.jit
def _query_parts(query, query_stride, keys, segment, rows, G: tl.constexpr):
    """One for each part of a key. Paged keys have one."""
    parts, first = (), 0
    for part in tl.static_range(len(keys) if G.DENSE else 1):
        dims = first + tl.arange(0, keys[part].WIDTH if G.DENSE else G.BLOCK_DIM)[None, :]
        parts += (steps.as_operand(steps.load_queries(query, query_stride, segment, rows, dims, G), G),)
        first += dims.shape[1]
    return parts


@triton.jit
def _load_strided(side, rows, valid, segment):
    first = steps.head_of(side, segment.kv_head)
    return tl.load(first + rows * side.ROW_STRIDE + tl.arange(0, side.WIDTH)[None, :], valid, other=0)


@triton.jit
def load_tile(side, rows, valid, PAIRS: tl.constexpr, G: tl.constexpr):
    """[token, channel] in `pair_order`, and zero where a token is not valid."""
    data, block_scales = side
    PER_COLUMN: tl.constexpr = 1 if PAIRS == 1 else 2 * PAIRS
    COLUMNS: tl.constexpr = G.HEAD_DIM // PER_COLUMN
    if PAIRS > 1:
        data = data.to(tl.pointer_type(tl.int32))
    columns = tl.arange(0, G.BLOCK_DIM // PER_COLUMN)[None, :]
    tile = tl.load(data + rows * COLUMNS + columns, valid & (columns < COLUMNS), other=0)
    if PAIRS > 1:
        scales = tile  # only NVFP4 has any
        if PAIRS == 4:
            BLOCKS: tl.constexpr = G.HEAD_DIM // 16
            blocks = tl.arange(0, G.BLOCK_DIM // 16)[None, :]
            scales = tl.load(block_scales + rows * BLOCKS + blocks, valid & (blocks < BLOCKS), other=0)
            scales = interleave(scales, scales)
        tile = unpack_rows(tile, scales, tl.float16, PAIRS, G.HAS_FP8)
    return tile
