"""Absorbed attention for 64 rows on SM90. It is bound by arithmetic.

The sums of 64 rows fill the registers of two warpgroups, so each keeps half of the latent's channels. The
*scorer* also finds the logits and their softmax, and hands the weights to the *follower*. A third group
fills a ring of two tiles, which with the queries is all that shared memory holds; L2 is asked for the
next ones meanwhile. Tiles and queries are in three parts: the two halves, and the rotary part.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from fmha_serve.backends.latent.kernels.rows import load_bounds, load_queries, own_rows
from fmha_serve.backends.native.kernels import paging, steps
from fmha_serve.backends.native.kernels.hopper_loader import await_room, report_filled
from fmha_serve.backends.native.kernels.renamed import barrier
from fmha_serve.backends.native.kernels.unpack import unpack_rows
from fmha_serve.backends.native.kernels.warpgroups import (
    GROUP_ROWS,
    RINGS_READY,
    TILE_LAYOUT,
    announce_rings,
    by_row,
    give_back,
    in_eights,
    leave,
    make_ring,
    softmax_step,
    start_logits,
    take,
    wait_at,
)
from fmha_serve.core import overlap

SLOTS = gl.constexpr(2)


@gluon.jit(do_not_specialize=["entries_at", "segments_at"])
def attend_latents_on_hopper(
    query, pool, bounds, results, tables, entries_at, segments_at, logit_scale, out_scale,
    G: gl.constexpr, ROWS: gl.constexpr, TILE: gl.constexpr, STAGES: gl.constexpr,
):  # fmt: skip
    """L2 is asked for a tile STAGES - 1 steps before it is copied. A quarter of one lies within one page."""
    gl.static_assert(ROWS == GROUP_ROWS)
    DTYPE: gl.constexpr = pool.dtype.element_ty if G.KEY_PAIRS == 1 else gl.float16
    tiles = ()
    for _ in gl.static_range(2):
        tiles += (gl.allocate_shared_memory(DTYPE, [SLOTS, TILE, G.HEAD_DIM // 2], TILE_LAYOUT),)
    tiles += (gl.allocate_shared_memory(DTYPE, [SLOTS, TILE, G.EXTRA_DIM], TILE_LAYOUT),)
    # With each tile's weights comes the decay of the sums so far, and after a segment its peak and total.
    handover = make_ring(gl.allocate_shared_memory(DTYPE, [1, ROWS, TILE], TILE_LAYOUT))
    numbers = gl.allocate_shared_memory(gl.float32, [2, ROWS], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    shared = (make_ring(tiles[0]), tiles, handover, numbers)
    plan = steps.Tables(tables, tables + entries_at, tables + segments_at)
    overlap.let_next_kernel_start(G.OVERLAPPED)
    gl.warp_specialize(
        [
            (_load, (shared, pool, plan, G, STAGES)),
            (_score, (shared, query, bounds, results, plan, logit_scale, out_scale, G)),
            (_follow, (shared, results, plan, out_scale, G)),
        ],
        [4, 4],
        # Three warpgroups have 504 registers for a thread of each. A loader that unpacks holds a whole tile.
        [232, 208] if G.KEY_PAIRS == 1 else [208, 176],
    )


@gluon.jit
def _load(shared, pool, plan, G: gl.constexpr, STAGES: gl.constexpr):
    ring, tiles, handover, _ = shared
    TILE: gl.constexpr = ring.tiles.shape[1]
    for slot in gl.static_range(SLOTS):
        mbarrier.init(ring.filled.index(slot), count=128 if G.KEY_PAIRS == 1 else 1)
        mbarrier.init(ring.drained.index(slot), count=2)
    mbarrier.init(handover.filled.index(0), count=1)
    mbarrier.init(handover.drained.index(0), count=1)
    announce_rings(2)

    LAYOUT: gl.constexpr = paging.row_layout([4, 1, 32], 4, 1)
    runs = gl.arange(0, 4, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT))) * (TILE // 4)
    segment = steps.first_segment(plan, G)
    count = 0
    while segment.num_tokens > 0:
        following = steps.next_segment(plan, segment, G)
        pages = steps.find_pages(segment, segment.first_key + runs, G)
        overlap.wait_for_earlier_kernels(G.OVERLAPPED)
        for start in range(segment.first_key, segment.end_key, TILE):
            place = paging.locate(pages, start + runs, segment, G)
            pages = steps.find_pages(segment, start + TILE + runs, G)
            if G.KEY_PAIRS == 1:
                _copy_tile(ring, tiles, count, pool, place, G)
            else:
                _unpack_tile(ring, tiles, count, pool, place, G)
            if STAGES > 1:
                _prefetch(pool, segment, start + (STAGES - 1) * TILE + runs, TILE // 4, LAYOUT, G)
            count += 1
        segment = following
    async_copy.commit_group()
    async_copy.wait_group(0)
    leave()


@gluon.jit
def _copy_tile(ring, tiles, count, pool, place, G: gl.constexpr):
    slot = await_room(ring, count)
    for part in gl.static_range(3):
        tile = tiles[part].index(slot)
        runs = tile.reshape([4, tile.shape[0] // 4, tile.shape[1]])
        paging.start_copy(runs, pool + part * (G.HEAD_DIM // 2), place, G.HEAD_DIM + G.EXTRA_DIM)
    async_copy.mbarrier_arrive(ring.filled.index(slot), increment_count=False)


@gluon.jit
def _unpack_tile(ring, tiles, count, pool, place, G: gl.constexpr):
    """The packed tile waits in registers for its slot."""
    # Four lanes take 64 channels of a token, so that a warp's stores fall on different banks.
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1, 4], [1, 8, 4], [4, 1, 1], [2, 1, 0])
    first_rows, keys_left, _ = place
    tokens = paging.along(1, ring.tiles.shape[1] // 4, LAYOUT)
    rows = paging.per_run(first_rows, LAYOUT) + tokens
    first = pool.to(gl.pointer_type(gl.int32)) + rows * ((G.HEAD_DIM + G.EXTRA_DIM) // 4)
    words = ()
    for part in gl.static_range(3):
        columns = part * (G.HEAD_DIM // 8) + paging.along(2, tiles[part].shape[2] // 4, LAYOUT)
        words += (gl.load(first + columns, tokens < paging.per_run(keys_left, LAYOUT), other=0),)
    slot = await_room(ring, count)
    for part in gl.static_range(3):
        tile = tiles[part].index(slot)
        tile.store(unpack_rows(words[part], None, gl.float16, G.KEY_PAIRS, G.HAS_FP8).reshape(tile.shape))
    fence_async_shared()
    report_filled(ring, slot)


@gluon.jit
def _prefetch(pool, segment, starts, TOKENS: gl.constexpr, LAYOUT: gl.constexpr, G: gl.constexpr):
    """Each lane asks for its share of its warp's run. Past the segment, that lies in the null page."""
    ROW: gl.constexpr = G.HEAD_DIM + G.EXTRA_DIM
    SHARE: gl.constexpr = TOKENS * ROW // 32
    first_rows = steps.cache_rows(steps.find_pages(segment, starts, G), starts, segment, G)
    pointers = pool + paging.per_run(first_rows * ROW, LAYOUT) + paging.along(2, 32, LAYOUT) * SHARE
    gl.inline_asm_elementwise(
        "cp.async.bulk.prefetch.L2.global [$1], $2;", "=r,l,n",
        [pointers, SHARE * 2 // G.KEY_PAIRS], gl.int32, False, 1,
    )  # fmt: skip


@gluon.jit
def _score(shared, query, bounds, results, plan, logit_scale, out_scale, G: gl.constexpr):
    ring, tiles, handover, numbers = shared
    TILE: gl.constexpr = ring.tiles.shape[1]
    LOGITS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, TILE, 16])
    ACC: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, G.HEAD_DIM // 2, 16])
    ROW: gl.constexpr = gl.SliceLayout(1, LOGITS)
    q = ()
    for part in gl.static_range(3):
        q += (gl.allocate_shared_memory(ring.tiles.dtype, [GROUP_ROWS, tiles[part].shape[2]], TILE_LAYOUT),)
    no_logits = gl.zeros([GROUP_ROWS, TILE], gl.float32, LOGITS)
    offsets = gl.arange(0, TILE, gl.SliceLayout(0, LOGITS))[None, :]

    segment = steps.first_segment(plan, G)
    overlap.wait_for_earlier_kernels(G.OVERLAPPED)
    wait_at(RINGS_READY)
    count = 0  # tiles taken so far
    handed = 0
    while segment.num_tokens > 0:
        ends = load_bounds(bounds, segment, own_rows(gl.arange(0, GROUP_ROWS, ROW), GROUP_ROWS, G), G)[
            :, None
        ]
        _stage_queries(q, query, segment, G)
        peak = gl.full([GROUP_ROWS], steps.LOGIT_FLOOR, gl.float32, ROW)
        totals = gl.sum(in_eights(no_logits), 1)  # summed across lanes only once, at the end
        TOTALS: gl.constexpr = totals.type.layout
        acc = gl.zeros([GROUP_ROWS, G.HEAD_DIM // 2], gl.float32, ACC)
        for start in range(segment.first_key, segment.end_key, TILE):
            slot = take(ring, count)
            logits = start_logits(q, tiles, slot, no_logits)
            await_room(handover, handed)
            logits = warpgroup_mma_wait(0, deps=[logits])
            if steps.hides_keys(segment, start, start + TILE, G):
                # Bits 1 and 2 of an offset come from the lane. The rest is a constant.
                logits = gl.where(offsets & ~6 < ends - start - (offsets & 6), logits, -float("inf"))
            weights, decay, peak = softmax_step(logits, logit_scale, peak)
            totals = totals * by_row(decay, TOTALS) + gl.sum(in_eights(weights), 1)
            weights = weights.to(ring.tiles.dtype)
            handover.tiles.index(0).store(weights)
            numbers.index(0).store(decay)
            report_filled(handover, 0)
            acc = _apply(weights, decay, tiles[0].index(slot), acc)
            give_back(ring, count)
            count, handed = count + 1, handed + 1

        total = gl.convert_layout(gl.sum(totals, 1), ROW, assert_trivial=True)
        await_room(handover, handed)
        numbers.index(0).store(peak)
        numbers.index(1).store(total)
        report_filled(handover, 0)
        handed += 1
        following = steps.next_segment(plan, segment, G)
        _store(acc * out_scale, peak, total, results, segment, 0, G)
        segment = following
    leave()


@gluon.jit
def _follow(shared, results, plan, out_scale, G: gl.constexpr):
    ring, tiles, handover, numbers = shared
    ACC: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, G.HEAD_DIM // 2, 16])
    ROW: gl.constexpr = gl.SliceLayout(1, ACC)
    segment = steps.first_segment(plan, G)
    overlap.wait_for_earlier_kernels(G.OVERLAPPED)
    wait_at(RINGS_READY + 1)
    count = 0  # tiles taken so far
    handed = 0
    while segment.num_tokens > 0:
        acc = gl.zeros([GROUP_ROWS, G.HEAD_DIM // 2], gl.float32, ACC)
        for _ in range(segment.first_key, segment.end_key, ring.tiles.shape[1]):
            slot = take(ring, count)
            weights = handover.tiles.index(take(handover, handed)).load(gl.DotOperandLayout(0, ACC, 2))
            acc = _apply(weights, numbers.index(0).load(ROW), tiles[1].index(slot), acc)
            give_back(ring, count)
            give_back(handover, handed)
            count, handed = count + 1, handed + 1

        take(handover, handed)
        peak, total = numbers.index(0).load(ROW), numbers.index(1).load(ROW)
        give_back(handover, handed)
        handed += 1
        _store(acc * out_scale, peak, total, results, segment, G.HEAD_DIM // 2, G)
        segment = steps.next_segment(plan, segment, G)
    leave()


@gluon.jit
def _stage_queries(buffers, query, segment, G: gl.constexpr):
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    rows = own_rows(gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, LAYOUT)), GROUP_ROWS, G)[:, None]
    parts = ()
    for part in gl.static_range(3):
        dims = part % 2 * (G.HEAD_DIM // 2) + gl.arange(0, buffers[part].shape[1], gl.SliceLayout(0, LAYOUT))
        parts += (load_queries(query[part // 2], segment, rows, dims[None, :], G),)
    for part in gl.static_range(3):
        buffers[part].store(parts[part])
    fence_async_shared()
    barrier()


@gluon.jit
def _apply(weights, decay, values, acc):
    ACC: gl.constexpr = acc.type.layout
    weights = gl.convert_layout(weights, gl.DotOperandLayout(0, ACC, 2), assert_trivial=True)
    acc = warpgroup_mma(weights, values, acc * by_row(decay, ACC), is_async=True)
    acc, weights = warpgroup_mma_wait(0, deps=[acc, weights])
    return acc


@gluon.jit
def _store(acc, peak, total, results, segment, FIRST_DIM: gl.constexpr, G: gl.constexpr):
    """Both groups write the statistics, which are the same."""
    ROW: gl.constexpr = gl.SliceLayout(1, acc.type.layout)
    rows = own_rows(gl.arange(0, GROUP_ROWS, ROW), GROUP_ROWS, G)
    dims = FIRST_DIM + gl.arange(0, acc.shape[1], gl.SliceLayout(0, acc.type.layout))[None, :]
    peak = gl.convert_layout(peak, ROW, assert_trivial=True)
    total = gl.convert_layout(total, ROW, assert_trivial=True)
    steps.store_segment(acc, peak, total, results, segment, rows, dims, G)
