"""The scheduler against a make-believe device, whose pages hold the history of each token."""

import subprocess
import sys
from array import array
from collections import Counter
from itertools import islice
from random import Random
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fmha_serve.core.batch import NULL_PAGE, STATE_PAGE_SIZE, BatchLimits
from fmha_serve.engine import headroom
from fmha_serve.engine.request import Request
from fmha_serve.engine.sampling_params import SamplingParams
from fmha_serve.engine.scheduler import Scheduler
from fmha_serve.kvcache.allocator import PageAllocator
from fmha_serve.kvcache.groups import PageGroup
from tests.engine.scheduler_costs import H100_TOKENS, finished, steps, submitted

PAGE = 4
STOP = 0


def next_token(history):
    return hash(history) % 23


def expected_tokens(prompt, max_len):
    tokens = (*prompt, next_token(tuple(prompt)))
    while len(tokens) < max_len and tokens[-1] != STOP:
        tokens += (next_token(tokens),)
    return tokens


class Simulation:
    """A slot holds its group and all tokens up to its own, so reading any wrong or stale one shows."""

    def __init__(
        self, pool_sizes, limits, overlap=True, reuse=True, efficient_tokens=None, groups=(), drafts=0
    ):
        self.allocator = PageAllocator(pool_sizes, PAGE, groups, reuse=reuse)
        self.scheduler = Scheduler(self.allocator, limits, drafts, efficient_tokens=efficient_tokens)
        self.limits, self.overlap, self.draft_len = limits, overlap and not drafts, drafts
        self.slots, self.histories, self.in_flight, self.first_served = {}, {}, [], []
        self.random = Random(0)

    def add(self, request_id, prompt, max_len, stops=(STOP,)):
        lease = self.allocator.lease()
        request = Request(request_id, array("i", prompt), SamplingParams(), max_len, frozenset(stops), lease)
        self.scheduler.add(request)
        return request

    def step(self):
        step = self.scheduler.schedule()
        due = self.run(step) if step else []
        assert step or self.in_flight or not self.scheduler.requests, "stalled"
        if self.overlap:
            due, self.in_flight = self.in_flight, due
        for request, tokens, num_drafted in due:
            if not request.has_ended:
                self.scheduler.accept(request, tokens, None, num_drafted)
        held = {
            (group.pool, page)
            for request in self.scheduler.requests.values()
            for group, pages in zip(self.allocator.groups, request.lease.pages, strict=True)
            for page in pages
            if page != NULL_PAGE
        }
        in_use = Counter(pool for pool, _ in held)
        assert all(
            in_use[at] + pool.num_free == pool.num_pages for at, pool in enumerate(self.allocator.pools)
        )

    def finish(self):
        for _ in range(5000):
            if not self.scheduler.requests:
                return
            self.step()
        raise AssertionError("some requests never ended")

    def run(self, step):
        """Each piece of work is a request, its first new position, and its tokens up to the last new one."""
        draft_len = self.draft_len * step.may_draft
        work = [(each, each.num_computed - 1, self.drafted(each, draft_len)) for each in step.decodes]
        work += [(request, start, tuple(request.tokens[:end])) for request, start, end in step.chunks]
        assert all(start < len(tokens) for _, start, tokens in work)
        assert sum(len(tokens) - start for _, start, tokens in work) <= self.limits.max_tokens
        assert len({request for request, _, _ in work}) == len(work) <= self.limits.max_requests
        assert step.sampled == [request for request, _, _ in work][: len(step.sampled)]
        self.first_served += [
            chunk.request.id for chunk in step.chunks if chunk.request.id not in self.first_served
        ]
        written = []
        for number, group in enumerate(self.allocator.groups):
            written += (self.recur if group.holds_states else self.attend)(number, group, work)
        assert len(set(written)) == len(written) and NULL_PAGE not in {page for _, page, _ in written}
        return [self.pick(request, tokens) for request, _, tokens in work[: len(step.sampled)]]

    def drafted(self, request, draft_len):
        tokens = self.histories[request]
        assert len(tokens) == request.num_computed
        for _ in range(draft_len):
            tokens += (next_token(tokens) + (self.random.random() < 0.3),)
        return tokens

    def attend(self, number, group, work):
        def slots(request, first, tokens):
            for at in range(first, len(tokens)):
                yield (
                    (group.pool, request.lease.pages[number][at // PAGE], at % PAGE),
                    (number, tokens[: at + 1]),
                )

        writes = [pair for each in work for pair in slots(*each)]
        self.slots.update(writes)
        for request, start, tokens in work:
            first = max(0, start + 1 - group.window) if group.window else 0
            assert all(self.slots[slot] == expected for slot, expected in slots(request, first, tokens))
        return [slot for slot, _ in writes]

    def recur(self, number, group, work):
        for request, start, tokens in work:
            [page] = request.lease.pages[number]
            assert not start or self.slots[group.pool, page, 0] == tokens[:start]
            self.slots[group.pool, page, 0] = tokens
            yield group.pool, page, 0

    def pick(self, request, tokens):
        history = tokens[: request.num_computed]
        while history == tokens[: len(history)]:
            history += (next_token(history),)
        self.histories[request] = history
        return request, history[request.num_computed :], len(tokens) - request.num_computed


arrivals = st.tuples(
    st.integers(0, 20),  # how long a prefix it shares with the others
    st.lists(st.integers(1, 2), min_size=1, max_size=8),
    st.integers(1, 25),  # max_tokens
    st.integers(0, 3),  # steps until the next arrival
    st.none() | st.integers(0, 11),  # the request that is then aborted
)


WHOLE, STATES = PageGroup(PAGE), PageGroup(STATE_PAGE_SIZE, pool=1)
windows = st.integers(1, 3 * PAGE)
groupings = st.one_of(
    st.just([WHOLE]),
    st.just([WHOLE, STATES]),
    windows.map(lambda window: [PageGroup(PAGE, window)]),
    windows.map(lambda window: [WHOLE, PageGroup(PAGE, window)]),
    windows.map(lambda window: [WHOLE, PageGroup(PAGE, window), PageGroup(PAGE, 6, pool=1)]),
)


@settings(max_examples=400, derandomize=True)
@given(
    st.lists(arrivals, min_size=1, max_size=12),
    groupings,
    st.integers(8, 14),
    st.lists(st.integers(0, 6), min_size=2, max_size=2),
    st.integers(1, 6),
    st.integers(6, 24),
    st.sampled_from([0, 3, 256]),
    st.booleans(),
    st.booleans(),
    st.sampled_from([None, 1]),
    st.sampled_from([0, 0, 1, 5]),
)
def test_every_request_ends_with_the_right_tokens_and_every_page_comes_back(
    arrivals,
    groups,
    context_pages,
    spare_pages,
    max_requests,
    max_tokens,
    lookahead,
    overlap,
    reuse,
    efficient_tokens,
    drafts,
):
    limits, expected = BatchLimits(max_requests, max_tokens, context_pages * PAGE), {}
    sizes = spare_pages[: 1 + groups[-1].pool]
    for group in groups:  # with no spare page, one longest sequence just fits
        sizes[group.pool] += group.most_pages(limits.max_seq_len)
    drafts *= STATES not in groups
    simulation = Simulation(sizes, limits, overlap, reuse, efficient_tokens, groups, drafts)
    with patch.multiple(headroom, LOOKAHEAD_TOKENS=lookahead, LOOKAHEAD_SHARE=0, PACE_GRAIN=2):
        for request_id, (shared, tail, max_new, pause, victim) in enumerate(arrivals):
            prompt = [*range(1, shared + 1), *tail]
            max_len = min(len(prompt) + max_new, limits.max_seq_len)
            expected[simulation.add(request_id, prompt, max_len)] = expected_tokens(prompt, max_len)
            for _ in range(pause):
                simulation.step()
            if aborted := simulation.scheduler.requests.get(victim):
                simulation.scheduler.end(aborted)
                del expected[aborted]
        simulation.finish()
    assert {request: tuple(request.tokens) for request in expected} == expected
    assert [pool.num_free for pool in simulation.allocator.pools] == sizes
    assert simulation.first_served == sorted(simulation.first_served)


@pytest.mark.parametrize(
    ("count", "output_len", "largest"),
    [(128, 256, 1792), (128, 2048, 1024), (128, 8, 8192), (64, 256, 8192)],  # the last fits the cache
)
def test_a_queue_that_overflows_the_cache_is_taken_in_as_fast_as_it_leaves(count, output_len, largest):
    scheduler = submitted(count, 0, 4096, output_len, H100_TOKENS)
    early = [step for step, *_ in islice(steps(scheduler), 1, 20)]
    assert {len(step.decodes) + sum(end - start for _, start, end in step.chunks) for step in early} == {
        largest
    }


def test_admission_leaves_room_to_grow_so_a_crowd_is_not_preempted():
    simulation = Simulation([40], BatchLimits(64, 64, 160), reuse=False)
    for request_id in range(30):
        simulation.add(request_id, [1] * 8, 40, stops=())
    simulation.step()
    assert simulation.scheduler.stats.num_running == 4
    simulation.finish()
    assert simulation.scheduler.stats.num_preemptions == 0


def test_long_requests_that_overflow_the_cache_compute_nothing_twice():
    stats, needed = finished((40, 0, 16384, 1024), efficient_tokens=None)
    assert (stats.num_computed_tokens, stats.num_preemptions) == (needed, 0)
    assert stats.num_steps < 2.1 * 1024  # two waves
    paced, _ = finished((40, 0, 16384, 1024))
    assert (paced.num_computed_tokens, paced.num_preemptions) == (needed, 0)
    assert paced.num_steps - paced.num_mixed_steps < 0.9 * (stats.num_steps - stats.num_mixed_steps)


def test_a_request_that_does_not_fit_is_tried_again_only_when_pages_come_back():
    simulation = Simulation([10], BatchLimits(8, 64, 40))
    for request_id in range(3):
        simulation.add(request_id, [request_id + 1] * 8, 30, stops=())
    with patch.object(
        simulation.allocator, "attach_prefix", wraps=simulation.allocator.attach_prefix
    ) as tries:
        simulation.finish()
    assert tries.call_count == 3 + 2


def test_a_stream_of_small_requests_does_not_starve_a_large_one():
    simulation = Simulation([10], BatchLimits(8, 64, 40))
    simulation.add(0, [1], 6, stops=())
    large = simulation.add(1, [2] * 38, 40, stops=())
    for request_id in range(2, 14):
        simulation.add(request_id, [1], 6, stops=())
        simulation.step()
    assert large.has_ended


@pytest.mark.parametrize(
    ("groups", "sizes", "running"),
    [([WHOLE, WHOLE], [420], 4), ([WHOLE, PageGroup(PAGE, 5)], [420], 8), ([WHOLE, STATES], [420, 3], 3)],
)
def test_windows_make_room_for_more_requests_and_states_bound_them(groups, sizes, running):
    simulation = Simulation(sizes, BatchLimits(16, 16, 200), groups=groups)
    for request_id in range(9):
        simulation.add(request_id, [request_id + 1] * 8, 200, stops=())
    for _ in range(12):
        simulation.step()
    assert simulation.scheduler.stats.num_running == running


def test_the_scheduler_loads_no_torch():
    code = "import sys, fmha_serve.engine.scheduler; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
