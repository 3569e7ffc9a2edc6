"""Prefill attention with the selection turned inside out: the steps that both of its kernels share.

A token's 16 heads are too few rows to pay for loading its own 16 blocks. So the picks of `select_blocks`
are sorted, and a *run* of them shares one head and page. A program keeps that page's keys and values, and
streams the run's queries past them. Each pick gives one finished *part*, at the place that the pick had
before sorting, its *origin*. No part depends on its neighbours, so no result depends on the batch.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fmha_serve.backends.msa.kernels.select import HIGHEST
from fmha_serve.backends.native.kernels import steps

MAX_RUN = tl.constexpr(256)
UNSPECIALIZED = ["chunk_at", "num_tokens", "first_head", "num_heads", "pool_pages"]


class Share(NamedTuple):
    """What a program knows of its round. It takes the sorted picks from `first` to `end`."""

    picks: Any
    origins: Any
    first: Any
    end: Any
    first_row: Any
    num_tokens: Any
    first_head: Any
    pool_pages: Any


class Run(NamedTuple):
    end: Any
    masked_end: Any  # picks before this one do not see the whole page
    head: Any
    cache_row: Any  # of the page's first key
    last_key: Any  # that any pick sees. Those after it may never have been written


@triton.jit
def share_of(picks, origins, chunk, num_tokens, first_head, num_heads, pool_pages):
    first_row, picks_per_head = tl.load(chunk), tl.load(chunk + 1)
    size = tl.cdiv(num_heads * picks_per_head, tl.num_programs(0))
    first = first_head * picks_per_head + tl.program_id(0) * size
    end = tl.minimum(first + size, (first_head + num_heads) * picks_per_head)
    return Share(picks, origins, first, end, first_row, num_tokens, first_head, pool_pages)


@triton.jit
def find_run(share, first, ahead, G: tl.constexpr):
    """`ahead` counts from 0 to MAX_RUN."""
    numbers = tl.load(share.picks + first + ahead, first + ahead < share.end, other=HIGHEST)
    head_and_page = tl.load(share.picks + first) // G.PAGE
    head, page = head_and_page // share.pool_pages, head_and_page % share.pool_pages
    end = first + tl.sum((numbers // G.PAGE == head_and_page).to(tl.int32))
    masked_end = first + tl.sum((numbers < (head_and_page + 1) * G.PAGE - 1).to(tl.int32))
    cache_row = (page.to(tl.int64) * G.KV_HEADS + head) * G.PAGE
    return Run(end, masked_end, head, cache_row, tl.load(share.picks + end - 1) % G.PAGE)


@triton.jit
def load_origins(share, run, start, rows, G: tl.constexpr):
    """For each row of the tile whose first pick is `start`. Padding gets -1."""
    at = start + rows // triton.next_power_of_2(G.GROUP)
    real = (at < run.end) & (_member(rows, G) < G.GROUP)
    low_words = share.origins.to(tl.pointer_type(tl.int32))  # torch sorts with 64-bit indices
    return tl.load(low_words + 2 * at, real, other=-1)


@triton.jit
def find_queries(query, query_stride, share, run, origins, rows, G: tl.constexpr):
    tokens = share.first_row - run.head * share.num_tokens + origins // G.PICKS
    return query + (tokens.to(tl.int64) * query_stride + (run.head * G.GROUP + _member(rows, G)) * G.HEAD_DIM)


@triton.jit
def softmax(logits, logit_scale, share, run, start, rows, offsets, G: tl.constexpr):
    """The weights of one block, their sum, and the logarithm of what they have been divided by."""
    if start < run.masked_end:
        at = start + rows // triton.next_power_of_2(G.GROUP)
        last_keys = tl.load(share.picks + at, at < run.end, other=0) % G.PAGE
        logits = tl.where(offsets <= last_keys[:, None], logits, -float("inf"))
    weights, _, peak = steps.softmax_step(logits, tl.max(logits, 1), logit_scale, steps.LOGIT_FLOOR)
    return weights, tl.sum(weights, 1), peak


@triton.jit
def store_parts(outputs, log_sums, results, share, origins, rows, dims, G: tl.constexpr):
    part_rows = (origins - share.first_head * share.num_tokens * G.PICKS) * G.GROUP + _member(rows, G)
    places = results.part_outs + (part_rows[:, None] * G.HEAD_DIM + dims)
    # Streamed, so that they do not push the queries out of L2.
    tl.store(places, outputs, origins[:, None] >= 0, cache_modifier=".cs")
    tl.store(results.part_stats + part_rows * 2, log_sums, origins >= 0)


@triton.jit
def _member(rows, G: tl.constexpr):
    """Each row's head within its group."""
    return rows % triton.next_power_of_2(G.GROUP)
