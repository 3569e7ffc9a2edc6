"""Absorbed attention for few rows, on any architecture. It is bound by memory.

As in `native`'s kernel for few rows, the products are transposed, keys by rows, and a thread unpacks just
the words that it hands to the tensor cores. But one warp's registers hold neither a whole query nor its
sums. So each of four warps takes a quarter of the channels of every key: they add their logits up, take
the softmax of a quarter of the rows each, and then apply all weights to their own channels.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from fmha_serve.backends.latent.kernels.rows import load_bounds, load_queries, own_rows
from fmha_serve.backends.native.kernels import paging, steps
from fmha_serve.backends.native.kernels.few_rows_layouts import quarters_layout, quarters_shared_layout
from fmha_serve.backends.native.kernels.few_rows_operands import (
    key_operand,
    key_order,
    query_layout,
    value_operand,
    value_order,
)
from fmha_serve.backends.native.kernels.paging import along
from fmha_serve.backends.native.kernels.renamed import barrier
from fmha_serve.core import overlap

MMA = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [4, 1, 1], [1, 16, 8]))
LEFT, RIGHT = (gl.constexpr(gl.DotOperandLayout(side, MMA.value, 2)) for side in (0, 1))


@gluon.jit(do_not_specialize=["entries_at", "segments_at"])
def attend_few_latent_rows(
    query, pool, bounds, results, tables, entries_at, segments_at, logit_scale, out_scale,
    G: gl.constexpr, ROWS: gl.constexpr, TILE: gl.constexpr, STAGES: gl.constexpr,
):  # fmt: skip
    """One of the STAGES tiles is read while the others arrive. A quarter of a tile lies within one page."""
    DTYPE: gl.constexpr = pool.dtype.element_ty if G.KEY_PAIRS == 1 else gl.float16
    # [warp, key, row], where a thread holds every warp's share of its logits.
    SOFTMAX: gl.constexpr = gl.BlockedLayout(
        [4, TILE * ROWS // 128, 1], [1, 128 // ROWS, ROWS // 4], [1, 1, 4], [1, 2, 0]
    )
    runs = gl.arange(0, 4, gl.SliceLayout(1, gl.SliceLayout(2, MMA))) * (TILE // 4)

    plan = steps.Tables(tables, tables + entries_at, tables + segments_at)
    overlap.let_next_kernel_start(G.OVERLAPPED)
    segment = steps.first_segment(plan, G)
    _prefetch(pool, segment, runs, TILE, STAGES - 1, G)
    while segment.num_tokens > 0:
        tiles = (_tiles(STAGES, TILE, G.HEAD_DIM, G), _tiles(STAGES, TILE, G.EXTRA_DIM, G))
        all_weights = gl.allocate_shared_memory(
            DTYPE, [TILE, ROWS], gl.SwizzledSharedLayout(8, 64 // TILE, TILE // 8, [0, 1])
        )
        all_decays = gl.allocate_shared_memory(gl.float32, [ROWS], gl.SwizzledSharedLayout(1, 1, 1, [0]))
        places = ()
        for stage in gl.static_range(STAGES):
            starts = segment.first_key + stage * TILE + runs
            places += (paging.locate(steps.find_pages(segment, starts, G), starts, segment, G),)
        ends = load_bounds(bounds, segment, own_rows(along(2, ROWS, SOFTMAX), ROWS, G), G)
        overlap.wait_for_earlier_kernels(G.OVERLAPPED)
        for stage in gl.static_range(STAGES - 1):
            _start_copy(tiles, stage, pool, places[stage], G)
        place = places[STAGES - 1]
        latent_query = _query_operand(query[0], segment, ROWS, G.HEAD_DIM // 4, G)
        rotary_query = _query_operand(query[1], segment, ROWS, G.EXTRA_DIM // 4, G)

        peak = gl.full([1, ROWS], steps.LOGIT_FLOOR, gl.float32, gl.SliceLayout(1, SOFTMAX))
        totals = gl.zeros([1, TILE, ROWS], gl.float32, SOFTMAX)
        acc = gl.zeros([4, G.HEAD_DIM // 4, ROWS], gl.float32, MMA)
        slot = 0
        spent = STAGES - 1
        for start in range(segment.first_key, segment.end_key, TILE):
            starts = start + STAGES * TILE + runs
            pages = steps.find_pages(segment, starts, G)
            async_copy.wait_group(STAGES - 2)
            barrier()
            latent_words, rotary_words = _read(tiles[0], slot, False), _read(tiles[1], slot, False)
            shares = gl.zeros([4, TILE, ROWS], gl.float32, MMA)
            shares = _multiply(key_operand(latent_words, None, DTYPE, G), latent_query, shares)
            shares = _multiply(key_operand(rotary_words, None, DTYPE, G), rotary_query, shares)
            logits = gl.sum(gl.convert_layout(shares, SOFTMAX), 0)[None, :, :]
            _start_copy(tiles, spent, pool, place, G)

            logits = gl.where(along(1, TILE, SOFTMAX) < ends - start, logits, -float("inf"))
            weights, decay, peak = steps.softmax_step(logits, gl.max(logits, 1), logit_scale, peak)
            totals = totals * decay[:, None, :] + weights  # summed across lanes only once, at the end
            all_weights.store(weights.reshape(TILE, ROWS).to(DTYPE))
            all_decays.store(decay.reshape(ROWS))
            barrier()

            decay = all_decays.load(gl.SliceLayout(0, gl.SliceLayout(1, MMA)))[None, :][:, None, :]
            operand = all_weights.load(gl.SliceLayout(0, RIGHT))[None, :, :].broadcast_to(4, TILE, ROWS)
            acc = _multiply(value_operand(_read(tiles[0], slot, True), None, DTYPE, G), operand, acc * decay)
            slot, spent = gl.where(slot == STAGES - 1, 0, slot + 1), slot
            place = paging.locate(pages, starts, segment, G)

        following = steps.next_segment(plan, segment, G)
        async_copy.wait_group(0)
        _store(acc, peak, gl.sum(totals, 1), out_scale, results, segment, G)
        segment = following


@gluon.jit
def _tiles(STAGES: gl.constexpr, TILE: gl.constexpr, DIM: gl.constexpr, G: gl.constexpr):
    WORDS: gl.constexpr = DIM // (2 * G.KEY_PAIRS)
    return gl.allocate_shared_memory(
        gl.int32, [STAGES, 4, TILE // 4, WORDS], quarters_shared_layout(TILE, WORDS)
    )


@gluon.jit
def _prefetch(pool, segment, runs, TILE: gl.constexpr, COUNT: gl.constexpr, G: gl.constexpr):
    """Asks L2 for the segment's first COUNT tiles, each of four `runs`, while earlier kernels still work."""
    ROW_BYTES: gl.constexpr = (G.HEAD_DIM + G.EXTRA_DIM) * 2 // G.KEY_PAIRS
    RUN_BYTES: gl.constexpr = TILE // 4 * ROW_BYTES
    LAYOUT: gl.constexpr = paging.row_layout([4, 1, 32], 4, 1)
    firsts = ()
    for tile in gl.static_range(COUNT):
        starts = segment.first_key + tile * TILE + runs
        rows = steps.cache_rows(steps.find_pages(segment, starts, G), starts, segment, G)
        firsts += (pool.to(gl.pointer_type(gl.uint8)) + paging.per_run(rows * ROW_BYTES, LAYOUT),)
    for tile in gl.static_range(COUNT):
        if segment.first_key + tile * TILE < segment.end_key:
            for start in gl.static_range(0, RUN_BYTES, 32 * 64):
                offsets = gl.minimum(start + along(2, 32, LAYOUT) * 64, RUN_BYTES - 64)
                overlap.prefetch(firsts[tile] + offsets)


@gluon.jit
def _start_copy(tiles, slot, pool, place, G: gl.constexpr):
    ROW_WORDS: gl.constexpr = (G.HEAD_DIM + G.EXTRA_DIM) // (2 * G.KEY_PAIRS)
    paging.start_copy(tiles[0].index(slot), pool, place, ROW_WORDS)
    paging.start_copy(tiles[1].index(slot), pool + G.HEAD_DIM, place, ROW_WORDS)
    async_copy.commit_group()


@gluon.jit
def _read(tiles, slot, FOR_VALUES: gl.constexpr):
    """[warp, token, word]: each warp's quarter of the channels."""
    TILE: gl.constexpr = 4 * tiles.shape[2]
    words = tiles.index(slot).load(quarters_layout(TILE, tiles.shape[3], FOR_VALUES))
    return words.reshape(TILE, 4, tiles.shape[3] // 4).permute(1, 0, 2)


@gluon.jit
def _query_operand(side, segment, ROWS: gl.constexpr, CHANNELS: gl.constexpr, G: gl.constexpr):
    """[warp, channel, row]."""
    LAYOUT: gl.constexpr = query_layout(4, CHANNELS, G.KEY_PAIRS)
    warps = paging.per_run(gl.arange(0, 4, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT))), LAYOUT)
    rows = own_rows(along(1, ROWS, LAYOUT), ROWS, G)
    q = load_queries(side, segment, rows, warps * CHANNELS + along(2, CHANNELS, LAYOUT), G)
    return gl.convert_layout(key_order(q, G).permute(0, 2, 1), RIGHT, assert_trivial=True)


@gluon.jit
def _multiply(cached, right, acc):
    return mma_v2(gl.convert_layout(cached, LEFT, assert_trivial=True), right, acc)


@gluon.jit
def _store(acc, peak, total, out_scale, results, segment, G: gl.constexpr):
    ROWS: gl.constexpr = acc.shape[2]
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 4], [1, 32], [4, 1], [1, 0])
    ROW: gl.constexpr = gl.SliceLayout(1, LAYOUT)
    acc = value_order(acc.permute(0, 2, 1), G, True).permute(1, 0, 2).reshape(ROWS, G.HEAD_DIM)
    peak, total = gl.convert_layout(peak.reshape(ROWS), ROW), gl.convert_layout(total.reshape(ROWS), ROW)
    rows = own_rows(gl.arange(0, ROWS, ROW), ROWS, G)
    dims = gl.arange(0, G.HEAD_DIM, gl.SliceLayout(0, LAYOUT))[None, :]
    means = gl.convert_layout(acc, LAYOUT) * steps.reciprocal(total, out_scale)[:, None]
    steps.store_means(means, peak, total, results, segment, rows, dims, G)
