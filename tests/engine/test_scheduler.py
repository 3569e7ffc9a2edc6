"""The scheduler against a make-believe device, whose pages hold the history of each token."""

import subprocess
import sys
from array import array
from collections import Counter
from itertools import islice
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fmha_serve.core.batch import BatchLimits
from fmha_serve.engine import scheduler as scheduling
from fmha_serve.engine.request import Request
from fmha_serve.engine.sampling_params import SamplingParams
from fmha_serve.kvcache.allocator import PageAllocator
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
    def __init__(self, num_pages, limits, overlap=True, reuse=True, efficient_tokens=None):
        self.allocator = PageAllocator(num_pages, PAGE, reuse=reuse)
        self.scheduler = scheduling.Scheduler(self.allocator, limits, efficient_tokens=efficient_tokens)
        self.limits, self.overlap = limits, overlap
        self.slots, self.newest, self.in_flight, self.first_served = {}, {}, [], []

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
        for request, token in due:
            if not request.has_ended:
                self.scheduler.accept(request, [token])
        held = {page for request in self.scheduler.requests.values() for page in request.lease.pages}
        assert len(held) + self.allocator.num_free_pages == self.allocator.num_pages

    def finish(self):
        for _ in range(5000):
            if not self.scheduler.requests:
                return
            self.step()
        raise AssertionError("some requests never ended")

    def run(self, step):
        work = [(each, each.num_computed - 1, [self.newest[each]]) for each in step.decodes]
        work += [
            (chunk.request, chunk.start, chunk.request.tokens[chunk.start : chunk.end])
            for chunk in step.chunks
        ]
        assert all(tokens for _, _, tokens in work)
        assert sum(len(tokens) for _, _, tokens in work) <= self.limits.max_tokens
        assert len({request for request, _, _ in work}) == len(work) <= self.limits.max_requests
        assert step.sampled == [request for request, _, _ in work][: len(step.sampled)]
        self.first_served += [
            chunk.request.id for chunk in step.chunks if chunk.request.id not in self.first_served
        ]
        writes = [
            (self.slot(request, start + offset), token)
            for request, start, tokens in work
            for offset, token in enumerate(tokens)
        ]
        assert max(Counter(slot for slot, _ in writes).values()) == 1
        self.slots.update(writes)
        for request in step.sampled:
            history = tuple(
                self.slots[self.slot(request, position)] for position in range(request.num_computed)
            )
            self.newest[request] = next_token(history)
        return [(request, self.newest[request]) for request in step.sampled]

    def slot(self, request, position):
        return request.lease.pages[position // PAGE], position % PAGE


arrivals = st.tuples(
    st.integers(0, 20),  # how long a prefix it shares with the others
    st.lists(st.integers(1, 2), min_size=1, max_size=8),
    st.integers(1, 25),  # max_tokens
    st.integers(0, 3),  # steps until the next arrival
    st.none() | st.integers(0, 11),  # the request that is then aborted
)


@settings(max_examples=300)
@given(
    st.lists(arrivals, min_size=1, max_size=12),
    st.integers(8, 20),
    st.integers(1, 6),
    st.integers(6, 24),
    st.sampled_from([0, 3, 256]),
    st.booleans(),
    st.booleans(),
    st.sampled_from([None, 1]),
)
def test_every_request_ends_with_the_right_tokens_and_every_page_comes_back(
    arrivals, num_pages, max_requests, max_tokens, lookahead, overlap, reuse, efficient_tokens
):
    limits = BatchLimits(max_requests, max_tokens, num_pages * PAGE)
    simulation, expected = Simulation(num_pages, limits, overlap, reuse, efficient_tokens), {}
    with patch.multiple(scheduling, LOOKAHEAD_TOKENS=lookahead, LOOKAHEAD_SHARE=0, PACE_GRAIN=2):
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
    assert simulation.allocator.num_free_pages == num_pages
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
    simulation = Simulation(40, BatchLimits(64, 64, 160), reuse=False)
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
    simulation = Simulation(10, BatchLimits(8, 64, 40))
    for request_id in range(3):
        simulation.add(request_id, [request_id + 1] * 8, 30, stops=())
    with patch.object(
        simulation.allocator, "attach_prefix", wraps=simulation.allocator.attach_prefix
    ) as tries:
        simulation.finish()
    assert tries.call_count == 3 + 2


def test_a_stream_of_small_requests_does_not_starve_a_large_one():
    simulation = Simulation(10, BatchLimits(8, 64, 40))
    simulation.add(0, [1], 6, stops=())
    large = simulation.add(1, [2] * 38, 40, stops=())
    for request_id in range(2, 14):
        simulation.add(request_id, [1], 6, stops=())
        simulation.step()
    assert large.has_ended


def test_the_scheduler_loads_no_torch():
    code = "import sys, fmha_serve.engine.scheduler; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
