"""The rows of absorbed attention, for both of its kernels.

All heads read the same cached row, so to `steps` a layer has one KV head, and a request's rows are its
tokens times all heads. HEADS_ABREAST adjacent programs take a block of those rows each and walk the same
keys at the same time, so that all but one find them in L2. HEAD_DIM is the latent, and EXTRA_DIM the
rotary part that follows it in a cached row.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fmha_serve.backends.native.kernels import steps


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
