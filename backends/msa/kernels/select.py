"""Picks the best blocks of one token and index head, and writes down their pages.

A program keeps the best so far, and lets a piece of the scores replace the worst of them for as long as
it holds a better one. Later pieces seldom do. Of two equal blocks the lower wins, and the token's own
block, which alone may be partly hidden, comes last.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fmha_serve.backends.msa import MAX_TOP_BLOCKS
from fmha_serve.backends.msa.plan import BLOCK_GRAIN, TOKEN_FIELDS
from fmha_serve.core import overlap

_TOKEN_FIELDS, _PLACES = tl.constexpr(TOKEN_FIELDS), tl.constexpr(MAX_TOP_BLOCKS)
_GRAIN = tl.constexpr(BLOCK_GRAIN)
_LOWEST, HIGHEST = tl.constexpr(-(2**31)), tl.constexpr(2**31 - 1)


class Rule(NamedTuple):
    """See `BlockSparsity`."""

    TOP: int
    INITIAL: int
    LOCAL: int


@triton.jit(do_not_specialize=["first_token", "pool_pages"])
def select_blocks(
    scores, picks, plan, first_token, width, pool_pages,
    G: tl.constexpr, R: tl.constexpr, PIECE: tl.constexpr, FOR_SORTING: tl.constexpr,
):  # fmt: skip
    """Fills `picks` [row, head, place] with page ids.

    FOR_SORTING, it is [head, token of the chunk, place] instead, and a pick is one number that sorts by
    head, then page, then the last visible key of that page. Unused places sort after all others.
    The number fits 31 bits until one layer's pages take 350 GB.
    """
    overlap.let_next_kernel_start(G.OVERLAPPED)
    token, head = tl.program_id(0), tl.program_id(1)
    fields = plan + (first_token + token) * _TOKEN_FIELDS
    row, num_keys, page_ids = tl.load(fields), tl.load(fields + 1), plan + tl.load(fields + 2)
    own = tl.cdiv(num_keys, G.PAGE) - 1
    overlap.wait_for_earlier_kernels(G.OVERLAPPED)
    blocks = _best_blocks(scores + (token * G.KV_HEADS + head) * width, own, R, PIECE)

    places, last_place = tl.arange(0, _PLACES), tl.minimum(own, R.TOP - 1)
    is_own, is_used = places == last_place, places <= last_place
    pages = tl.load(page_ids + tl.where(is_own, own, blocks), is_used)
    if FOR_SORTING:
        last_keys = tl.where(is_own, num_keys - 1, -1) & G.PAGE - 1
        numbers = tl.where(is_used, (head * pool_pages + pages) * G.PAGE + last_keys, HIGHEST)
        tl.store(picks + (head * tl.num_programs(0) + token) * R.TOP + places, numbers, places < R.TOP)
    else:
        tl.store(picks + (row * G.KV_HEADS + head) * R.TOP + places, pages, is_used)


@triton.jit
def _best_blocks(scores, own, R: tl.constexpr, PIECE: tl.constexpr):
    """Up to TOP - 1 of the blocks before `own`, in the first places."""
    places = tl.arange(0, _PLACES)
    kept = places
    if own >= R.TOP:
        kept = HIGHEST - places
        kept_ranks = tl.where(places < R.TOP - 1, _LOWEST, HIGHEST)
        for start in range(0, own, PIECE):
            blocks = start + tl.arange(0, PIECE)
            # Whole vectors are loaded. Their ends may be stale, but lie within the row.
            ranks = _as_rank(tl.load(scores + blocks, blocks < tl.cdiv(own, _GRAIN) * _GRAIN))
            ranks = tl.where((blocks < R.INITIAL) | (blocks > own - R.LOCAL), HIGHEST, ranks)
            ranks = tl.where(blocks < own, ranks, _LOWEST)
            best, worst = tl.max(ranks), tl.min(kept_ranks)
            while best > worst:
                winner = tl.min(tl.where(ranks == best, blocks, HIGHEST))
                is_loser = kept == tl.max(tl.where(kept_ranks == worst, kept, -1))
                kept, kept_ranks = tl.where(is_loser, winner, kept), tl.where(is_loser, best, kept_ranks)
                ranks = tl.where(blocks == winner, _LOWEST, ranks)
                best, worst = tl.max(ranks), tl.min(kept_ranks)
    return kept


@triton.jit
def _as_rank(scores):
    """Integers in the order of the scores, which a warp compares in one instruction. Even NaN has one."""
    bits = scores.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & HIGHEST), bits)
