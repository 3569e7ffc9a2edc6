"""Attention over runs of picks (see `runs.py`) on any architecture, with layouts left to Triton."""

import triton
import triton.language as tl

from fmha_serve.backends.msa.kernels import runs
from fmha_serve.backends.native.kernels.many_rows import load_tile
from fmha_serve.backends.native.kernels.unpack import pair_order


@triton.jit(do_not_specialize=runs.UNSPECIALIZED)
def attend_by_block(
    query, keys, values, results, picks, origins, table, chunk_at, num_tokens, first_head, num_heads,
    pool_pages, query_stride, logit_scale, out_scale,
    G: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    STEP: tl.constexpr = ROWS // triton.next_power_of_2(G.GROUP)
    rows, dims, offsets = tl.arange(0, ROWS), tl.arange(0, G.HEAD_DIM)[None, :], tl.arange(0, G.PAGE)
    share = runs.share_of(picks, origins, table + chunk_at, num_tokens, first_head, num_heads, pool_pages)
    first = share.first
    while first < share.end:
        run = runs.find_run(share, first, tl.arange(0, runs.MAX_RUN), G)
        k = _load_block(keys, run, G.KEY_PAIRS, G).to(query.dtype.element_ty)
        v = _load_block(values, run, G.VALUE_PAIRS, G).to(query.dtype.element_ty)
        # Queries are looked up a step early, or the pipeline would spend half of its stages on that.
        upcoming = runs.load_origins(share, run, first, rows[:, None], G)
        for start in range(first, run.end, STEP):
            heads = runs.find_queries(query, query_stride, share, run, upcoming, rows[:, None], G)
            logits = tl.dot(tl.load(heads + dims, upcoming >= 0), k.T)
            upcoming = runs.load_origins(share, run, start + STEP, rows[:, None], G)
            weights, total, peak = runs.softmax(
                logits, logit_scale, share, run, start, rows, offsets[None, :], G
            )
            outputs = tl.dot(weights.to(v.dtype), v) * (out_scale / total)[:, None]
            current = runs.load_origins(share, run, start, rows, G)
            runs.store_parts(outputs, peak + tl.log2(total), results, share, current, rows, dims, G)
        first = run.end


@triton.jit
def _load_block(side, run, PAIRS: tl.constexpr, G: tl.constexpr):
    """With channels in their own order, so that the loop is alike for every format."""
    offsets = tl.arange(0, G.PAGE)[:, None]
    return pair_order(
        load_tile(side, run.cache_row + offsets, offsets <= run.last_key, PAIRS, G), PAIRS, True
    )
