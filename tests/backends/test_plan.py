"""The host plan of the native kernels, read back the way that the kernels read it."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from fmha_serve.backends.native.plan import Planner, max_parts, max_plan_size, plan_batch
from fmha_serve.backends.native.schedule import Division
from fmha_serve.core.batch import Batch, PaddedStep
from fmha_serve.core.case import Phase
from fmha_serve.kvcache.sharing import SharingRule, with_shared_runs

PAGE, KV_HEADS = 16, 3
DECODE = Division(1, PAGE, KV_HEADS, True, 60, 45, 8, 6)
SHARED = Division(5, 64, KV_HEADS, True, 12, 12, 2, 1)
PREFILL = replace(SHARED, heads_abreast=False)


def batch_of(phase, requests, prefixes=(), pad_to=None):
    """Requests as (cached, new). Those with the same number in `prefixes` share their cached pages."""
    pages = []
    for number, (cached, new) in enumerate(requests):
        shared = cached // PAGE if prefixes and prefixes[number] else 0
        own = range(100_000 * (number + 5), 100_000 * (number + 5) + -(-(cached + new) // PAGE) - shared)
        pages.append([*(100_000 * prefixes[number] + page for page in range(shared)), *own])
    return Batch.of(phase, PAGE, [new for _, new in requests], list(map(sum, requests)), pages, pad_to)


def segments_of(plan, launch, division):
    """Each program's segments, as (entries, first key, end key, KV head, part, pages)."""
    for program in range(launch.num_programs):
        walked, number = [], program // division.programs_per_list
        while (fields := plan.packed[launch.segments_at + 9 * number :][:9])[1]:
            entry, count, _, pages_at, first_key, end_key, head, part, number = fields
            entries = plan.packed[launch.entries_at + 2 * entry :][: 2 * count].reshape(-1, 2)
            head += program % division.programs_per_list
            walked.append((entries, first_key, end_key, head, part, plan.packed[pages_at:]))
        yield walked


def check(batch, window, own, shared):
    plan = plan_batch(batch, window, own, shared)
    num_rows, first_row = batch.padded_step or (batch.num_tokens, 0)
    assert len(plan.packed) <= max_plan_size(own, shared, num_rows, len(batch.page_ids))
    owner = np.repeat(np.arange(batch.num_requests), batch.query_lens)
    ranges, parts = defaultdict(list), defaultdict(list)
    for launch, division in ((plan.own, own), (plan.shared, shared)):
        for walked in segments_of(plan, launch, division) if launch else ():
            for entries, first_key, end_key, head, part, pages in walked:
                reached = slice(first_key // PAGE, -(-end_key // PAGE))
                for token, first_part in entries - (first_row, 0):
                    assert (
                        pages[reached] == batch.page_ids[batch.page_starts[owner[token]] :][reached]
                    ).all()
                    ranges[token, head].append((first_key, end_key))
                    parts[token, head].append(first_part + part if part >= 0 else None)
    merges = {
        token - first_row: range(first, first + n)
        for token, first, n in plan.packed[: 3 * plan.num_merges].reshape(-1, 3)
        if n
    }
    taken = [part for numbers in merges.values() for part in numbers]
    assert len(set(taken)) == len(taken) and max(taken, default=-1) < max_parts(own, shared, batch.num_tokens)
    for token, position in enumerate(batch.positions if batch.kv_bounds is None else batch.kv_bounds - 1):
        for head in range(KV_HEADS):
            firsts, ends = zip(*sorted(ranges[token, head]), strict=True)
            assert firsts[1:] == ends[:-1], "keys are read twice, or not at all"
            assert firsts[0] <= max(0, position + 1 - (window or position + 1)) and ends[-1] > position
            assert sorted(parts[token, head]) == list(merges.get(token, [None]))
    return plan


lengths = st.one_of(st.integers(0, 70), st.integers(0, 9000))


@settings(max_examples=60)
@given(
    st.lists(st.tuples(lengths, st.integers(1, 60)), min_size=1, max_size=6), st.sampled_from([None, 7, 300])
)
def test_prefill_covers_each_visible_key_once(requests, window):
    check(batch_of(Phase.PREFILL, requests), window, PREFILL, None)


@settings(max_examples=30)
@given(st.lists(st.tuples(lengths, st.integers(1, 30)), min_size=1, max_size=4), st.randoms())
def test_heads_in_bands_cover_the_keys_up_to_each_bound_even_where_there_are_none(requests, draw):
    batch = batch_of(Phase.PREFILL, requests)
    bounds = (batch.positions + 1) * np.int32([draw.random() < 0.5 for _ in batch.positions])
    check(replace(batch, kv_bounds=bounds), None, replace(PREFILL, heads_in_bands=True), None)


def test_heads_in_bands_share_the_work_evenly_and_start_on_few_heads():
    division = Division(128, 128, 64, False, 132, 132, 2, 1, heads_in_bands=True)
    plan = plan_batch(batch_of(Phase.PREFILL, [(0, 4096)]), None, division, None)
    programs = list(segments_of(plan, plan.own, division))
    shares = [sum(end - first + 128 for _, first, end, *_ in walked) for walked in programs]
    assert max(shares) < 1.02 * np.mean(shares)
    assert len({walked[0][3] for walked in programs}) <= 16


@settings(max_examples=60)
@given(
    st.lists(st.tuples(lengths, st.integers(0, 2)), min_size=1, max_size=24),
    st.sampled_from([1, 4]),
    st.booleans(),
)
def test_a_graphed_batch_covers_each_key_once_with_the_launches_that_were_captured(requests, new, shares):
    own = replace(DECODE, tokens_per_block=new)
    batch = batch_of(
        Phase.VERIFY, [(cached, new) for cached, _ in requests], [group for _, group in requests], 24
    )
    captured = batch_of(Phase.VERIFY, [(0, new)], pad_to=24)
    if shares:
        captured = replace(captured, shared_runs=())
        batch = with_shared_runs(replace(batch, shared_runs=()), SharingRule(2, PAGE, 0))
    plan, expected = check(batch, None, own, SHARED), plan_batch(captured, None, own, SHARED)
    assert replace(plan, packed=None) == replace(expected, packed=None)


@settings(max_examples=60)
@given(
    st.lists(st.tuples(lengths, st.integers(1, 9), st.integers(0, 2)), min_size=1, max_size=6),
    st.integers(0, 10),
    st.sampled_from([(Phase.PREFILL, False), (Phase.DECODE, False), (Phase.DECODE, True)]),
)
def test_a_batch_anywhere_in_a_padded_step_has_the_launches_that_were_captured(requests, first_row, kind):
    phase, shares = kind
    divisions = (PREFILL, None) if phase is Phase.PREFILL else (DECODE, SHARED)
    sizes = [(cached, new if phase is Phase.PREFILL else 1) for cached, new, _ in requests]
    padding = {"graphed": True, "shared_runs": () if shares else None}
    captured = replace(batch_of(phase, [(0, 1)]), padded_step=PaddedStep(64, 0), **padding)
    batch = batch_of(phase, sizes, [group for *_, group in requests])
    batch = replace(batch, padded_step=PaddedStep(64, first_row), **padding)
    plan = check(with_shared_runs(batch, SharingRule(2, PAGE, 0) if shares else None), None, *divisions)
    assert replace(plan, packed=None) == replace(plan_batch(captured, None, *divisions), packed=None)


@settings(max_examples=60)
@given(
    st.lists(lengths, min_size=1, max_size=3),
    st.lists(st.lists(st.integers(0, 4), min_size=3, max_size=3), max_size=12),
    st.sampled_from([(1, DECODE), (4, SHARED), (7, SHARED), (3, PREFILL)]),
    st.sampled_from([None, 40]),
    st.sampled_from([None, 4]),
)
def test_a_plan_that_is_changed_in_place_equals_a_new_one(cached, growths, shape, window, pad_to):
    planner, (new, division) = Planner(window), shape
    for growth in [[0, 0, 0], *growths]:
        cached = [length + more for length, more in zip(cached, growth, strict=False)]
        batch = batch_of(Phase.VERIFY, [(length, new) for length in cached], pad_to=pad_to)
        plan, expected = planner.plan(batch, division, None), plan_batch(batch, window, division, None)
        assert replace(plan, packed=plan.packed.tolist()) == replace(
            expected, packed=expected.packed.tolist()
        )


@settings(max_examples=30)
@given(st.lists(lengths, min_size=1, max_size=4))
def test_blocks_that_are_cut_apart_cover_each_key_once(cached):
    check(
        batch_of(Phase.DECODE, [(n, 1) for n in cached]), None, replace(DECODE, one_segment_each=True), None
    )


def test_a_few_programs_rest_so_that_none_has_a_second_segment():
    division = replace(DECODE, one_segment_each=True)
    plan = plan_batch(batch_of(Phase.DECODE, [(2047, 1)] * 7), None, division, None)
    assert [len(walked) for walked in segments_of(plan, plan.own, division)] == [1] * 14 * KV_HEADS


def test_a_decoding_request_is_planned_anew_once_a_page():
    planner = Planner(None)
    plans = [planner.plan(batch_of(Phase.DECODE, [(n, 1)]), DECODE, None) for n in range(320, 320 + 3 * PAGE)]
    assert len(set(map(id, plans))) == 3


def test_one_long_request_among_short_ones_is_shared_evenly():
    plan = plan_batch(
        batch_of(Phase.DECODE, [(131_071, 1)] + [(199, 1)] * 255, pad_to=256), None, DECODE, None
    )
    shares = [
        sum(-((first - end) // PAGE) + DECODE.segment_cost for _, first, end, *_ in walked)
        for walked in segments_of(plan, plan.own, DECODE)
        if walked
    ]
    assert len(shares) == DECODE.resident_programs
    assert max(shares) - min(shares) <= 2 * DECODE.segment_cost + 1  # a cut at either end may start a segment
