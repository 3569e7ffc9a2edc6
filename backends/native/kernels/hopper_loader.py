"""The warpgroup that fills the Hopper kernel's rings with key and value tiles."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared, mbarrier

from fmha_serve.backends.native.kernels import paging, steps
from fmha_serve.backends.native.kernels.renamed import barrier
from fmha_serve.backends.native.kernels.unpack import unpack_rows
from fmha_serve.core import overlap


class Ring(NamedTuple):
    """Tiles [slot, token, channel], with a barrier for each slot that says it is full, or free again."""

    tiles: Any
    filled: Any
    drained: Any


@gluon.jit
def ring_slot(ring, count):
    """The slot of the ring's `count`-th tile, and the parity of that slot's barriers."""
    laps = count.to(gl.uint32) // ring.tiles.shape[0]
    return count - laps.to(gl.int32) * ring.tiles.shape[0], laps.to(gl.int32) & 1


@gluon.jit
def await_room(ring, count):
    """Waits until the slot of the `count`-th tile is free, and gives it."""
    slot, phase = ring_slot(ring, count)
    mbarrier.wait(ring.drained.index(slot), phase ^ 1)
    return slot


@gluon.jit
def report_filled(ring, slot):
    barrier()  # one thread reports for all four warps
    mbarrier.arrive(ring.filled.index(slot), count=1)


class _Cursor(NamedTuple):
    """The next tile to copy. It runs on from one segment into the next, ahead of the other warpgroups."""

    segment: Any
    following: Any
    start: Any
    pages: Any


@gluon.jit
def load_tiles(rings, keys, values, plan, G: gl.constexpr, STAGES: gl.constexpr):
    TILE: gl.constexpr = rings[0].tiles.shape[1]
    RUN: gl.constexpr = min(G.PAGE, TILE // 4)
    RUNS: gl.constexpr = TILE // RUN
    LAYOUT: gl.constexpr = paging.row_layout([RUNS, RUN, 32], 4, 1)
    offsets = gl.arange(0, RUNS, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT))) * RUN
    segment = steps.first_segment(plan, G)
    pages = steps.find_pages(segment, segment.first_key + offsets, G)
    cursor = _Cursor(segment, steps.next_segment(plan, segment, G), segment.first_key, pages)
    overlap.wait_for_earlier_kernels(G.OVERLAPPED)
    # Step n loads the keys of tile n and the values of tile n - 1, the order in which they are needed.
    earlier = paging.locate(pages, segment.end_key + offsets, segment, G)  # a tile with no keys
    step = 0
    found = 0  # tiles that the cursor has passed
    if G.KEY_PAIRS > 1:
        packed = (
            paging.packed_buffers(STAGES, RUNS, RUN, G.HEAD_DIM, G.KEY_PAIRS, paging.ROW_MAJOR),
            paging.packed_buffers(STAGES, RUNS, RUN, G.HEAD_DIM, G.VALUE_PAIRS, paging.ROW_MAJOR),
        )
        for stage in gl.static_range(STAGES):
            found += (cursor.segment.num_tokens > 0).to(gl.int32)
            place, cursor = _advance(cursor, offsets, plan, TILE, G)
            paging.start_packed_copy(packed[0], stage, keys, place)
            async_copy.commit_group()
            paging.start_packed_copy(packed[1], stage, values, earlier)
            async_copy.commit_group()
            earlier = place
    while step <= found:
        found += (cursor.segment.num_tokens > 0).to(gl.int32)
        place, cursor = _advance(cursor, offsets, plan, TILE, G)
        if G.KEY_PAIRS > 1:
            _unpack_tile(rings[0], step, step < found, packed[0], step % STAGES, keys, place, G)
            _unpack_tile(rings[1], step - 1, step > 0, packed[1], step % STAGES, values, earlier, G)
        else:
            value_parts = (values,) if G.DENSE else values
            _copy_tile(rings[0], rings[2], step, step < found, keys, place, G)
            _copy_tile(rings[1], (rings[1].tiles,), step - 1, step > 0, value_parts, earlier, G)
        earlier = place
        step += 1
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _advance(cursor, offsets, plan, TILE: gl.constexpr, G: gl.constexpr):
    """Where the cursor's tile lies, and the cursor after it. Past the last segment, tiles have no keys."""
    segment, following, start = cursor.segment, cursor.following, cursor.start + TILE
    place = paging.locate(cursor.pages, cursor.start + offsets, segment, G)
    if (start >= segment.end_key) & (segment.num_tokens > 0):
        segment, following, start = following, steps.next_segment(plan, following, G), following.first_key
    return place, _Cursor(segment, following, start, steps.find_pages(segment, start + offsets, G))


@gluon.jit
def _copy_tile(ring, buffers, count, exists, side, place, G: gl.constexpr):
    RUNS: gl.constexpr = place[0].shape[0]
    if exists:
        slot = await_room(ring, count)
        for part in gl.static_range(len(buffers)):
            tile = buffers[part].index(slot)
            runs = tile.reshape([RUNS, tile.shape[0] // RUNS, tile.shape[1]])
            if G.DENSE:
                paging.start_copy(runs, steps.head_of(side[part], place[2]), place, side[part].ROW_STRIDE)
            else:
                paging.start_copy(runs, side[0], place)
        async_copy.mbarrier_arrive(ring.filled.index(slot), increment_count=False)


@gluon.jit
def _unpack_tile(ring, count, exists, packed, stage, side, next_place, G: gl.constexpr):
    """Unpacks the oldest packed tile into the ring, and starts to copy the one at `next_place` over it."""
    STAGES: gl.constexpr = packed[0].shape[0]
    PAIRS: gl.constexpr = G.HEAD_DIM // (2 * packed[0].shape[3])
    async_copy.wait_group(2 * STAGES - 1)
    buffer = packed[0].index(stage)
    # A thread takes eight channels, so that a warp's stores fall on different banks.
    LAYOUT: gl.constexpr = paging.row_layout(buffer.shape, 4, 4 // PAIRS)
    words = buffer.load(LAYOUT)
    scales = words  # only NVFP4 has any
    if PAIRS == 4:
        blocks = words.reshape(buffer.shape[0], buffer.shape[1], buffer.shape[2] // 2, 2)
        scales = packed[1].index(stage).load(gl.SliceLayout(3, blocks.type.layout))
        scales = scales[:, :, :, None].broadcast_to(blocks.shape).reshape(buffer.shape)
        scales = gl.convert_layout(scales, LAYOUT, assert_trivial=True)

    if exists:
        slot = await_room(ring, count)
        tile = ring.tiles.index(slot)
        tile.store(unpack_rows(words, scales, gl.float16, PAIRS, G.HAS_FP8).reshape(tile.shape))
        fence_async_shared()
        report_filled(ring, slot)
    # After the fence, which would wait for it.
    paging.start_packed_copy(packed, stage, side, next_place)
    async_copy.commit_group()
