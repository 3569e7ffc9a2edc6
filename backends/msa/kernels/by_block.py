"""Prefill attention with the selection turned inside out: a block is loaded once for all tokens that picked it.

A token's 16 heads are too few rows to pay for loading its own 16 blocks. So the picks are sorted, and a
*run* of them shares one head and page. A program keeps that page's keys and values, and streams the run's
queries past them. Each pick gives one finished *part*, at a place of its own, which `merge_parts` joins.
No part depends on its neighbours, so a token's result does not depend on the batch.
"""

import triton
import triton.language as tl

from fmha_serve.backends.msa.kernels.select import HIGHEST
from fmha_serve.backends.native.kernels import steps
from fmha_serve.backends.native.kernels.many_rows import load_tile
from fmha_serve.backends.native.kernels.unpack import pair_order

MAX_RUN = tl.constexpr(256)


@triton.jit(do_not_specialize=["chunk_at", "num_tokens", "first_head", "num_heads", "pool_pages"])
def attend_by_block(
    query, keys, values, results, picks, origins, table, chunk_at, num_tokens, first_head, num_heads,
    pool_pages, query_stride, logit_scale, out_scale,
    G: tl.constexpr, TOP: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr, HINT: tl.constexpr = "",
):  # fmt: skip
    """`picks` are those of `select_blocks`, sorted, and `origins` says where each one was before."""
    first_row, picks_per_head = tl.load(table + chunk_at), tl.load(table + chunk_at + 1)
    share = tl.cdiv(num_heads * picks_per_head, tl.num_programs(0))
    first = first_head * picks_per_head + tl.program_id(0) * share
    end = tl.minimum(first + share, (first_head + num_heads) * picks_per_head)

    SLOT_ROWS: tl.constexpr = triton.next_power_of_2(G.GROUP)
    SLOTS: tl.constexpr = ROWS // SLOT_ROWS
    slots, members = tl.arange(0, ROWS) // SLOT_ROWS, tl.arange(0, ROWS) % SLOT_ROWS
    dims, offsets = tl.arange(0, G.HEAD_DIM)[None, :], tl.arange(0, G.PAGE)
    while first < end:
        ahead = first + tl.arange(0, MAX_RUN)
        numbers = tl.load(picks + ahead, ahead < end, other=HIGHEST)
        head_and_page = tl.load(picks + first) // G.PAGE
        head, page = head_and_page // pool_pages, head_and_page % pool_pages
        run_end = first + tl.sum((numbers // G.PAGE == head_and_page).to(tl.int32))
        masked_end = first + tl.sum((numbers < (head_and_page + 1) * G.PAGE - 1).to(tl.int32))

        # The run's last token sees the most keys. Those after them may never have been written.
        cache_rows = (page.to(tl.int64) * G.KV_HEADS + head) * G.PAGE + offsets[:, None]
        valid = offsets[:, None] <= tl.load(picks + run_end - 1) % G.PAGE
        k = _load_block(keys, cache_rows, valid, G.KEY_PAIRS, G).to(query.dtype.element_ty)
        v = _load_block(values, cache_rows, valid, G.VALUE_PAIRS, G).to(query.dtype.element_ty)

        upcoming = tl.load(origins + first + slots[:, None], first + slots[:, None] < run_end, other=0)
        for start in tl.range(first, run_end, SLOTS, num_stages=STAGES):
            at = start + slots
            real = (at < run_end) & (members < G.GROUP)
            tokens = first_row + upcoming.to(tl.int32) // TOP - head * num_tokens
            upcoming = tl.load(origins + SLOTS + at[:, None], SLOTS + at[:, None] < run_end, other=0)
            heads = query + (tokens.to(tl.int64) * query_stride + (head * G.GROUP + members[:, None]) * G.HEAD_DIM)
            parts = tl.load(origins + at, at < run_end, other=0).to(tl.int32) - first_head * num_tokens * TOP
            logits = tl.dot(tl.load(heads + dims, real[:, None]), k.T)
            if start < masked_end:
                last_keys = tl.load(picks + at, at < run_end, other=0) % G.PAGE
                logits = tl.where(offsets[None, :] <= last_keys[:, None], logits, -float("inf"))
            weights, _, peak = steps.softmax_step(logits, tl.max(logits, 1), logit_scale, steps.LOGIT_FLOOR)
            total = tl.sum(weights, 1)
            outputs = tl.dot(weights.to(v.dtype), v) * (out_scale / total)[:, None]

            part_rows = parts * G.GROUP + members
            tl.store(results.part_outs + part_rows[:, None] * G.HEAD_DIM + dims, outputs, real[:, None], eviction_policy=HINT)
            tl.store(results.part_stats + part_rows * 2, peak + tl.log2(total), real)
        first = run_end


@triton.jit
def _load_block(side, cache_rows, valid, PAIRS: tl.constexpr, G: tl.constexpr):
    """Exact in the queries' dtype and with channels in their order, so that the loop is alike for all formats."""
    return pair_order(load_tile(side, cache_rows, valid, PAIRS, G), PAIRS, UNDO=True)
