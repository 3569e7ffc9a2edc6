"""The warpgroup that fills the Hopper kernel's rings with key and value tiles."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared, mbarrier

from fmha_serve.backends.native.kernels import paging, steps
from fmha_serve.backends.native.kernels.unpack import unpack_rows

sync_group = getattr(gl, "barrier", None) or gl.thread_barrier  # renamed after Triton 3.6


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
def load_tiles(rings, keys, values, plan, G: gl.constexpr, STAGES: gl.constexpr):
    TILE: gl.constexpr = rings[0].tiles.shape[1]
    RUN: gl.constexpr = min(G.PAGE, TILE // 4)
    RUNS: gl.constexpr = TILE // RUN
    AHEAD: gl.constexpr = 0 if G.KEY_PAIRS == 1 else STAGES
    LAYOUT: gl.constexpr = paging.row_layout([RUNS, RUN, 32], 4, 1)
    offsets = gl.arange(0, RUNS, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT))) * RUN
    sides = (keys, values)
    if G.KEY_PAIRS > 1:
        packed = (
            paging.packed_buffers(STAGES, RUNS, RUN, G.HEAD_DIM, G.KEY_PAIRS, paging.ROW_MAJOR),
            paging.packed_buffers(STAGES, RUNS, RUN, G.HEAD_DIM, G.VALUE_PAIRS, paging.ROW_MAJOR),
        )

    segment = steps.first_segment(plan, G)
    steps.wait_for_earlier_kernels(G.OVERLAPPED)
    count = 0
    while segment.num_tokens > 0:
        following = steps.next_segment(plan, segment, G)
        pages = steps.find_pages(segment, segment.first_key + AHEAD * TILE + offsets, G)
        for stage in gl.static_range(AHEAD):
            starts = segment.first_key + stage * TILE + offsets
            place = paging.locate(steps.find_pages(segment, starts, G), starts, segment, G)
            for side in gl.static_range(2):
                paging.start_packed_copy(packed[side], (count + stage) % STAGES, sides[side], place)
                async_copy.commit_group()
        for start in range(segment.first_key, segment.end_key, TILE):
            place = paging.locate(pages, start + AHEAD * TILE + offsets, segment, G)
            pages = steps.find_pages(segment, start + (AHEAD + 1) * TILE + offsets, G)
            for side in gl.static_range(2):
                if G.KEY_PAIRS == 1:
                    _copy_tile(rings[side], count, sides[side], place, RUNS)
                else:
                    _unpack_tile(rings[side], count, packed[side], sides[side], place, G)
            count += 1
        if G.KEY_PAIRS > 1:
            async_copy.wait_group(0)  # copies past the segment's end are still writing zeros
        segment = following
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _copy_tile(ring, count, side, place, RUNS: gl.constexpr):
    slot, phase = ring_slot(ring, count)
    mbarrier.wait(ring.drained.index(slot), phase ^ 1)
    tile = ring.tiles.index(slot)
    paging.start_copy(tile.reshape([RUNS, tile.shape[0] // RUNS, tile.shape[1]]), side[0], place)
    async_copy.mbarrier_arrive(ring.filled.index(slot), increment_count=False)


@gluon.jit
def _unpack_tile(ring, count, packed, side, next_place, G: gl.constexpr):
    """Unpacks the oldest packed tile into the ring, and starts to copy the one at `next_place` over it."""
    STAGES: gl.constexpr = packed[0].shape[0]
    PAIRS: gl.constexpr = G.HEAD_DIM // (2 * packed[0].shape[3])
    async_copy.wait_group(2 * STAGES - 1)
    buffer = packed[0].index(count % STAGES)
    # A thread takes eight channels, so that a warp's stores fall on different banks.
    LAYOUT: gl.constexpr = paging.row_layout(buffer.shape, 4, 4 // PAIRS)
    words = buffer.load(LAYOUT)
    scales = words  # only NVFP4 has any
    if PAIRS == 4:
        blocks = words.reshape(buffer.shape[0], buffer.shape[1], buffer.shape[2] // 2, 2)
        scales = packed[1].index(count % STAGES).load(gl.SliceLayout(3, blocks.type.layout))
        scales = scales[:, :, :, None].broadcast_to(blocks.shape).reshape(buffer.shape)
        scales = gl.convert_layout(scales, LAYOUT, assert_trivial=True)
    paging.start_packed_copy(packed, count % STAGES, side, next_place)
    async_copy.commit_group()

    slot, phase = ring_slot(ring, count)
    mbarrier.wait(ring.drained.index(slot), phase ^ 1)
    tile = ring.tiles.index(slot)
    tile.store(unpack_rows(words, scales, gl.float16, PAIRS, G.HAS_FP8).reshape(tile.shape))
    fence_async_shared()
    sync_group()
    mbarrier.arrive(ring.filled.index(slot), count=1)
