"""The first and last steps of a mixture of experts: the router's logits, and the weighted sum.

A router's weights are [term, expert, input] in the model's dtype. FP32 weights are the sum of two terms.
"""

import triton
import triton.language as tl

from fmha_serve.core import overlap


@triton.jit
def lone_logits(
    values, gains, normed, weight, bias, logits,
    EPS: tl.constexpr, EXPERTS: tl.constexpr, INPUTS: tl.constexpr, TERMS: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, OVERLAPPED: tl.constexpr,
):  # fmt: skip
    """The grid is (ROWS experts, token). With `gains` it norms first, and leaves the result in `normed`."""
    overlap.let_next_kernel_start(OVERLAPPED)
    token, experts = tl.program_id(1), tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    columns = tl.arange(0, BLOCK)[None, :]
    live = columns < INPUTS
    at = weight + tl.minimum(experts, EXPERTS - 1)[:, None] * INPUTS + columns
    w = tl.load(at, live, 0.0).to(tl.float32)
    if TERMS == 2:
        w += tl.load(at + EXPERTS * INPUTS, live, 0.0).to(tl.float32)
    offsets = 0.0 if bias is None else tl.load(bias + experts, experts < EXPERTS)
    if gains is not None:
        factors = tl.load(gains + columns, live, 0.0).to(tl.float32)
    overlap.wait_for_earlier_kernels(OVERLAPPED)
    x = tl.load(values + token * INPUTS + columns, live, 0.0)
    if gains is not None:
        wide = x.to(tl.float32)
        x = (wide * tl.rsqrt(tl.sum(wide * wide, 1)[:, None] / INPUTS + EPS) * factors).to(x.dtype)
        tl.store(normed + token * INPUTS + columns, x, live & (tl.program_id(0) == 0))
    tl.store(logits + token * EXPERTS + experts, tl.sum(w * x.to(tl.float32), 1) + offsets, experts < EXPERTS)


@triton.jit(do_not_specialize=["num_tokens"])
def tiled_logits(
    values, weight, bias, logits, counts, num_tokens,
    EXPERTS: tl.constexpr, INPUTS: tl.constexpr, TERMS: tl.constexpr, TILE: tl.constexpr,
    OVERLAPPED: tl.constexpr,
):  # fmt: skip
    """The grid is (TILE experts, part of the inputs, TILE tokens). It also empties the experts' queues."""
    overlap.let_next_kernel_start(OVERLAPPED)
    part, num_parts, steps = tl.program_id(1), tl.num_programs(1), tl.arange(0, TILE)
    experts, tokens = tl.program_id(0) * TILE + steps, tl.program_id(2).to(tl.int64) * TILE + steps
    weight += tl.minimum(experts, EXPERTS - 1)[None, :] * INPUTS
    values += tl.minimum(tokens, num_tokens - 1)[:, None] * INPUTS
    overlap.wait_for_earlier_kernels(OVERLAPPED)
    tl.store(counts + experts, 0, (experts < EXPERTS) & (part + tl.program_id(2) == 0))
    sums = tl.zeros([TILE, TILE], tl.float32)
    if bias is not None:
        sums += tl.load(bias + experts, (experts < EXPERTS) & (part == 0), 0.0)[None, :]
    for step in range(part, tl.cdiv(INPUTS, TILE), num_parts):
        columns = step * TILE + steps
        x = tl.load(values + columns[None, :], columns[None, :] < INPUTS, 0.0)
        for term in tl.static_range(TERMS):
            w = tl.load(weight + term * EXPERTS * INPUTS + columns[:, None], columns[:, None] < INPUTS, 0.0)
            sums = tl.dot(x, w, sums)
    at = logits + (tokens[:, None] * num_parts + part) * EXPERTS + experts[None, :]
    tl.store(at, sums, (tokens < num_tokens)[:, None] & (experts < EXPERTS)[None, :])


@triton.jit
def add_shares(
    results, shares, residual,
    WIDTH: tl.constexpr, TOP_K: tl.constexpr, HAS_GAPS: tl.constexpr, BLOCK: tl.constexpr,
    OVERLAPPED: tl.constexpr,
):  # fmt: skip
    """The grid is (token, BLOCK channels). Slots are added in their order, so every run gives the same.

    With HAS_GAPS, a slot whose share is 0 may have no result.
    """
    overlap.let_next_kernel_start(OVERLAPPED)
    token, channels = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live = channels < WIDTH
    overlap.wait_for_earlier_kernels(OVERLAPPED)
    total = tl.load(residual + token * WIDTH + channels, live).to(tl.float32)
    for slot in tl.static_range(TOP_K):
        row = token * TOP_K + slot
        share = tl.load(shares + row)
        exists = live & (share != 0) if HAS_GAPS else live
        total += tl.load(results + row * WIDTH + channels, exists, 0.0).to(tl.float32) * share
    tl.store(residual + token * WIDTH + channels, total, live)
