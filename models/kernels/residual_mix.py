"""`attention_residuals.mix_and_norm` in one pass over memory.

A program holds all candidates of a token in its registers, still in 16 bits: at K3's width they are half of
an SM's. So each is read once, though the softmax needs all of their scores before any can be mixed.

A lone token has one SM, and its time is that of the instructions. So a row is not padded to a power of two,
but cut into pieces [candidate, thread, channel], the last of which has fewer channels for each thread.
"""

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fmha_serve.core import overlap
from fmha_serve.models.products.linear import Norm

CHANNELS_PER_WARP = 1024
_VECTOR = gl.constexpr(8)
_LOG2_E = gl.constexpr(1.4426950408889634)


@gluon.constexpr_function
def _vector_of(piece, width, threads):
    remaining = -(-width // threads) - piece * _VECTOR.value
    return max(2, min(_VECTOR.value, 1 << (remaining - 1).bit_length()))


@gluon.constexpr_function
def _by_thread(warps):
    return gl.BlockedLayout([1, 1], [1, 32], [1, warps], [1, 0])


@gluon.jit
def _channels(PIECE: gl.constexpr, WIDTH: gl.constexpr):
    THREADS: gl.constexpr = 32 * gl.num_warps()
    VECTOR: gl.constexpr = _vector_of(PIECE, WIDTH, THREADS)
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1, VECTOR], [1, 32, 1], [1, gl.num_warps(), 1], [2, 1, 0])
    threads = gl.arange(0, THREADS, gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))[None, :][:, :, None]
    own = gl.arange(0, VECTOR, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, :][:, None, :]
    return PIECE * THREADS * _VECTOR + threads * VECTOR + own


@gluon.jit
def _down(numbers, piece):
    """One number for each candidate, to be broadcast over a piece."""
    return gl.convert_layout(numbers, gl.SliceLayout(1, gl.SliceLayout(2, piece.type.layout)))[:, None][
        :, :, None
    ]


@gluon.jit
def _load(at, starts, WIDTH: gl.constexpr):
    """The pieces of one row, or of the rows at `starts`."""
    THREADS: gl.constexpr = 32 * gl.num_warps()
    pieces = ()
    for piece in gl.static_range((WIDTH - 1) // (THREADS * _VECTOR) + 1):
        channels = _channels(piece, WIDTH)
        pointers = at + channels if starts is None else at + _down(starts, channels) + channels
        if piece * THREADS * _VECTOR + channels.numel <= WIDTH:
            pieces += (gl.load(pointers),)
        else:
            pieces += (gl.load(pointers, channels < WIDTH, 0.0),)
    return pieces


@gluon.jit
def _store(at, values, PIECE: gl.constexpr, WIDTH: gl.constexpr):
    channels = _channels(PIECE, WIDTH)
    gl.store(at + channels, values, channels < WIDTH)


@gluon.jit
def _widen(values, zero):
    """To FP32, in one instruction for each BF16 value.

    The compiler cannot know that two zeros are equal. With one for each pass, it widens the values twice.
    It would otherwise keep the first FP32 copy, and spill it.
    """
    if values.dtype == gl.bfloat16:
        return gl.inline_asm_elementwise(
            "mul.lo.u32 $0, $2, $3; and.b32 $1, $2, $5;",
            "=r,=r,r,r,r,r,r", [values, zero + 0x10000, zero - 0x10000], gl.int32, True, 2,
        ).to(gl.float32, bitcast=True)  # fmt: skip
    else:
        return values.to(gl.float32)


@gluon.jit
def _thread_sums(piece):
    return gl.convert_layout(gl.sum(piece, 2), _by_thread(gl.num_warps()), assert_trivial=True)


@gluon.jit
def _log2_scores(pieces, weights, zero, eps, WIDTH: gl.constexpr):
    dots, squares = 0.0, 0.0
    for piece in gl.static_range(len(pieces)):
        wide = _widen(pieces[piece], zero)
        dots += _thread_sums(wide * weights[piece])
        squares += _thread_sums(wide * wide)
    sums = gl.join(dots, squares)
    if sums.shape[0] > 1:  # a warp for each candidate needs far fewer shuffles than every warp for all
        sums = gl.convert_layout(
            sums, gl.BlockedLayout([1, 4, 2], [1, 32, 1], [gl.num_warps(), 1, 1], [2, 1, 0])
        )
    dots, squares = gl.sum(sums, 1).split()
    scores = dots * _LOG2_E * gl.rsqrt(squares * (1 / WIDTH) + eps)
    return gl.convert_layout(scores, gl.SliceLayout(1, _by_thread(gl.num_warps())))


@gluon.jit(do_not_specialize=["num_snapshots", "num_tokens"])
def _mix_and_norm(
    snapshots, residual, addend, scorer, gain, updated, out, num_snapshots, num_tokens, score_eps, norm_eps,
    WIDTH: gl.constexpr, ROWS: gl.constexpr, OVERLAPPED: gl.constexpr,
):  # fmt: skip
    LAYOUT: gl.constexpr = _by_thread(gl.num_warps())
    overlap.let_next_kernel_start(OVERLAPPED)
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    # Spare rows repeat the last snapshot. That starts beyond 2^31 from 42,800 tokens of K3.
    starts = gl.minimum(rows, num_snapshots - 1).to(gl.int64) * num_tokens * WIDTH
    zero, other_zero = num_tokens >> 31, num_snapshots >> 31
    weights, gains = _load(scorer, None, WIDTH), _load(gain, None, WIDTH)
    if OVERLAPPED:
        lines = gl.minimum(gl.arange(0, 32 * gl.num_warps(), gl.SliceLayout(0, LAYOUT)) * 32, WIDTH - 1)
        lines = lines[None, :] + gl.program_id(0).to(gl.int64) * WIDTH
        overlap.prefetch(snapshots + starts[:, None] + lines)
        overlap.prefetch(residual + lines)
        if addend is not None:
            overlap.prefetch(addend + lines)
    overlap.wait_for_earlier_kernels(OVERLAPPED)

    for token in range(gl.program_id(0), num_tokens, gl.num_programs(0)):
        at = gl.cast(token, gl.int64) * WIDTH
        last = _load(residual + at, None, WIDTH)
        if addend is not None:
            added = _load(addend + at, None, WIDTH)
        earlier = _load(snapshots + at, starts, WIDTH)
        if addend is not None:
            sums = ()
            for piece in gl.static_range(len(last)):
                sums += (last[piece] + added[piece],)
                _store(updated + at, sums[piece], piece, WIDTH)
            last = sums

        last_score = gl.sum(_log2_scores(last, weights, zero, score_eps, WIDTH), 0)
        scores = _log2_scores(earlier, weights, zero, score_eps, WIDTH)
        peak = gl.maximum(gl.max(scores, 0), last_score)
        shares = gl.where(rows < num_snapshots, gl.exp2(scores - peak), 0)
        last_share = gl.exp2(last_score - peak)
        unit = 1 / (gl.sum(shares, 0) + last_share)

        results, squares = (), 0.0
        for piece in gl.static_range(len(last)):
            mixed = gl.sum(_widen(earlier[piece], other_zero) * _down(shares * unit, last[piece]), 0)[
                None, :, :
            ]
            mixed += _widen(last[piece], zero) * (last_share * unit)
            mixed = _widen(mixed.to(out.dtype.element_ty), zero)
            squares += _thread_sums(mixed * mixed)
            results += (mixed * _widen(gains[piece], zero),)
        scale = gl.rsqrt(gl.sum(gl.sum(squares, 1), 0) * (1 / WIDTH) + norm_eps)
        for piece in gl.static_range(len(last)):
            _store(out + at, results[piece] * scale, piece, WIDTH)


def mix_and_norm(
    snapshots: torch.Tensor,
    residual: torch.Tensor,
    addend: torch.Tensor | None,
    scorer: Norm,
    norm: Norm,
    is_persistent: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    num_snapshots, num_tokens, width = snapshots.shape
    updated = residual if addend is None else torch.empty_like(residual)
    out = torch.empty_like(residual)
    rows, programs = triton.next_power_of_2(num_snapshots), num_tokens
    warps = min(max(triton.next_power_of_2(width) // CHANNELS_PER_WARP, 1), 32)
    if is_persistent:
        # With fewer candidates, the registers of an SM hold several programs.
        programs = min(programs, torch.cuda.get_device_properties().multi_processor_count * max(1, 8 // rows))
    _mix_and_norm[(programs,)](
        snapshots, residual, addend, scorer.weight, norm.weight, updated, out, num_snapshots, num_tokens,
        scorer.eps, norm.eps, width, rows, num_warps=warps, **overlap.launch_options(),
    )  # fmt: skip
    return updated, out
