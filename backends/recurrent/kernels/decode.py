"""One token of delta attention: convolution, gates, state update and output norm. It is bound by memory.

A program reads a head's whole state into its registers, and works out the token's vectors while that is on
its way. Both products with the state use it as it was before the write, so they share one pass:
(S + u k^T) q = S q + u (k . q).
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fmha_serve.backends.native.kernels.renamed import barrier
from fmha_serve.backends.recurrent.kernels import tokens
from fmha_serve.core import overlap


@gluon.jit(do_not_specialize=["strengths", "strengths_stride"])
def decode_step(layer, strengths, strengths_stride, out, requests, S: gl.constexpr, OVERLAPPED: gl.constexpr):
    LANES: gl.constexpr = min(16, S.DIM // 4)
    STATE: gl.constexpr = gl.BlockedLayout([1, 4], [32 // LANES, LANES], [gl.num_warps(), 1], [1, 0])
    BY_KEY: gl.constexpr = gl.SliceLayout(0, STATE)
    BY_VALUE: gl.constexpr = gl.SliceLayout(1, STATE)
    VECTOR: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    overlap.let_next_kernel_start(OVERLAPPED)
    head, dims = gl.program_id(0), gl.arange(0, S.DIM, VECTOR)
    channels = head * S.DIM + dims
    value_dims, key_dims = gl.arange(0, S.DIM, BY_VALUE)[:, None], gl.arange(0, S.DIM, BY_KEY)[None, :]
    num_requests = gl.load(requests)
    overlap.wait_for_earlier_kernels(OVERLAPPED)
    for number in tl.range(gl.program_id(1), num_requests, gl.num_programs(1), disable_licm=True):
        span = tokens.read_span(requests, number)
        state_at = tokens.state_at(layer, span, head, value_dims, key_dims, S)
        state = gl.load(state_at, span.reads_page, 0.0)

        token = 0
        query = tokens.convolve(layer, span, token, tokens.QUERY, channels, S)
        key = tokens.convolve(layer, span, token, tokens.KEY, channels, S)
        value = tokens.convolve(layer, span, token, tokens.VALUE, channels, S)
        last_inputs = tokens.load_last_inputs(layer, span, channels, S)
        gate = tokens.load_gate(layer, span, token, channels).to(gl.float32)
        gate = tokens.sigmoid(gate) * gl.load(layer.norm_gain + dims)
        strength = tokens.sigmoid(
            gl.load(strengths + span.first_row * strengths_stride + head).to(gl.float32)
        )
        decay = gl.exp2(tokens.log2_decay(layer, span, token, head, channels))
        barrier()
        tokens.store_last_inputs(last_inputs, layer, span, channels, S)

        query, key = gl.convert_layout(query, BY_KEY), gl.convert_layout(key, BY_KEY)
        query *= tokens.inverse_length(gl.sum(query * query, 0))
        key *= tokens.inverse_length(gl.sum(key * key, 0))
        state *= gl.convert_layout(decay, BY_KEY)[None, :]
        written = strength * (gl.convert_layout(value, BY_VALUE) - gl.sum(state * key[None, :], 1))
        mixed = gl.sum(state * query[None, :], 1) + written * gl.sum(key * query, 0)
        gl.store(state_at, state + written[:, None] * key[None, :], span.writes_page)

        mixed = gl.convert_layout(mixed, VECTOR)
        mixed *= tokens.output_scale(gl.sum(mixed * mixed, 0), layer, S)
        gl.store(out + span.first_row * (S.HEADS * S.DIM) + channels, mixed * gate)
