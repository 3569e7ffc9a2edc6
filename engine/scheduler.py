"""Decides what each step computes: first come, first served. Nothing here imports torch.

A step may be scheduled before the tokens of the step before it are known, but never two steps ahead.
Its cost follows the requests that run, however many wait.
"""

import time
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from operator import add, gt
from typing import NamedTuple

from fmha_serve.core.batch import BatchLimits
from fmha_serve.engine.headroom import horizon, paced_tokens
from fmha_serve.engine.outputs import EngineStats, FinishReason, StepOutput, TokenLogprobs
from fmha_serve.engine.request import Request
from fmha_serve.kvcache.allocator import PageAllocator, PageLease


class Chunk(NamedTuple):
    request: Request
    start: int
    end: int


class Step(NamedTuple):
    """Its tokens lie end to end: those of the decodes, then the chunks."""

    decodes: list[Request]
    chunks: list[Chunk]
    """Only the last can stop short of the end of its prefill."""

    may_draft: bool = False
    """The step, the context and each decode's pages have room for a draft after its token."""

    @property
    def sampled(self) -> list[Request]:
        """The requests that get a token. Read it before the next step is scheduled."""
        return self.decodes + [request for request, _, end in self.chunks if end == request.prefill_len]


class Scheduler:
    def __init__(
        self,
        allocator: PageAllocator,
        limits: BatchLimits,
        draft_len: int = 0,
        max_drafts: int | None = None,
        efficient_tokens: int | None = None,
    ) -> None:
        """A step with more decodes than `max_drafts` has no draft. One of `efficient_tokens` tokens
        computes each about as cheaply as the largest step does."""
        self._efficient_tokens = efficient_tokens or limits.max_tokens
        self._allocator = allocator
        self._limits = limits
        self._draft_len = draft_len
        self._max_drafts = (max_drafts or limits.max_requests) if draft_len else 0
        zeros = dict.fromkeys(("num_steps", "num_mixed_steps", "num_computed_tokens", "num_preemptions"), 0)
        self._counts = Counter(zeros)  # the fields of `EngineStats` that only grow
        self._num_output_tokens = 0
        self.clear()

    def clear(self) -> None:
        """Drops every request and every cached prefix, whatever state they were left in."""
        self._allocator.clear()
        self.requests: dict[int, Request] = {}
        self._compiling: dict[Request, None] = {}  # they join the queue once their grammar is ready
        self._waiting: OrderedDict[Request, int] = OrderedDict()  # oldest first, each with its length
        self._num_waiting_tokens = 0
        self._running: dict[Request, None] = {}  # oldest first, and all older than those that wait
        self._refused: Request | None = None  # it did not fit, and no page has come back since
        self._last_chunks: Sequence[Chunk] = ()

    @property
    def stats(self) -> EngineStats:
        num_waiting = len(self._waiting) + len(self._compiling)
        return EngineStats(
            num_waiting=num_waiting,
            num_running=len(self.requests) - num_waiting,
            num_pages=self._allocator.num_pages,
            num_free_pages=self._allocator.num_free_pages,
            page_size=self._allocator.page_size,
            num_allocated_pages=self._allocator.num_allocated_pages,
            num_output_tokens=self._num_output_tokens,
            **self._counts,
        )

    def add(self, request: Request) -> None:
        """Queues a request. Its `max_len` must fit in the pool."""
        self.requests[request.id] = request
        if request.guide:
            self._compiling[request] = None
        else:
            self._queue(request)

    def queue_compiled(self) -> list[StepOutput]:
        """Queues the requests whose grammar has become ready. Gives the ends of those that failed."""
        failures = []
        for request in list(self._compiling):
            if request.guide and request.guide.is_ready:
                del self._compiling[request]
                self._queue(request)
                if request.guide.error:
                    failures.append(self.fail(request, request.guide.error))
        return failures

    def end(self, request: Request) -> None:
        """Frees all that it holds. A step in flight may still write its pages, but before any new owner."""
        request.has_ended = True
        del self.requests[request.id]
        self._compiling.pop(request, None)
        self._num_waiting_tokens -= self._waiting.pop(request, 0)
        if request in self._running:
            self._stop_running(request)

    def fail(self, request: Request, error: str) -> StepOutput:
        self.end(request)
        return StepOutput(request.id, (), finish_reason=FinishReason.ERROR, error=error)

    def schedule(self) -> Step | None:
        """The next step, which the caller must launch, or None if there is nothing to compute."""
        for request in [each for each in self._running if each.num_computed + 1 == each.max_len]:
            self._stop_running(request)  # its last token is on its way
        for request, _, end in self._last_chunks:
            if request in self._running and self._allocator.slide_windows(request.lease, end):
                self._refused = None
        preemptions_before = self._counts["num_preemptions"]
        decodes = self._schedule_decodes()
        may_draft = 0 < len(decodes) <= self._max_drafts and self._make_room_for_drafts(decodes)
        self._last_chunks = chunks = self._schedule_chunks(
            self._prefill_budget(len(decodes) * (1 + may_draft * self._draft_len)),
            # Besides the lack of room: the newest token of a request just preempted is still in flight.
            may_admit=self._counts["num_preemptions"] == preemptions_before,
        )
        if not decodes and not chunks:
            return None
        self._counts["num_steps"] += 1
        self._counts["num_mixed_steps"] += bool(decodes and chunks)
        self._counts["num_computed_tokens"] += len(decodes) + sum(end - start for _, start, end in chunks)
        return Step(decodes, chunks, may_draft)

    def accept(
        self,
        request: Request,
        tokens: Sequence[int],
        logprobs: Sequence[TokenLogprobs] | None = None,
        num_drafted: int = 0,
    ) -> StepOutput:
        """Takes in tokens that have reached the host: the drafted ones that were right, and one more.

        The request's guide must already have passed them.
        """
        if num_drafted:
            # The keys of the rejected ones lie beyond `num_computed`, where the next step overwrites them.
            request.num_computed += len(tokens) - 1
            self._counts["num_verify_steps"] += 1
            self._counts["num_drafted_tokens"] += num_drafted
            self._counts["num_accepted_tokens"] += len(tokens) - 1
            self._counts["num_computed_tokens"] += num_drafted
        reason, kept = None, request.up_to_end(tokens)
        request.tokens.extend(kept)
        if request.guide and request.guide.error:
            return self.fail(request, request.guide.error)
        if (has_stopped := kept[-1] in request.stop_tokens) or len(request.tokens) == request.max_len:
            reason = FinishReason.STOP if has_stopped else FinishReason.LENGTH
            self.end(request)
        self._num_output_tokens += len(kept)
        scored, request.prompt_logprobs = request.prompt_logprobs, None
        return StepOutput(
            request.id,
            tuple(kept),
            None if logprobs is None else tuple(logprobs[: len(kept)]),
            reason,
            request.num_cached_tokens,
            None,
            None if scored is None else tuple(scored),
            request.queued_s,
        )

    def _schedule_decodes(self) -> list[Request]:
        decodes = []
        for request in [each for each in self._running if each.num_computed >= each.prefill_len]:
            lease = request.lease
            if request.num_computed >= lease.room and not self._grow(request):
                break  # preempted, after all that are newer
            request.num_computed += 1
            if request.num_computed >= lease.publish_at:
                self._publish(request)
            decodes.append(request)
        return decodes

    def _grow(self, request: Request) -> bool:
        """Finds room for one more token at the cost of the newest requests. False if it is one of them."""
        while request in self._running:
            if self._reserve(request.lease, request.num_computed, 1):
                return True
            self._preempt(next(reversed(self._running)))
        return False

    def _make_room_for_drafts(self, decodes: Sequence[Request]) -> bool:
        """Nobody is preempted or kept out of the step for a draft: that step just goes without."""
        extra, limits = self._draft_len, self._limits
        return len(self._running) + len(decodes) * extra <= limits.max_tokens and all(
            each.num_computed + extra <= limits.max_seq_len
            and (
                each.num_computed + extra <= each.lease.room
                or self._reserve(each.lease, each.num_computed - 1, 1 + extra)
            )
            for each in decodes
        )

    def _reserve(self, lease: PageLease, start: int, num_tokens: int) -> bool:
        """Windows move only as a page is needed, so most steps leave a lease alone."""
        self._allocator.slide_windows(lease, start)
        return self._allocator.reserve(lease, start + num_tokens)

    def _prefill_budget(self, num_decode_tokens: int) -> int:
        """It is paced while the queue does not fit the cache."""
        most, pool = self._limits.max_tokens, self._allocator
        if num_decode_tokens and self._waiting:
            first, newest = next(iter(self._waiting)), next(reversed(self._running))
            to_come = self._num_waiting_tokens + max(0, newest.prefill_len - newest.num_computed)
            if to_come > pool.num_free_pages * pool.page_size:
                capacity = pool.num_pages * pool.page_size
                most = min(most, paced_tokens(first, capacity, num_decode_tokens, self._efficient_tokens))
        return most - num_decode_tokens

    def _schedule_chunks(self, budget: int, may_admit: bool) -> list[Chunk]:
        if not budget:
            return []
        chunks = []
        # There are no more requests than tokens in a step, so the budget has one for every running request.
        for request in self._prefilling(may_admit):
            chunk = self._next_chunk(request, budget)
            if chunk.end > chunk.start:
                chunks.append(chunk)
                budget -= chunk.end - chunk.start
            if chunk.end < request.prefill_len or not budget:
                break
        return chunks

    def _prefilling(self, may_admit: bool) -> Iterator[Request]:
        """The request that is in mid-prompt, if any. Then it admits one for each that is asked for."""
        newest = next(reversed(self._running), None)
        if newest and newest.num_computed < newest.prefill_len:
            yield newest
        promised: list[int] = []
        while may_admit and self._waiting and len(self._running) < self._limits.max_requests:
            request = next(iter(self._waiting))
            if request is self._refused:
                return  # nobody overtakes it, so it cannot starve
            promised = promised or self._pages_to_come(self._running)
            if not self._admit(request, promised):
                return
            yield request
            promised = list(map(add, promised, self._pages_to_come([request])))

    def _admit(self, request: Request, promised: Sequence[int]) -> bool:
        # The cache holds no logits, so a prompt that is to be scored is computed whole.
        reuses = request.prompt_logprobs is None
        num_cached = self._allocator.attach_prefix(request.lease, request.tokens) if reuses else 0
        # A window must also have room for chunks that are worth a step. Alone, it takes what there is.
        chunk_len = min(len(request.tokens) - num_cached, self._efficient_tokens, self._limits.max_tokens)
        needed = map(add, promised, self._pages_to_come([request], chunk_len))
        if self._running and any(map(gt, needed, [pool.num_free for pool in self._allocator.pools])):
            self._allocator.release(request.lease)
            self._refused = request
            return False
        if not request.prefill_len:  # finding its own pages after a preemption is not a cache hit
            request.num_cached_tokens = num_cached
            request.queued_s = time.monotonic() - request.arrived_at
            self._counts["num_prompt_tokens"] += request.prompt_len
            self._counts["num_cached_tokens"] += num_cached
        request.num_computed = num_cached
        request.prefill_len = len(request.tokens)
        self._num_waiting_tokens -= self._waiting.pop(request)
        self._running[request] = None
        return True

    def _pages_to_come(self, requests: Iterable[Request], chunk_len: int = 1) -> list[int]:
        """For each pool, what they need in order to reach their horizons."""
        horizons = [(request.lease, horizon(request)) for request in requests]
        return self._allocator.pages_to_come(horizons, max(chunk_len, 1 + self._draft_len))

    def _next_chunk(self, request: Request, budget: int) -> Chunk:
        """It is cut short, even to nothing, where older requests hold the pages. They end or preempt it."""
        start = request.num_computed
        end = self._allocator.reserve_up_to(request.lease, min(request.prefill_len, start + budget))
        request.num_computed = end
        self._publish(request)
        return Chunk(request, start, end)

    def _publish(self, request: Request) -> None:
        # Offered at once, so that requests that arrive together compute a shared prefix once, even
        # within one step: a layer writes the keys of the whole step before it attends.
        self._allocator.publish(request.lease, request.tokens, request.num_computed)

    def _queue(self, request: Request) -> None:
        self._waiting[request] = len(request.tokens)
        self._num_waiting_tokens += len(request.tokens)

    def _preempt(self, request: Request) -> None:
        self._stop_running(request)
        self._queue(request)
        self._waiting.move_to_end(request, last=False)
        self._counts["num_preemptions"] += 1

    def _stop_running(self, request: Request) -> None:
        del self._running[request]
        self._allocator.release(request.lease)
        self._refused = None
