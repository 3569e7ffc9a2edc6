"""The rows of absorbed attention, for both of its kernels.

All heads read the same cached row, so to `steps` a layer has one KV head, and a request's rows are its
tokens times all heads. HEADS_ABREAST adjacent programs take a block of those rows each and walk the same
keys at the same time, so that all but one find them in L2. HEAD_DIM is the latent, and EXTRA_DIM the
rotary part that follows it in a cached row.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fmha_serve.backends.native.kernels import paging, steps
from fmha_serve.core import overlap


@gluon.jit
def own_rows(places, ROWS: gl.constexpr, G: gl.constexpr):
    """The rows at these places of the program's block."""
    return gl.program_id(0) % G.HEADS_ABREAST * ROWS + places


@gluon.jit
def load_queries(side, segment, rows, dims, G: gl.constexpr):
    """Of one part of the queries, in the dtype that the cache unpacks to."""
    data, token_stride, head_stride = side
    tokens, heads, real = steps.rows_of(segment, rows, G)
    first = data + (tokens.to(gl.int64) * token_stride + heads.to(gl.int64) * head_stride)
    return steps.as_operand(gl.load(first + dims, real, other=0), G)


@gluon.jit
def load_bounds(bounds, segment, rows, G: gl.constexpr):
    """The first key that each row does not see in this segment."""
    tokens, _, real = steps.rows_of(segment, rows, G)
    return gl.minimum(gl.load(bounds + tokens, real, other=0), segment.end_key)


@gluon.jit
def prefetch(pool, segment, runs, TILE: gl.constexpr, COUNT: gl.constexpr, G: gl.constexpr):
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
                offsets = gl.minimum(start + paging.along(2, 32, LAYOUT) * 64, RUN_BYTES - 64)
                overlap.prefetch(firsts[tile] + offsets)
