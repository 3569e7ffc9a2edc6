"""The part of prefill that needs no state, for all chunks at once. `scan` does the rest.

Let D(j, i) be the decay of a key's channel from just after token j through token i, and S the state before
the chunk. The tokens write u = U + W S^T to the state, where

    A[i, j] = strength_i * sum(k_i D(j, i) k_j) for j < i,   P = (I + A)^-1 diag(strength)
    U = P V,   W = -P (K D(start, i))

D(j, i) cannot be split as D(start, i) / D(start, j): a decay has no lower bound, and the quotient overflows.
So the pairs are taken by the highest bit in which i and j differ. All pairs of one such level lie on both
sides of the middle of an aligned block, and D(j, middle) D(middle, i) has two factors of at most 1. A level
is then one matrix product, and the same levels build the inverse from ever larger blocks.

Tiles are [warp, token, channel]: each warp has 32 of the channels.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from fmha_serve.backends.native.kernels.paging import along, per_run
from fmha_serve.backends.recurrent.kernels import tokens
from fmha_serve.core import overlap

CHANNELS_PER_WARP = 32
_SHARE = gl.constexpr(CHANNELS_PER_WARP)

TERMS = gl.constexpr(4)
"""A token and head have this many rows of terms for `scan`: W, U, q D(start, i) and k D(i, end)."""

VALUE_UNIT = gl.constexpr(64.0)
"""The products take FP16, whose three more bits matter where similar keys make terms cancel.

Values and the state are counted in this unit, and so may reach four million. What it pushes below FP16's
range is far under the epsilon of the output's norm.
"""

_LEAST_LOG2_DECAY = gl.constexpr(-1000.0)
"""It gives zero as surely as any lower one, and FP16 can hold it."""


@gluon.jit(do_not_specialize=["strengths", "strengths_stride"])
def prepare_chunks(
    layer, strengths, strengths_stride, terms, scores, decays, chunks,
    S: gl.constexpr, CHUNK: gl.constexpr, LEVELS: gl.constexpr, OVERLAPPED: gl.constexpr,
):  # fmt: skip
    """`scores` [token i, head, j] gets sum(q_i D(j, i) k_j); `decays` [chunk, head, dim], D(start, end)."""
    WARPS: gl.constexpr = gl.num_warps()
    MMA: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1, 1], [1, 16, 8])
    ROWS: gl.constexpr = gl.BlockedLayout([1, 1, 8], [WARPS, 8 // WARPS, 4], [1, WARPS, 1], [2, 0, 1])
    PAIRS: gl.constexpr = gl.BlockedLayout([WARPS, 1, 2], [1, 4, 8], [1, WARPS, 1], [2, 1, 0])
    PAIR: gl.constexpr = gl.SliceLayout(0, PAIRS)
    overlap.let_next_kernel_start(OVERLAPPED)
    head = gl.program_id(0)
    dims = _dims(ROWS)
    channels = head * S.DIM + dims
    i, j = along(1, CHUNK, MMA) + gl.zeros([WARPS, CHUNK, CHUNK], gl.int32, MMA), along(2, CHUNK, MMA)
    num_chunks = gl.load(chunks)
    overlap.wait_for_earlier_kernels(OVERLAPPED)
    for number in tl.range(gl.program_id(1), num_chunks, gl.num_programs(1), disable_licm=True):
        span = tokens.read_span(chunks, number)
        own = span.place + along(1, CHUNK, ROWS)
        _prefetch_inputs(layer, span, head, S, CHUNK)
        log_decay = gl.maximum(tokens.log2_decay(layer, span, own, head, channels), _LEAST_LOG2_DECAY)
        log_decay = _right(log_decay.to(gl.float16), MMA)
        query = gl.convert_layout(
            _at_length_1(tokens.convolve(layer, span, own, tokens.QUERY, channels, S)), MMA
        )
        key = gl.convert_layout(_at_length_1(tokens.convolve(layer, span, own, tokens.KEY, channels, S)), MMA)
        value = tokens.convolve(layer, span, own, tokens.VALUE, channels, S) * (1 / VALUE_UNIT)
        value = _right(value.to(gl.float16), MMA)

        overlaps = gl.zeros([WARPS, CHUNK, CHUNK], gl.float32, MMA)
        own_scores = gl.where(i == j, _product(query, key.permute(0, 2, 1), MMA), 0)
        for level in gl.static_range(LEVELS):
            is_after_middle = (i >> level & 1) == 1
            to_middle = _decay(((i ^ j) >> level == 0) & ((j <= i) == is_after_middle), log_decay, MMA)
            to_middle = to_middle.to(gl.float16)
            keys = key * to_middle
            is_pair = ((i ^ j) >> level == 1) & is_after_middle
            overlaps = gl.where(is_pair, _product(keys, keys.permute(0, 2, 1), MMA), overlaps)
            own_scores = gl.where(
                is_pair, _product(query * to_middle, keys.permute(0, 2, 1), MMA), own_scores
            )

        pair_rows = span.place + gl.arange(0, CHUNK, gl.SliceLayout(1, PAIR))[:, None]
        scores_at = scores + ((span.first_row + pair_rows) * S.HEADS + head) * CHUNK
        scores_at += gl.arange(0, CHUNK, gl.SliceLayout(0, PAIR))[None, :]
        gl.store(scores_at, gl.sum(gl.convert_layout(own_scores, PAIRS), 0), pair_rows < span.length)
        strengths_at = strengths + span.first_row * strengths_stride + head
        overlaps = gl.sum(gl.convert_layout(overlaps, PAIRS), 0)
        overlaps *= _strengths(strengths_at, strengths_stride, pair_rows, span)
        overlaps = gl.convert_layout(overlaps.to(gl.float16), gl.SliceLayout(0, MMA))[None, :, :]
        inverse = _inverse(overlaps, i, j, LEVELS, MMA)
        solver = (inverse * _strengths(strengths_at, strengths_stride, span.place + j, span)).to(gl.float16)

        from_start = _decay(j <= i, log_decay, MMA)
        key = key.to(gl.float32)
        terms_at = terms + ((span.first_row + own) * S.HEADS + head) * (TERMS * S.DIM) + dims
        results = (
            _product(solver, (-key * from_start).to(gl.float16), MMA),
            _product(solver, value, MMA),
            query.to(gl.float32) * from_start,
            key * _decay(j > i, log_decay, MMA),
        )
        for term in gl.static_range(TERMS):
            gl.store(
                terms_at + term * S.DIM,
                gl.convert_layout(results[term].to(gl.float16), ROWS),
                own < span.length,
            )
        decays_at = decays + (gl.cast(number, gl.int64) * S.HEADS + head) * S.DIM
        rows = along(1, CHUNK, MMA)
        decays_at += _dims(MMA) + rows * 0
        gl.store(decays_at, from_start, rows == CHUNK - 1)


@gluon.jit
def _dims(LAYOUT: gl.constexpr):
    warps = gl.arange(0, gl.num_warps(), gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)))
    return per_run(warps, LAYOUT) * _SHARE + along(2, _SHARE, LAYOUT)


@gluon.jit
def _prefetch_inputs(layer, span, head, S: gl.constexpr, CHUNK: gl.constexpr):
    """Barriers keep the loads of queries, keys and values apart, so each would wait for memory in turn."""
    LAYOUT: gl.constexpr = gl.BlockedLayout(
        [1, 1], [32 // gl.num_warps(), gl.num_warps()], [gl.num_warps(), 1], [1, 0]
    )
    own = gl.minimum(span.place + gl.arange(0, CHUNK, gl.SliceLayout(1, LAYOUT)), span.length - 1)
    shares = gl.arange(0, gl.num_warps(), gl.SliceLayout(0, LAYOUT))[None, :] * _SHARE
    at = layer.inputs + (span.first_row + own[:, None]) * layer.inputs_stride + shares
    for part in gl.static_range(3):
        overlap.prefetch(at + (part * S.HEADS + head) * S.DIM)


@gluon.jit
def _at_length_1(tile):
    squares = gl.sum(gl.sum(tile * tile, 2), 0)
    return (tile * tokens.inverse_length(squares)[None, :][:, :, None]).to(gl.float16)


@gluon.jit
def _strengths(at, stride, own, span):
    return tokens.sigmoid(gl.load(at + own.to(gl.int64) * stride, own < span.length, 0.0).to(gl.float32))


@gluon.jit
def _right(tile, MMA: gl.constexpr):
    return gl.convert_layout(tile, gl.DotOperandLayout(1, MMA, 2))


@gluon.jit
def _product(left, right, MMA: gl.constexpr):
    zeros = gl.zeros([left.shape[0], left.shape[1], right.shape[2]], gl.float32, MMA)
    return mma_v2(gl.convert_layout(left, gl.DotOperandLayout(0, MMA, 2)), _right(right, MMA), zeros)


@gluon.jit
def _decay(is_included, log_decay, MMA: gl.constexpr):
    """For each token i, the decay over the tokens j that it includes.

    The logarithms have one sign, so their sum keeps its precision, as a difference of running sums would not.
    """
    return gl.exp2(_product(gl.where(is_included, 1.0, 0.0).to(gl.float16), log_decay, MMA))


@gluon.jit
def _inverse(lower, i, j, LEVELS: gl.constexpr, MMA: gl.constexpr):
    """(I + lower)^-1. If T inverts the diagonal blocks and L joins them in pairs, T - T L T inverts those."""
    inverse = gl.where(i == j, 1.0, -gl.where((i ^ j) == 1, lower, 0).to(gl.float32))
    for level in gl.static_range(1, LEVELS):
        blocks = inverse.to(gl.float16)
        joined = _product(blocks, gl.where((i ^ j) >> level == 1, lower, 0).to(gl.float16), MMA)
        inverse -= _product(joined.to(gl.float16), blocks, MMA)
    return inverse
