"""`attention_residuals.mix_and_norm` in one pass over memory.

A program holds all candidates of a token in its registers, still in 16 bits: at K3's width they are half of
an SM's. So each is read once, though the softmax needs all of their scores before any can be mixed.
"""

import torch
import triton
import triton.language as tl

from fmha_serve.core import overlap

CHANNELS_PER_WARP = 1024
_PREFETCH_STRIDE = tl.constexpr(32)


@triton.jit
def _widen(values, zero):
    """To FP32, in one instruction for each BF16 value, and on two different pipes.

    The compiler cannot know that `zero` is. With another one for each pass, it widens the values twice.
    It would otherwise keep the first FP32 copy, and spill it.
    """
    if values.dtype == tl.bfloat16:
        return tl.inline_asm_elementwise(
            "mad.lo.u32 $0, $2, 65536, $3; lop3.b32 $1, $2, 0xffff0000, $4, 0xea;",
            "=r,=r,r,r,r", [values, zero], tl.int32, True, 2,
        ).to(tl.float32, bitcast=True)  # fmt: skip
    else:
        return values.to(tl.float32)


@triton.jit
def _scores(wide, scorer, eps, WIDTH: tl.constexpr):
    """Of [candidate, channel]. Both sums are one reduction, whose barriers cost more than its arithmetic."""
    dots, squares = tl.sum(tl.join(wide * scorer, wide * wide), 1).split()
    return dots * tl.rsqrt(squares / WIDTH + eps)


@triton.jit(do_not_specialize=["num_snapshots", "num_tokens"])
def _mix_and_norm(
    snapshots, residual, addend, scorer, gain, updated, out, num_snapshots, num_tokens, score_eps, norm_eps,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr, OVERLAPPED: tl.constexpr,
):  # fmt: skip
    overlap.let_next_kernel_start(OVERLAPPED)
    channels = tl.arange(0, BLOCK)[None, :]
    live = channels < WIDTH
    rows = tl.arange(0, ROWS)
    is_snapshot = rows < num_snapshots
    # The last snapshot starts beyond 2^31 from 42,800 tokens of K3.
    starts = tl.minimum(rows, num_snapshots - 1).to(tl.int64)[:, None] * num_tokens * WIDTH
    zero, other_zero = num_tokens >> 31, num_snapshots >> 31
    weights = tl.load(scorer + channels, live, 0.0)
    gains = tl.load(gain + channels, live, 0.0)
    if OVERLAPPED:
        lines = tl.minimum(tl.arange(0, BLOCK // _PREFETCH_STRIDE) * _PREFETCH_STRIDE, WIDTH - 1)
        lines += tl.program_id(0).to(tl.int64) * WIDTH
        overlap.prefetch(snapshots + starts + lines[None, :])
        overlap.prefetch(residual + lines)
        if addend is not None:
            overlap.prefetch(addend + lines)
    overlap.wait_for_earlier_kernels(OVERLAPPED)

    for token in range(tl.program_id(0), num_tokens, tl.num_programs(0)):
        at = tl.cast(token, tl.int64) * WIDTH + channels
        last = tl.load(residual + at, live, 0.0)
        if addend is not None:
            added = tl.load(addend + at, live, 0.0)
        earlier = tl.load(snapshots + starts + at, is_snapshot[:, None] & live, 0.0)
        if addend is not None:
            last = last + added
            tl.store(updated + at, last, live)

        last_score = tl.sum(_scores(_widen(last, zero), weights, score_eps, WIDTH))
        scores = tl.where(
            is_snapshot, _scores(_widen(earlier, zero), weights, score_eps, WIDTH), -float("inf")
        )
        peak = tl.maximum(tl.max(scores), last_score)
        shares, last_share = tl.exp(scores - peak), tl.exp(last_score - peak)
        total = tl.sum(shares) + last_share
        mixed = tl.sum(_widen(earlier, other_zero) * (shares / total)[:, None], 0, keep_dims=True)
        mixed = _widen((mixed + _widen(last, other_zero) * (last_share / total)).to(last.dtype), zero)
        scale = tl.rsqrt(tl.sum(tl.sum(mixed * mixed, 1)) / WIDTH + norm_eps)
        tl.store(out + at, mixed * scale * _widen(gains, token >> 31), live)


def mix_and_norm(snapshots, residual, addend, scorer, norm, is_persistent):
    num_snapshots, num_tokens, width = snapshots.shape
    updated = residual if addend is None else torch.empty_like(residual)
    out = torch.empty_like(residual)
    block, rows = triton.next_power_of_2(max(width, 32)), triton.next_power_of_2(num_snapshots)
    programs = num_tokens
    if is_persistent:
        # With fewer candidates, the registers of an SM hold several programs.
        programs = min(programs, torch.cuda.get_device_properties().multi_processor_count * max(1, 8 // rows))
    _mix_and_norm[(programs,)](
        snapshots, residual, addend, scorer.weight, norm.weight, updated, out, num_snapshots, num_tokens,
        scorer.eps, norm.eps, width, block, rows,
        num_warps=min(max(block // CHANNELS_PER_WARP, 1), 32), **overlap.launch_options(),
    )  # fmt: skip
    return updated, out
