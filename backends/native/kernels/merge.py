"""Joins the parts of tokens whose keys were split among programs, by their softmax statistics."""

import triton
import triton.language as tl

from fmha_serve.backends.native.kernels import steps
from fmha_serve.backends.native.plan import MERGE_FIELDS

_MERGE_FIELDS = tl.constexpr(MERGE_FIELDS)


@triton.jit
def merge_parts(
    results, plan,
    G: tl.constexpr, BLOCK_PARTS: tl.constexpr, BLOCK_HEADS: tl.constexpr, BLOCK_DIM: tl.constexpr,
):  # fmt: skip
    """A program takes one split token, and a block of its heads and channels."""
    HEADS: tl.constexpr = G.KV_HEADS * G.GROUP
    steps.let_next_kernel_start(G.OVERLAPPED)
    fields = plan + tl.program_id(0) * _MERGE_FIELDS
    token, first_part, num_parts = tl.load(fields), tl.load(fields + 1), tl.load(fields + 2)
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    dims = tl.program_id(2) * BLOCK_DIM + tl.arange(0, BLOCK_DIM)[None, :]
    steps.wait_for_earlier_kernels(G.OVERLAPPED)
    if num_parts > 0:
        peak = tl.full([BLOCK_HEADS], steps.LOGIT_FLOOR, tl.float32)
        total = tl.zeros([BLOCK_HEADS], tl.float32)
        acc = tl.zeros([BLOCK_HEADS, BLOCK_DIM], tl.float32)
        for start in range(0, num_parts, BLOCK_PARTS):
            parts = start + tl.arange(0, BLOCK_PARTS)[:, None]
            part_rows = (first_part + parts).to(tl.int64) * HEADS + heads
            real = (parts < num_parts) & (heads < HEADS)
            peaks = tl.load(results.part_stats + part_rows * 2, real, other=steps.LOGIT_FLOOR)
            totals = tl.load(results.part_stats + part_rows * 2 + 1, real, other=0)
            wanted = real[:, :, None] & (dims < G.HEAD_DIM)
            outs = tl.load(results.part_outs + part_rows[:, :, None] * G.HEAD_DIM + dims, wanted, other=0)
            new_peak = tl.maximum(peak, tl.max(peaks, 0))
            weights, decay = tl.exp2(peaks - new_peak), tl.exp2(peak - new_peak)
            peak = new_peak
            total = total * decay + tl.sum(totals * weights, 0)
            acc = acc * decay[:, None] + tl.sum(outs * weights[:, :, None], 0)
        where = (token, heads, heads < HEADS)
        steps.store_outputs(steps.normalise(acc, peak, total, results, where, G), results, where, dims, G)
