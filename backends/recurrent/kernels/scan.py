"""The part of prefill that follows the state from chunk to chunk, with the terms that `chunks` prepared.

A program keeps one head's state in its registers for a whole request. The products are transposed, values by
tokens, so that the state and what is written to it enter the tensor cores from where they are. Warps then
meet only for the output's norm. Nothing that a chunk reads depends on the state, so it is copied well ahead.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from fmha_serve.backends.native.kernels.renamed import async_load, barrier
from fmha_serve.backends.recurrent.kernels import tokens
from fmha_serve.backends.recurrent.kernels.chunks import TERMS, VALUE_UNIT
from fmha_serve.core import overlap


@gluon.constexpr_function
def _row_layout(width, warps):
    return gl.BlockedLayout([1, 8], [256 // width, width // 8], [warps, 1], [1, 0])


@gluon.constexpr_function
def _shared_layout(width):
    phases = min(8, width // 8)
    return gl.SwizzledSharedLayout(8, 8 // phases, phases, [1, 0])


@gluon.jit
def scan_chunks(
    layer, terms, scores, decays, out, requests,
    S: gl.constexpr, CHUNK: gl.constexpr, STAGES: gl.constexpr, OVERLAPPED: gl.constexpr,
):  # fmt: skip
    MMA: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [gl.num_warps(), 1], [16, 8])
    LEFT: gl.constexpr = gl.DotOperandLayout(0, MMA, 2)
    RIGHT: gl.constexpr = gl.DotOperandLayout(1, MMA, 2)
    ROWS: gl.constexpr = _row_layout(S.DIM, gl.num_warps())
    overlap.let_next_kernel_start(OVERLAPPED)
    head = gl.program_id(0)
    places, dims = _indices(CHUNK, S.DIM, ROWS)
    gain = gl.load(layer.norm_gain + dims)
    num_requests = gl.load(requests)
    overlap.wait_for_earlier_kernels(OVERLAPPED)
    for number in tl.range(gl.program_id(1), num_requests, gl.num_programs(1), disable_licm=True):
        span = tokens.read_span(requests, number)
        rings = _rings(out.dtype.element_ty, STAGES, CHUNK, S.DIM)
        for stage in gl.static_range(STAGES):
            _start_copies(rings, stage, stage, layer, terms, scores, decays, span, S, CHUNK)
        value_dims, key_dims = _indices(S.DIM, S.DIM, MMA)
        state = gl.load(tokens.state_at(layer, span, head, value_dims, key_dims, S), span.reads_page, 0.0)
        state *= 1 / VALUE_UNIT
        _update_history(layer, span, S)

        for chunk in range(gl.cdiv(span.length, CHUNK)):
            slot = chunk % STAGES
            async_copy.wait_group(STAGES - 1)
            erased, added, queries, keys, gates, own_scores, decay = rings
            before = gl.convert_layout(state.to(gl.float16), LEFT)
            written = _turned(added, slot, MMA).to(gl.float32)
            written = mma_v2(before, _turned(erased, slot, RIGHT), written)
            mixed = mma_v2(before, _turned(queries, slot, RIGHT), gl.zeros([S.DIM, CHUNK], gl.float32, MMA))
            written = gl.convert_layout(written.to(gl.float16), LEFT)
            mixed = mma_v2(written, _turned(own_scores, slot, RIGHT), mixed)
            state *= decay.index(slot).load(gl.SliceLayout(0, MMA))[None, :]
            state = mma_v2(written, keys.index(slot).load(RIGHT), state)

            gate = gates.index(slot).load(ROWS)
            mixed = gl.convert_layout(mixed.permute(1, 0), ROWS) * VALUE_UNIT
            _start_copies(rings, slot, chunk + STAGES, layer, terms, scores, decays, span, S, CHUNK)
            mixed *= tokens.output_scale(gl.sum(mixed * mixed, 1), layer, S)[:, None]
            mixed *= gain * tokens.sigmoid(gate.to(gl.float32))
            own = chunk * CHUNK + places
            gl.store(out + ((span.first_row + own) * S.HEADS + head) * S.DIM + dims, mixed, own < span.length)

        async_copy.wait_group(0)
        state *= VALUE_UNIT
        gl.store(tokens.state_at(layer, span, head, value_dims, key_dims, S), state, span.writes_page)


@gluon.jit
def _indices(HEIGHT: gl.constexpr, WIDTH: gl.constexpr, LAYOUT: gl.constexpr):
    rows = gl.arange(0, HEIGHT, gl.SliceLayout(1, LAYOUT))
    return rows[:, None], gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def _turned(ring, slot, LAYOUT: gl.constexpr):
    return ring.index(slot).permute((1, 0)).load(LAYOUT)


@gluon.jit
def _rings(GATE_DTYPE: gl.constexpr, STAGES: gl.constexpr, CHUNK: gl.constexpr, DIM: gl.constexpr):
    """For each term, then the gates, the scores and the decays."""
    rings = ()
    for _ in gl.static_range(TERMS):
        rings += (gl.allocate_shared_memory(gl.float16, [STAGES, CHUNK, DIM], _shared_layout(DIM)),)
    rings += (gl.allocate_shared_memory(GATE_DTYPE, [STAGES, CHUNK, DIM], _shared_layout(DIM)),)
    rings += (gl.allocate_shared_memory(gl.float16, [STAGES, CHUNK, CHUNK], _shared_layout(CHUNK)),)
    rings += (gl.allocate_shared_memory(gl.float32, [STAGES, DIM], gl.SwizzledSharedLayout(1, 1, 1, [0])),)
    return rings


@gluon.jit
def _start_copies(
    rings, slot, chunk, layer, terms, scores, decays, span, S: gl.constexpr, CHUNK: gl.constexpr
):
    """Tokens beyond the request's end arrive as zeros, which leave the state as it is."""
    head, first = gl.program_id(0), chunk * CHUNK
    first_row = span.first_row + first
    places, dims = _indices(CHUNK, S.DIM, _row_layout(S.DIM, gl.num_warps()))
    is_live = places < span.length - first
    terms_at = (
        terms + (first_row * S.HEADS + head) * (TERMS * S.DIM) + (places * (S.HEADS * TERMS * S.DIM) + dims)
    )
    for term in gl.static_range(TERMS):
        async_load(rings[term].index(slot), terms_at + term * S.DIM, is_live)
    gates_at = (
        layer.gate + (first_row * layer.gate_stride + head * S.DIM) + (places * layer.gate_stride + dims)
    )
    async_load(rings[TERMS].index(slot), gates_at, is_live)

    places, others = _indices(CHUNK, CHUNK, _row_layout(CHUNK, gl.num_warps()))
    scores_at = scores + (first_row * S.HEADS + head) * CHUNK + (places * (S.HEADS * CHUNK) + others)
    async_load(rings[TERMS + 1].index(slot), scores_at, places < span.length - first)
    dims = gl.arange(0, S.DIM, gl.BlockedLayout([4], [32], [gl.num_warps()], [0]))
    decays_at = decays + ((span.place + chunk).to(gl.int64) * S.HEADS + head) * S.DIM + dims
    async_load(rings[TERMS + 2].index(slot), decays_at, dims * 0 + first < span.length)
    async_copy.commit_group()


@gluon.jit
def _update_history(layer, span, S: gl.constexpr):
    channels = gl.program_id(0) * S.DIM + gl.arange(
        0, S.DIM, gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    )
    last_inputs = tokens.load_last_inputs(layer, span, channels, S)
    barrier()
    tokens.store_last_inputs(last_inputs, layer, span, channels, S)
