"""Joins the parts of tokens whose keys were split among programs, by their softmax statistics.

There is little data and it is in L2, so the time is the number of dependent loads. The launcher
picks a shape in which all parts of a token are likely to fit one round.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fmha_serve.backends.native.kernels import steps
from fmha_serve.backends.native.plan import MERGE_FIELDS
from fmha_serve.core import overlap

_MERGE_FIELDS = gl.constexpr(MERGE_FIELDS)


@gluon.constexpr_function
def _layout(heads, dims):
    """For [part, head, channel]. Four warps take a head each, or else parts; so do spare lanes."""
    lanes = min(32, dims // 4)
    return gl.BlockedLayout([1, 1, 4], [32 // lanes, 1, lanes], [4 // heads, heads, 1], [2, 1, 0])


@gluon.jit
def merge_parts(results, plan, G: gl.constexpr, PARTS: gl.constexpr, HEADS: gl.constexpr, DIMS: gl.constexpr):
    """A program takes one split token, and a block of its heads and channels."""
    ALL_HEADS: gl.constexpr = G.KV_HEADS * G.GROUP
    LAYOUT: gl.constexpr = _layout(HEADS, DIMS)
    STATS: gl.constexpr = gl.SliceLayout(2, LAYOUT)
    OUT: gl.constexpr = gl.SliceLayout(0, LAYOUT)
    ROW: gl.constexpr = gl.SliceLayout(1, OUT)
    overlap.let_next_kernel_start(G.OVERLAPPED)
    fields = plan + gl.program_id(0) * _MERGE_FIELDS
    token, first_part, num_parts = gl.load(fields), gl.load(fields + 1), gl.load(fields + 2)
    heads = gl.program_id(1) * HEADS + gl.arange(0, HEADS, gl.SliceLayout(0, STATS))
    dims = gl.program_id(2) * DIMS + gl.arange(0, DIMS, gl.SliceLayout(0, OUT))[None, :]
    parts = gl.arange(0, PARTS, gl.SliceLayout(1, STATS))[:, None]
    rows = parts * ALL_HEADS + heads[None, :]
    # Even a program with nothing to do waits: the next kernel takes this one's end for that of all before it.
    overlap.wait_for_earlier_kernels(G.OVERLAPPED)
    if num_parts > 0:
        peak = gl.full([HEADS], steps.LOGIT_FLOOR, gl.float32, gl.SliceLayout(0, STATS))
        total = gl.zeros_like(peak)
        acc = gl.zeros([HEADS, DIMS], gl.float32, OUT)
        for start in range(0, num_parts, PARTS):
            first_row = (first_part + start).to(gl.int64) * ALL_HEADS
            real = (parts < num_parts - start) & (heads[None, :] < ALL_HEADS)
            outs_at = (
                results.part_outs
                + first_row * G.HEAD_DIM
                + (rows[:, :, None] * G.HEAD_DIM + dims[None, :, :])
            )
            outs = gl.load(outs_at, real[:, :, None] & (dims[None, :, :] < G.HEAD_DIM), other=0)
            stats_at = results.part_stats + first_row * 2 + rows * 2
            peaks, totals = (
                gl.load(stats_at, real, other=steps.LOGIT_FLOOR),
                gl.load(stats_at + 1, real, other=0),
            )
            new_peak = gl.maximum(peak, gl.max(peaks, 0))
            weights, decay = gl.exp2(peaks - new_peak[None, :]), gl.exp2(peak - new_peak)
            peak = new_peak
            total = total * decay + gl.sum(totals * weights, 0)
            if G.MEAN_PARTS:
                weights *= totals
            acc = acc * gl.convert_layout(decay, ROW)[:, None] + gl.sum(outs * weights[:, :, None], 0)
        out_heads = gl.convert_layout(heads, ROW)
        where = (token, out_heads, out_heads < ALL_HEADS)
        acc = steps.normalise(
            acc, gl.convert_layout(peak, ROW), gl.convert_layout(total, ROW), results, where, G
        )
        steps.store_outputs(acc, results, where, dims, G)
