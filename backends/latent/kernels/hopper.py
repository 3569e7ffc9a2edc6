"""Absorbed attention for 64 rows on SM90. It is bound by arithmetic.

The sums of 64 rows fill the registers of two warpgroups, so each keeps half of the latent's channels. The
*scorer* also finds the logits and their softmax, and hands the weights to the *follower*. A third group
keeps two tiles coming, which with the queries is all that shared memory holds. Tiles and queries are in
three parts: the scorer's half, the rotary part, and the follower's half.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from fmha_serve.backends.latent.kernels.hopper_loader import Latents, load_latents
from fmha_serve.backends.latent.kernels.rows import load_bounds, load_queries, own_rows
from fmha_serve.backends.native.kernels import steps, warpgroups
from fmha_serve.backends.native.kernels.hopper_loader import await_room, report_filled
from fmha_serve.backends.native.kernels.renamed import barrier
from fmha_serve.backends.native.kernels.warpgroups import GROUP_ROWS, TILE_LAYOUT, by_row, give_back, take
from fmha_serve.core import overlap

GLOBAL = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


@gluon.jit(do_not_specialize=["entries_at", "segments_at"])
def attend_latents_on_hopper(
    query, pool, bounds, results, tables, entries_at, segments_at, logit_scale, out_scale,
    G: gl.constexpr, ROWS: gl.constexpr, TILE: gl.constexpr, STAGES: gl.constexpr,
):  # fmt: skip
    gl.static_assert(ROWS == GROUP_ROWS)
    DTYPE: gl.constexpr = pool.dtype.element_ty if G.KEY_PAIRS == 1 else gl.float16
    tiles, q = (), ()
    for part in gl.static_range(3):
        q += (
            gl.allocate_shared_memory(
                DTYPE, [ROWS, G.EXTRA_DIM if part == 1 else G.HEAD_DIM // 2], TILE_LAYOUT
            ),
        )
        tiles += (gl.allocate_shared_memory(DTYPE, [STAGES, TILE, q[part].shape[1]], TILE_LAYOUT),)
    latents = Latents(warpgroups.make_ring(tiles[0]), tiles[1], warpgroups.make_ring(tiles[2]))
    # With each tile's weights comes the decay of the sums so far, and after a segment its peak and total.
    handover = warpgroups.make_ring(gl.allocate_shared_memory(DTYPE, [1, ROWS, TILE], TILE_LAYOUT))
    numbers = gl.allocate_shared_memory(gl.float32, [2, ROWS], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    plan = steps.Tables(tables, tables + entries_at, tables + segments_at)
    shared = (latents, q, handover, numbers, results, plan, out_scale)
    overlap.let_next_kernel_start(G.OVERLAPPED)
    gl.warp_specialize(
        [
            (_load, (latents, handover, pool, plan, G)),
            (_score, (shared, query, bounds, logit_scale, G)),
            (_follow, (shared, G)),
        ],
        [4, 4],
        # Three warpgroups have 504 registers for a thread of each. A loader that unpacks holds a whole tile.
        [232, 208] if G.KEY_PAIRS == 1 else [208, 176],
    )


@gluon.jit
def _load(latents, handover, pool, plan, G: gl.constexpr):
    # Copies report one by one, for each thread of the loader. An unpacked tile is reported once.
    _set_up(latents.left, 128 if G.KEY_PAIRS == 1 else 1)
    _set_up(latents.right, 128 if G.KEY_PAIRS == 1 else 1)
    _set_up(handover, 1)
    warpgroups.announce_rings(2)
    load_latents(latents, pool, plan, G)
    warpgroups.leave()


@gluon.jit
def _set_up(ring, FILLERS: gl.constexpr):
    LENGTH: gl.constexpr = ring.tiles.shape[0]
    for slot in gl.static_range(LENGTH):
        mbarrier.init(ring.filled.index(slot), count=FILLERS)
        mbarrier.init(ring.drained.index(slot), count=1)


@gluon.jit
def _score(shared, query, bounds, logit_scale, G: gl.constexpr):
    latents, q, handover, numbers, results, plan, out_scale = shared
    TILE: gl.constexpr = latents.rotary.shape[1]
    LOGITS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, TILE, 16])
    ROW: gl.constexpr = gl.SliceLayout(1, LOGITS)
    no_logits = gl.zeros([GROUP_ROWS, TILE], gl.float32, LOGITS)
    offsets = gl.arange(0, TILE, gl.SliceLayout(0, LOGITS))[None, :]

    segment = steps.first_segment(plan, G)
    overlap.wait_for_earlier_kernels(G.OVERLAPPED)
    warpgroups.wait_at(warpgroups.RINGS_READY)
    count = 0  # tiles taken so far
    handed = 0
    while segment.num_tokens > 0:
        ends = load_bounds(bounds, segment, own_rows(gl.arange(0, GROUP_ROWS, ROW), GROUP_ROWS, G), G)
        _stage_queries(q, query, segment, handover, handed, G)
        peak = gl.full([GROUP_ROWS], steps.LOGIT_FLOOR, gl.float32, ROW)
        totals = gl.sum(warpgroups.in_eights(no_logits), 1)  # summed across lanes only once, at the end
        TOTALS: gl.constexpr = totals.type.layout
        acc = _no_sums(G)
        for start in range(segment.first_key, segment.end_key, TILE):
            slot = take(latents.left, count)
            if G.KEY_PAIRS > 1:
                take(latents.right, count)
                fence_async_shared()  # for the loader's stores
            logits = warpgroups.start_logits(q, (latents.left.tiles, latents.rotary), slot, no_logits)
            right = latents.right.tiles.index(take(latents.right, count)).permute((1, 0))
            logits = warpgroup_mma(q[2], right, logits, is_async=True)
            await_room(handover, handed)
            logits = warpgroup_mma_wait(0, deps=[logits])
            if steps.hides_keys(segment, start, start + TILE, G):
                # Bits 1 and 2 of an offset come from the lane. The rest is a constant.
                visible = offsets & ~6 < ends[:, None] - start - (offsets & 6)
                logits = gl.where(visible, logits, -float("inf"))
            weights, decay, peak = warpgroups.softmax_step(logits, logit_scale, peak)
            totals = totals * by_row(decay, TOTALS) + gl.sum(warpgroups.in_eights(weights), 1)
            weights = weights.to(q[0].dtype)
            handover.tiles.index(0).store(weights)
            numbers.index(0).store(decay)
            report_filled(handover, 0)
            acc = _apply(weights, decay, latents.left.tiles.index(slot), acc)
            give_back(latents.left, count)
            count, handed = count + 1, handed + 1

        await_room(handover, handed)
        numbers.index(0).store(peak)
        numbers.index(1).store(gl.sum(totals, 1))
        report_filled(handover, 0)
        handed += 1
        following = steps.next_segment(plan, segment, G)
        _store(_in_rows(acc, q[0], numbers, out_scale), results, segment, 0, G)
        segment = following
    warpgroups.leave()


@gluon.jit
def _follow(shared, G: gl.constexpr):
    latents, q, handover, numbers, results, plan, out_scale = shared
    segment = steps.first_segment(plan, G)
    overlap.wait_for_earlier_kernels(G.OVERLAPPED)
    warpgroups.wait_at(warpgroups.RINGS_READY + 1)
    count = 0  # tiles taken so far
    handed = 0
    while segment.num_tokens > 0:
        acc = _no_sums(G)
        ACC: gl.constexpr = acc.type.layout
        for _ in range(segment.first_key, segment.end_key, latents.rotary.shape[1]):
            values = latents.right.tiles.index(take(latents.right, count))
            weights = handover.tiles.index(take(handover, handed)).load(gl.DotOperandLayout(0, ACC, 2))
            acc = _apply(weights, numbers.index(0).load(gl.SliceLayout(1, ACC)), values, acc)
            give_back(latents.right, count)
            give_back(handover, handed)
            count, handed = count + 1, handed + 1

        take(handover, handed)
        finished = _in_rows(acc, q[2], numbers, out_scale)
        give_back(handover, handed)
        handed += 1
        _store(finished, results, segment, G.HEAD_DIM // 2, G)
        segment = steps.next_segment(plan, segment, G)
    warpgroups.leave()


@gluon.jit
def _no_sums(G: gl.constexpr):
    ACC: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, G.HEAD_DIM // 2, 16])
    return gl.zeros([GROUP_ROWS, G.HEAD_DIM // 2], gl.float32, ACC)


@gluon.jit
def _stage_queries(buffers, query, segment, handover, handed, G: gl.constexpr):
    rows = own_rows(gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, GLOBAL)), GROUP_ROWS, G)[:, None]
    parts = ()
    for part in gl.static_range(3):
        dims = part // 2 * (G.HEAD_DIM // 2) + gl.arange(0, buffers[part].shape[1], gl.SliceLayout(0, GLOBAL))
        parts += (load_queries(query[part % 2], segment, rows, dims[None, :], G),)
    await_room(handover, handed)  # the follower's last results have left its buffer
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
def _in_rows(acc, buffer, numbers, out_scale):
    """The means, peak and total in a layout in which threads store whole sectors. The means pass through
    `buffer`, whose queries are spent."""
    total = numbers.index(1).load(gl.SliceLayout(1, acc.type.layout))
    means = acc * steps.reciprocal(total, out_scale)[:, None]
    buffer.store(means.to(gl.float16).to(buffer.dtype, bitcast=True))
    barrier()
    ROW: gl.constexpr = gl.SliceLayout(1, GLOBAL)
    means = buffer.load(GLOBAL).to(gl.float16, bitcast=True)
    return means, numbers.index(0).load(ROW), numbers.index(1).load(ROW)


@gluon.jit
def _store(finished, results, segment, FIRST_DIM: gl.constexpr, G: gl.constexpr):
    """Both groups write the statistics, which are the same."""
    means, peak, total = finished
    rows = own_rows(gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, GLOBAL)), GROUP_ROWS, G)
    dims = FIRST_DIM + gl.arange(0, means.shape[1], gl.SliceLayout(0, GLOBAL))[None, :]
    steps.store_means(means, peak, total, results, segment, rows, dims, G)
