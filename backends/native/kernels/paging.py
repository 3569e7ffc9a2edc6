"""Asynchronous copies from pages into shared memory, for the Gluon kernels.

A tile is [run, token, column]. Each run of tokens lies within one page, and one warp copies it.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fmha_serve.backends.native.kernels import steps
from fmha_serve.backends.native.kernels.renamed import async_load
from fmha_serve.core import overlap

ROW_MAJOR = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [2, 1, 0]))


@gluon.constexpr_function
def row_layout(shape, warps, width):
    """Adjacent lanes hold `width` adjacent columns each."""
    lanes = min(32, shape[2] // width)
    return gl.BlockedLayout([shape[0] // warps, 1, width], [1, 32 // lanes, lanes], [warps, 1, 1], [2, 1, 0])


@gluon.jit
def packed_buffers(
    STAGES: gl.constexpr,
    RUNS: gl.constexpr,
    TOKENS: gl.constexpr,
    DIM: gl.constexpr,
    PAIRS: gl.constexpr,
    LAYOUT: gl.constexpr,
):
    """Shared memory for tiles as they lie in the page: words and, with NVFP4, block scales."""
    buffers = (gl.allocate_shared_memory(gl.int32, [STAGES, RUNS, TOKENS, DIM // (2 * PAIRS)], LAYOUT),)
    if PAIRS == 4:
        buffers += (gl.allocate_shared_memory(gl.uint8, [STAGES, RUNS, TOKENS, DIM // 16], ROW_MAJOR),)
    return buffers


@gluon.jit
def locate(pages, starts, segment, G: gl.constexpr):
    """For runs that begin at key `starts`: their first row in the pool, the keys left, and the head."""
    return steps.cache_rows(pages, starts, segment, G), segment.end_key - starts, segment.kv_head


@gluon.jit
def start_packed_copy(buffers, slot, side, place):
    start_copy(buffers[0].index(slot), side[0], place)
    if side[1] is not None:
        start_copy(buffers[1].index(slot), side[1], place)


@gluon.jit
def start_copy(buffer, pool, place, ROW_STRIDE: gl.constexpr = 0):
    """Tokens past the end arrive as zeros, whatever the page holds.

    Rows that are wider than the buffer's have a stride, which counts the buffer's elements.
    """
    first_rows, keys_left, _ = place
    COLUMNS: gl.constexpr = buffer.shape[2]
    STRIDE: gl.constexpr = max(COLUMNS, ROW_STRIDE)
    WIDTH: gl.constexpr = min(COLUMNS, 128 // buffer.dtype.primitive_bitwidth)
    LAYOUT: gl.constexpr = row_layout(buffer.shape, gl.num_warps(), WIDTH)
    # A token's low bits come from the lane. The others are constants, and need no register or addition.
    LANE_BITS: gl.constexpr = 32 * WIDTH // min(COLUMNS, 32 * WIDTH) - 1
    tokens = along(1, buffer.shape[1], LAYOUT)
    by_lane, constant = tokens & LANE_BITS, tokens & ~LANE_BITS
    first = pool.to(gl.pointer_type(buffer.dtype)) + per_run(first_rows * STRIDE, LAYOUT)
    pointers = first + (by_lane * STRIDE + along(2, COLUMNS, LAYOUT)) + constant * STRIDE
    async_load(buffer, pointers, constant < per_run(keys_left, LAYOUT) - by_lane)


@gluon.jit
def along(AXIS: gl.constexpr, SIZE: gl.constexpr, LAYOUT: gl.constexpr):
    """0 to SIZE - 1 along axis 1 or 2 of a three-axis layout."""
    numbers = gl.arange(0, SIZE, gl.SliceLayout(0, gl.SliceLayout(3 - AXIS, LAYOUT)))
    return gl.expand_dims(numbers[None, :], 3 - AXIS)


@gluon.jit
def per_run(numbers, LAYOUT: gl.constexpr):
    """[run] as [run, 1, 1] in a three-axis layout."""
    numbers = gl.convert_layout(numbers, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)), assert_trivial=True)
    return numbers[:, None][:, :, None]


@gluon.jit
def prefetch(side, place, TOKENS: gl.constexpr, DIM: gl.constexpr, PAIRS: gl.constexpr):
    """Asks L2 for each run's words. Unlike a copy, this is safe while earlier kernels still write pages."""
    first_rows = place[0]
    ROW_BYTES: gl.constexpr = 2 * DIM // PAIRS
    LINES: gl.constexpr = TOKENS * ROW_BYTES // 64
    LAYOUT: gl.constexpr = row_layout([first_rows.shape[0], 1, LINES], gl.num_warps(), 1)
    first = side[0].to(gl.pointer_type(gl.uint8)) + per_run(first_rows * ROW_BYTES, LAYOUT)
    overlap.prefetch(first + along(2, LINES, LAYOUT) * 64)
