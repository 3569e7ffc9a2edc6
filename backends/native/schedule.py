"""Shares blocks of work evenly among programs.

A *block* is a few query tokens, as many as fit a program's rows, with the keys that they see. If whole
blocks can be dealt out evenly, they are. Otherwise all blocks' keys are laid end to end and cut
into equal shares, so one long request among short ones costs just its bytes. A *segment* is a block,
or what lies between two cuts of it. Each program gets a list of segments.
"""

import heapq
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fmha_serve.core.batch import Ints, spread, starts_of

MAX_IMBALANCE = 1.2
"""Whole blocks are kept up to this ratio of the longest share to an even one. They need no merge, and
blocks that sweep the same keys at the same time find them in L2."""


@dataclass(frozen=True)
class Division:
    """How one kernel's work may be divided."""

    tokens_per_block: int
    grain: int
    """Keys are counted, and cut, in multiples of this many."""

    kv_heads: int
    heads_abreast: bool
    """One list serves a program for each KV head. A page's heads are then read together."""

    max_programs: int
    resident_programs: int
    """How many of them the card runs at once. With equal shares, one more would double the time."""

    min_grains: int
    segment_cost: int
    heads_in_bands: bool = False
    """Work on a few KV heads at a time. With many, no two programs would otherwise read the same keys."""

    one_segment_each: bool = False
    """Give no program a second segment, if that makes no share longer by more than a segment's cost."""

    @property
    def programs_per_list(self) -> int:
        return self.kv_heads if self.heads_abreast else 1

    @property
    def max_cuts(self) -> int:
        return self.max_programs // self.kv_heads - 1

    def likely_pieces(self, num_tokens: int) -> int:
        """How many segments each block is cut into, if the tokens fill equal blocks."""
        return -(-self.max_cuts // -(-num_tokens // self.tokens_per_block)) + 1


class Schedule(NamedTuple):
    """Segments in the order of their lists. Grains count from the first of the block."""

    blocks: Ints
    first_grains: Ints
    end_grains: Ints
    lists: Ints
    kv_heads: Ints
    pieces: Ints
    """Which of its block's segments each one is."""

    pieces_of_block: Ints


def schedule_blocks(num_grains: Ints, division: Division) -> Schedule:
    if division.heads_abreast:
        return _cut_evenly(num_grains, division)
    return _deal_whole(num_grains, division) or _for_each_head(
        _cut_evenly(num_grains, division), division.kv_heads
    )


def _deal_whole(num_grains: Ints, division: Division) -> Schedule | None:
    """Deals each block and head, longest first, back and forth. None if the shares are too uneven."""
    num_lists = division.resident_programs
    ranks, heads = spread(np.full(len(num_grains), division.kv_heads))
    blocks = np.argsort(-num_grains, kind="stable").astype(np.int32)[ranks]
    if division.heads_in_bands:
        # A band keeps every program busy twice. The last is a full one, so that short blocks end the work.
        bands = (heads - division.kv_heads) // -(-2 * num_lists // len(num_grains))
        by_band = np.argsort(bands, kind="stable")
        blocks, heads = blocks[by_band], heads[by_band]
        lists = _to_the_least_busy(num_grains[blocks] + division.segment_cost, num_lists)
    else:
        laps, seats = np.divmod(np.arange(len(blocks), dtype=np.int32), num_lists)
        lists = np.where(laps % 2, num_lists - 1 - seats, seats)
    shares = np.bincount(lists, num_grains[blocks] + division.segment_cost)
    if shares.max() > MAX_IMBALANCE * shares.sum() / num_lists + division.min_grains + division.segment_cost:
        return None
    order = np.argsort(lists, kind="stable")
    blocks, zeros = blocks[order], np.zeros_like(blocks)
    return Schedule(
        blocks, zeros, num_grains[blocks], lists[order], heads[order], zeros, np.ones_like(num_grains)
    )


def _to_the_least_busy(costs: Ints, num_lists: int) -> Ints:
    """The list that takes each cost in turn."""
    heap = list(range(num_lists))  # a list's share so far * num_lists + its number
    taken = [heapq.heapreplace(heap, heap[0] + cost * num_lists) % num_lists for cost in costs.tolist()]
    return np.array(taken, np.int32)


def _cut_evenly(num_grains: Ints, division: Division) -> Schedule:
    """For one KV head."""
    block_starts = starts_of(num_grains + division.segment_cost)
    work = int(block_starts[-1])
    num_lists = max(1, min(division.resident_programs // division.kv_heads, work // division.min_grains))
    longest = work // num_lists + division.segment_cost
    if division.one_segment_each and (apart := _cut_apart(num_grains, num_lists, longest)):
        return apart
    cuts = np.arange(num_lists) * work // num_lists
    edges = np.union1d(cuts, block_starts)
    blocks = np.searchsorted(block_starts, edges[:-1], side="right") - 1
    first_grain_at = block_starts[blocks] + division.segment_cost
    firsts, ends = np.maximum(edges[:-1] - first_grain_at, 0), edges[1:] - first_grain_at
    lists = np.searchsorted(cuts, edges[:-1], side="right") - 1
    kept = np.stack((blocks, firsts, ends, lists))[:, ends > firsts].astype(np.int32)
    counts = np.bincount(kept[0], minlength=len(num_grains)).astype(np.int32)
    return Schedule(kept[0], kept[1], kept[2], kept[3], np.zeros_like(kept[0]), spread(counts)[1], counts)


def _cut_apart(num_grains: Ints, num_lists: int, longest: int) -> Schedule | None:
    """Cuts each block into equal segments, one for each list. None if any would exceed `longest` grains."""
    if len(num_grains) > num_lists:
        return None
    shares = np.arange(-(-int(num_grains.sum()) // num_lists), longest + 1)
    choices = -(-num_grains // shares[:, None])
    fitting = choices[choices.sum(1) <= num_lists].astype(np.int32)
    if not len(fitting):
        return None
    counts = fitting[0]
    blocks, pieces = spread(counts)
    firsts, ends = (edges * num_grains[blocks] // counts[blocks] for edges in (pieces, pieces + 1))
    lists = np.arange(len(blocks), dtype=np.int32)
    return Schedule(blocks, firsts, ends, lists, np.zeros_like(blocks), pieces, counts)


def _for_each_head(one: Schedule, kv_heads: int) -> Schedule:
    heads, source = spread(np.full(kv_heads, len(one.blocks)))
    return one._replace(
        blocks=one.blocks[source],
        first_grains=one.first_grains[source],
        end_grains=one.end_grains[source],
        lists=one.lists[source] + heads * (one.lists[-1] + 1),
        kv_heads=heads,
        pieces=one.pieces[source],
    )
