"""Turns a batch into the one array of integers that the kernels read. It runs on the host, once per step.

There are up to two passes. The *own* pass takes each request's keys. The *shared* pass takes the runs of
pages that requests hold in common, once for all of their queries. A token that several segments
contribute to has a *part* from each, and a last kernel merges them.

The array holds the merges; then for each pass its entries and its segments; then the page ids. An
entry is a query token and the first of the parts that this pass gives it. Under a CUDA graph, where
a pass's tables begin depends only on the number of rows that the kernel is given.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fmha_serve.backends.native.schedule import Division, Schedule, schedule_blocks
from fmha_serve.core.batch import Batch, Ints, SharedRun, spread, starts_of
from fmha_serve.kvcache.sharing import MAX_LEVELS

ENTRY_FIELDS = 2
SEGMENT_FIELDS = 9
"""See `steps.Segment`. `part` is -1 if there is no other, and the last `next` is a segment with no tokens."""

_FIRST_POSITION, _END_KEY = 2, 5

MERGE_FIELDS = 3
"""Token, its first part, and its number of parts."""


class Launch(NamedTuple):
    num_programs: int
    entries_at: int
    segments_at: int


class _Growth(NamedTuple):
    """For each segment of the own pass: where it lies in the array, its request, and whether it ends that."""

    segments_at: Ints
    requests: Ints
    is_last: NDArray[np.bool_]


@dataclass(frozen=True)
class Plan:
    packed: Ints
    own: Launch
    shared: Launch | None
    num_merges: int
    likely_parts: int
    """How many parts a split token has, or under a graph would have in a batch of equal lengths."""

    growth: _Growth | None = field(compare=False)
    """None unless each request is one block that starts at its first key."""


class _Pass(NamedTuple):
    tokens: Ints
    """The query token of each entry. The arrays below describe blocks, whose entries lie end to end."""

    requests: Ints
    num_tokens: Ints
    first_positions: Ints
    first_keys: Ints
    end_keys: Ints
    division: Division
    max_entries: int
    max_blocks: int

    def schedule(self) -> Schedule:
        num_grains = -((self.first_keys - self.end_keys) // self.division.grain)
        return schedule_blocks(np.maximum(num_grains, 1), self.division)  # with no keys, it still gives zeros


def max_parts(own: Division, shared: Division | None, max_tokens: int) -> int:
    """Each cut adds a part to a block's tokens, and may be the first to split them."""
    if shared is None:
        return 2 * own.max_cuts * own.tokens_per_block
    return (1 + MAX_LEVELS) * max_tokens + sum(it.max_cuts * it.tokens_per_block for it in (own, shared))


def max_plan_size(own: Division, shared: Division | None, max_tokens: int, max_pages: int) -> int:
    size = MERGE_FIELDS * max_tokens + max_pages + _pass_size(own, max_tokens, max_tokens)
    return size + (_pass_size(shared, MAX_LEVELS * max_tokens, MAX_LEVELS * max_tokens) if shared else 0)


def _pass_size(division: Division, entries: int, blocks: int) -> int:
    segments = (blocks * division.kv_heads + 2 * division.max_programs) // division.programs_per_list + 1
    return entries * ENTRY_FIELDS + segments * SEGMENT_FIELDS


class _LastStep(NamedTuple):
    plan: Plan
    growth: _Growth
    division: Division
    outline: tuple[object, ...]
    kv_lens: Ints


class Planner:
    """Plans step after step. A few requests that decode mostly stay within their last grain and page, and
    then the last plan is changed in place. Planning anew would take a third of a small model's step."""

    def __init__(self, window: int | None) -> None:
        self._window = window
        self._last: _LastStep | None = None
        """None unless its plan can grow."""

    def plan(self, batch: Batch, own: Division, shared: Division | None) -> Plan:
        """The plan that it gave before is no longer valid."""
        last, outline = self._last, None
        if last and last.division is own and batch.kv_bounds is None:
            outline = _outline(batch, own)
        if last and outline == last.outline:
            plan = last.plan
            _grow(plan.packed, last.growth, batch.kv_lens - last.kv_lens)
        else:
            plan = plan_batch(batch, self._window, own, shared)
        self._last = None
        if plan.growth:
            self._last = _LastStep(plan, plan.growth, own, outline or _outline(batch, own), batch.kv_lens)
        return plan


def _grow(packed: Ints, growth: _Growth, new_keys: Ints) -> None:
    """`new_keys` is by request."""
    by_segment = new_keys[growth.requests]
    packed[growth.segments_at + _FIRST_POSITION] += by_segment
    packed[growth.segments_at + _END_KEY] += by_segment * growth.is_last


def _outline(batch: Batch, division: Division) -> tuple[object, ...]:
    """All that a plan depends on, but for where within its last grain each request ends."""
    arrays = batch.query_lens, batch.page_counts, batch.page_ids, (batch.kv_lens - 1) // division.grain
    return batch.graphed, batch.padded_step, batch.shared_runs is None, *(each.tobytes() for each in arrays)


def plan_batch(batch: Batch, window: int | None, own: Division, shared: Division | None) -> Plan:
    runs = batch.shared_runs if shared else None
    num_rows, first_row = batch.padded_step or (batch.num_tokens, 0)
    passes = [_own_pass(batch, window, runs, own, num_rows)]
    if shared and runs is not None:
        passes.append(_shared_pass(batch, runs, shared, num_rows))
    schedules = [one.schedule() for one in passes]
    first_parts, parts_of_token = _number_parts(passes, schedules)

    is_split = parts_of_token > 1
    split = np.flatnonzero(is_split)
    num_merges, likely_parts = len(split), int(parts_of_token.max())
    if batch.graphed:
        likely_parts = sum(one.division.likely_pieces(num_rows) for one in passes)
        can_be_split = own.max_cuts * own.tokens_per_block if runs is None else num_rows
        num_merges = min(num_rows, can_be_split)
    merges = np.zeros((num_merges, MERGE_FIELDS), np.int32)
    merges[: len(split)] = np.stack((split + first_row, first_parts[0][split], parts_of_token[split]), axis=1)

    pages_at = merges.size + sum(_pass_size(one.division, one.max_entries, one.max_blocks) for one in passes)
    packed = np.zeros(pages_at + len(batch.page_ids), np.int32)
    packed[: merges.size], packed[pages_at:] = merges.ravel(), batch.page_ids
    launches, entries_at, growth = [], merges.size, None
    for one, schedule, firsts in zip(passes, schedules, first_parts, strict=True):
        segments_at = entries_at + one.max_entries * ENTRY_FIELDS
        end = entries_at + _pass_size(one.division, one.max_entries, one.max_blocks)
        entries = packed[entries_at:segments_at].reshape(-1, ENTRY_FIELDS)[
            first_row : first_row + len(firsts)
        ]
        entries[:, 0], entries[:, 1] = one.tokens + first_row, firsts
        table = packed[segments_at:end].reshape(-1, SEGMENT_FIELDS)
        num_lists, places = _fill_segments(
            table, one, schedule, is_split, pages_at + batch.page_starts, batch.graphed
        )
        table[:, 0] += first_row
        is_causal = runs is None and not window and batch.kv_bounds is None
        if is_causal and len(one.requests) == batch.num_requests:
            is_last = schedule.pieces == schedule.pieces_of_block[schedule.blocks] - 1
            growth = _Growth(segments_at + places * SEGMENT_FIELDS, schedule.blocks, is_last)
        launches.append(Launch(num_lists * one.division.programs_per_list, entries_at, segments_at))
        entries_at = end
    return Plan(
        packed, launches[0], launches[1] if runs is not None else None, num_merges, likely_parts, growth
    )


def _number_parts(passes: Sequence[_Pass], schedules: Sequence[Schedule]) -> tuple[list[Ints], Ints]:
    """For each pass, the first part of each entry; and how many parts each token has.

    A split token's parts lie together, in the order of its entries. Other tokens take no room.
    """
    tokens = np.concatenate([one.tokens for one in passes])
    parts = np.concatenate(
        [np.repeat(it.pieces_of_block, one.num_tokens) for one, it in zip(passes, schedules, strict=True)]
    )
    parts_of_token = np.bincount(tokens, parts).astype(np.int32)
    order = np.argsort(tokens, kind="stable")
    first_parts = np.empty_like(tokens)
    first_parts[order] = starts_of((parts * (parts_of_token[tokens] > 1))[order])[:-1]
    return np.split(
        first_parts, starts_of(np.array([len(one.tokens) for one in passes]))[1:-1]
    ), parts_of_token


def _own_pass(
    batch: Batch, window: int | None, runs: Sequence[SharedRun] | None, division: Division, num_rows: int
) -> _Pass:
    requests, skipped, num_tokens = _blocks_of(batch.query_lens, division.tokens_per_block)
    first_positions = (batch.kv_lens - batch.query_lens)[requests] + skipped
    shared_keys = np.zeros_like(batch.kv_lens)
    for run in runs or ():
        shared_keys[run.requests] = run.end_page * batch.page_size
    first_keys = shared_keys[requests]
    if window:
        # Tiles start at multiples of their size, so a row's result does not depend on how it was chunked.
        first_keys = np.maximum(first_positions + 1 - window, 0) // division.grain * division.grain
    tokens = np.arange(batch.num_tokens, dtype=np.int32)
    end_keys = first_positions + num_tokens
    if batch.kv_bounds is not None:
        # Up to its first position, a block needs no mask. Beyond it, a kernel reads each token's bound.
        first_tokens = starts_of(num_tokens)[:-1]
        first_positions = np.minimum.reduceat(batch.kv_bounds, first_tokens) - 1
        end_keys = np.maximum.reduceat(batch.kv_bounds, first_tokens)
    return _Pass(
        tokens,
        requests,
        num_tokens,
        first_positions,
        first_keys,
        end_keys,
        division,
        num_rows,
        len(requests) if runs is None else num_rows,  # so that the shared pass begins at a fixed place
    )


def _shared_pass(batch: Batch, runs: Sequence[SharedRun], division: Division, num_rows: int) -> _Pass:
    """Every row sees every key of its run, as if it stood at the last of them."""
    members: Ints = np.concatenate([np.zeros(0, np.int32), *(run.requests for run in runs)])
    query_len = int(batch.query_lens[0])
    owners, places = spread(np.full(len(members), query_len))
    tokens = batch.query_starts[members[owners]] + places
    facts = [(len(run.requests), run.requests[0], run.first_page, run.end_page) for run in runs]
    sizes, readers, first_pages, end_pages = np.array(facts, np.int32).reshape(-1, 4).T
    owners, _, num_tokens = _blocks_of(sizes * query_len, division.tokens_per_block)
    first_keys, end_keys = first_pages[owners] * batch.page_size, end_pages[owners] * batch.page_size
    most = MAX_LEVELS * num_rows
    return _Pass(
        tokens, readers[owners], num_tokens, end_keys - 1, first_keys, end_keys, division, most, len(owners)
    )


def _blocks_of(lengths: Ints, tokens_per_block: int) -> tuple[Ints, Ints, Ints]:
    """Cuts runs of tokens into blocks: each block's run, where in the run it starts, and its length."""
    owners, numbers = spread(-(-lengths // tokens_per_block))
    skipped = numbers * tokens_per_block
    return owners, skipped, np.minimum(lengths[owners] - skipped, tokens_per_block)


def _fill_segments(
    table: Ints, one: _Pass, schedule: Schedule, is_split: NDArray[np.bool_], pages_at: Ints, graphed: bool
) -> tuple[int, Ints]:
    """Writes the pass's linked lists. Gives how many there are, and each segment's row of the table."""
    division, blocks = one.division, schedule.blocks
    leads = np.diff(schedule.lists, prepend=-1) > 0
    num_lists = division.max_programs // division.programs_per_list if graphed else int(leads.sum())
    # Segment n is the first of list n, which saves the kernel one trip to memory.
    places = np.where(leads, np.cumsum(leads), num_lists + np.cumsum(~leads)) - 1
    first_entries, first_keys = starts_of(one.num_tokens)[blocks], one.first_keys[blocks]
    table[places] = np.stack(
        (
            first_entries,
            one.num_tokens[blocks],
            one.first_positions[blocks],
            pages_at[one.requests[blocks]],
            first_keys + schedule.first_grains * division.grain,
            np.minimum(first_keys + schedule.end_grains * division.grain, one.end_keys[blocks]),
            schedule.kv_heads,
            np.where(is_split[one.tokens[first_entries]], schedule.pieces, -1),
            np.where(np.roll(leads, -1), len(table) - 1, np.roll(places, -1)),
        ),
        axis=1,
    )
    return num_lists, places
