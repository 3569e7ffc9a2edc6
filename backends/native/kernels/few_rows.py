"""Attention for few rows: decode, and verify for small groups. It is bound by memory.

Every warp streams its own tiles of keys and keeps its own softmax; they meet only at the end of a
segment. The products are transposed, keys by rows, so that four rows are padded to 8 and not to 16.
A thread reads from shared memory just the packed words that it will hand to the tensor cores, and
unpacks them in its registers. That takes explicit layouts, hence Gluon. Channels stay in whatever
order this gives: queries are put in the keys' order, and outputs are taken out of the values'.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from fmha_serve.backends.native.kernels import paging, steps
from fmha_serve.backends.native.kernels.few_rows_layouts import operand_layout, shared_layout
from fmha_serve.backends.native.kernels.few_rows_operands import (
    key_operand,
    key_order,
    query_layout,
    value_operand,
    value_order,
)
from fmha_serve.backends.native.kernels.paging import along
from fmha_serve.core import overlap


@gluon.jit(do_not_specialize=["entries_at", "segments_at"])
def attend_few_rows(
    query, keys, values, results, tables, entries_at, segments_at, query_stride, logit_scale, out_scale,
    G: gl.constexpr, ROWS: gl.constexpr, TILE: gl.constexpr, STAGES: gl.constexpr,
):  # fmt: skip
    """The program takes TILE keys in a step. Each warp's share of them must lie within one page."""
    WARPS: gl.constexpr = gl.num_warps()
    SHARE: gl.constexpr = TILE // WARPS
    MMA: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1, 1], [1, 16, 8])
    LEFT: gl.constexpr = gl.DotOperandLayout(0, MMA, 2)
    RIGHT: gl.constexpr = gl.DotOperandLayout(1, MMA, 2)
    CACHE_DTYPE: gl.constexpr = keys[0].dtype.element_ty if G.KEY_PAIRS == 1 else gl.float16
    shares = gl.arange(0, WARPS, gl.SliceLayout(1, gl.SliceLayout(2, MMA))) * SHARE

    plan = steps.Tables(tables, tables + entries_at, tables + segments_at)
    overlap.let_next_kernel_start(G.OVERLAPPED)
    segment = steps.first_segment(plan, G)
    while segment.num_tokens > 0:
        key_buffers = _buffers(STAGES, SHARE, G.HEAD_DIM, G.KEY_PAIRS, False)
        value_buffers = _buffers(STAGES, SHARE, G.HEAD_DIM, G.VALUE_PAIRS, True)
        places = ()
        for stage in gl.static_range(STAGES + 1):
            starts = segment.first_key + stage * TILE + shares
            places += (paging.locate(steps.find_pages(segment, starts, G), starts, segment, G),)
        paging.prefetch(keys, places[0], SHARE, G.HEAD_DIM, G.KEY_PAIRS)
        paging.prefetch(values, places[0], SHARE, G.HEAD_DIM, G.VALUE_PAIRS)
        overlap.wait_for_earlier_kernels(G.OVERLAPPED)
        for stage in gl.static_range(STAGES):
            paging.start_packed_copy(key_buffers, stage, keys, places[stage])
            paging.start_packed_copy(value_buffers, stage, values, places[stage])
            async_copy.commit_group()
        place = places[STAGES]
        q = gl.convert_layout(
            _query_operand(query, query_stride, segment, G, ROWS), RIGHT, assert_trivial=True
        )

        peak = gl.full([WARPS, ROWS], steps.LOGIT_FLOOR, gl.float32, gl.SliceLayout(1, MMA))
        totals = gl.zeros([WARPS, SHARE, ROWS], gl.float32, MMA)
        acc = gl.zeros([WARPS, G.HEAD_DIM, ROWS], gl.float32, MMA)
        slot = 0
        for start in range(segment.first_key, segment.end_key, TILE):
            starts = start + (STAGES + 1) * TILE + shares
            pages = steps.find_pages(segment, starts, G)
            async_copy.wait_group(STAGES - 1)
            key_words, key_scales = _read(key_buffers, slot, G.KEY_PAIRS, False)
            value_words, value_scales = _read(value_buffers, slot, G.VALUE_PAIRS, True)
            paging.start_packed_copy(key_buffers, slot, keys, place)
            paging.start_packed_copy(value_buffers, slot, values, place)
            async_copy.commit_group()
            slot = gl.where(slot == STAGES - 1, 0, slot + 1)

            k = gl.convert_layout(
                key_operand(key_words, key_scales, CACHE_DTYPE, G), LEFT, assert_trivial=True
            )
            logits = mma_v2(k.to(q.dtype), q, gl.zeros([WARPS, SHARE, ROWS], gl.float32, MMA))
            logits = steps.cap_logits(logits, logit_scale, G)
            if steps.hides_keys(segment, start, start + TILE, G):
                firsts = paging.per_run(start + shares, MMA)
                logits = steps.mask_logits(
                    logits, segment, along(2, ROWS, MMA), firsts, along(1, SHARE, MMA), G
                )
            weights, decay, peak = steps.softmax_step(logits, gl.max(logits, 1), logit_scale, peak)
            totals = totals * decay[:, None, :] + weights  # summed across lanes only once, at the end
            v = gl.convert_layout(
                value_operand(value_words, value_scales, CACHE_DTYPE, G), LEFT, assert_trivial=True
            )
            acc = mma_v2(
                v.to(q.dtype), gl.convert_layout(weights.to(q.dtype), RIGHT), acc * decay[:, None, :]
            )
            place = paging.locate(pages, starts, segment, G)

        following = steps.next_segment(plan, segment, G)
        async_copy.wait_group(0)
        _join_warps_and_store(acc, peak, gl.sum(totals, 1), out_scale, results, segment, G)
        segment = following


@gluon.jit
def _buffers(
    STAGES: gl.constexpr,
    SHARE: gl.constexpr,
    DIM: gl.constexpr,
    PAIRS: gl.constexpr,
    FOR_VALUES: gl.constexpr,
):
    LAYOUT: gl.constexpr = shared_layout(gl.num_warps(), SHARE, DIM // (2 * PAIRS), FOR_VALUES)
    return paging.packed_buffers(STAGES, gl.num_warps(), SHARE, DIM, PAIRS, LAYOUT)


@gluon.jit
def _read(buffers, slot, PAIRS: gl.constexpr, FOR_VALUES: gl.constexpr):
    buffer = buffers[0].index(slot)
    words = buffer.load(operand_layout(buffer.shape[0], buffer.shape[1], buffer.shape[2], FOR_VALUES))
    scales = words  # only NVFP4 has any
    if PAIRS == 4:
        layout: gl.constexpr = operand_layout(
            buffer.shape[0], buffer.shape[1], buffer.shape[2], FOR_VALUES, 2
        )
        scales = buffers[1].index(slot).load(layout)
    return words, scales


@gluon.jit
def _query_operand(query, query_stride, segment, G: gl.constexpr, ROWS: gl.constexpr):
    """[warp, channel, row], the same for every warp."""
    WARPS: gl.constexpr = gl.num_warps()
    LAYOUT: gl.constexpr = query_layout(WARPS, G.HEAD_DIM, G.KEY_PAIRS)
    rows = along(1, ROWS, LAYOUT) + gl.zeros([WARPS, 1, 1], gl.int32, LAYOUT)
    q = steps.load_queries(query, query_stride, segment, rows, along(2, G.HEAD_DIM, LAYOUT), G)
    return key_order(steps.as_operand(q, G), G).permute(0, 2, 1)


@gluon.jit
def _join_warps_and_store(acc, peak, total, out_scale, results, segment, G: gl.constexpr):
    WARPS: gl.constexpr = acc.shape[0]
    # Each thread gets every warp's share of its outputs, and adds them by itself.
    LAYOUT: gl.constexpr = gl.BlockedLayout([WARPS, 1, 4], [1, 2, 16], [1, WARPS, 1], [2, 1, 0])
    ROW: gl.constexpr = gl.SliceLayout(1, gl.SliceLayout(0, LAYOUT))
    acc = gl.convert_layout(value_order(acc.permute(0, 2, 1), G, True), LAYOUT)
    peaks = gl.convert_layout(peak, gl.SliceLayout(2, LAYOUT))
    totals = gl.convert_layout(total, gl.SliceLayout(2, LAYOUT))
    peak = gl.max(peaks, 0)
    decays = gl.exp2(peaks - peak[None, :])
    acc = gl.sum(acc * (decays * out_scale)[:, :, None], 0)
    peak, total = gl.convert_layout(peak, ROW), gl.convert_layout(gl.sum(totals * decays, 0), ROW)
    rows = gl.arange(0, acc.shape[0], ROW)
    dims = gl.arange(0, G.HEAD_DIM, gl.SliceLayout(0, gl.SliceLayout(0, LAYOUT)))[None, :]
    steps.store_segment(acc, peak, total, results, segment, rows, dims, G)
