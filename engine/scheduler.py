"""Decides what each step computes: first come, first served. Nothing here imports torch.

A step is scheduled before the tokens of the step before it are known, but never two steps ahead.
"""

from collections import OrderedDict
from dataclasses import dataclass
from functools import cached_property

from fmha_serve.core.batch import BatchLimits
from fmha_serve.engine.outputs import EngineStats, FinishReason, StepOutput, TokenLogprobs
from fmha_serve.engine.request import Request
from fmha_serve.kvcache.allocator import PageAllocator

LOOKAHEAD_TOKENS = 256
"""A request is admitted only if it and all that run have room to grow by this much, or to end."""


@dataclass(frozen=True)
class Chunk:
    request: Request
    start: int
    end: int


@dataclass(frozen=True)
class Step:
    """Its tokens lie end to end: one for each decode, then the chunks."""

    decodes: list[Request]
    chunks: list[Chunk]
    """Only the last can stop short of the end of its prefill."""

    @cached_property
    def sampled(self) -> list[Request]:
        """The requests that get a token. Read it before the next step is scheduled."""
        return self.decodes + [
            chunk.request for chunk in self.chunks if chunk.end == chunk.request.prefill_len
        ]


class Scheduler:
    def __init__(self, allocator: PageAllocator, limits: BatchLimits) -> None:
        self._allocator = allocator
        self._limits = limits
        self._num_steps = self._num_mixed_steps = self._num_computed_tokens = self._num_preemptions = 0
        self.clear()

    def clear(self) -> None:
        """Drops every request and every cached prefix, whatever state they were left in."""
        self._allocator.clear()
        # There are no more seats than tokens in a step, so every running request gets at least one.
        self._free_seats = list(range(self._limits.max_requests))
        self.requests: dict[int, Request] = {}
        self._waiting: OrderedDict[Request, None] = OrderedDict()  # oldest first
        self._running: dict[Request, None] = {}  # oldest first, and all older than those that wait

    @property
    def stats(self) -> EngineStats:
        return EngineStats(
            num_waiting=len(self._waiting),
            num_running=len(self.requests) - len(self._waiting),
            num_pages=self._allocator.num_pages,
            num_free_pages=self._allocator.num_free_pages,
            page_size=self._allocator.page_size,
            num_steps=self._num_steps,
            num_mixed_steps=self._num_mixed_steps,
            num_computed_tokens=self._num_computed_tokens,
            num_preemptions=self._num_preemptions,
        )

    def add(self, request: Request) -> None:
        """Queues a request. Its `max_len` must fit in the pool."""
        self.requests[request.id] = request
        self._waiting[request] = None

    def end(self, request: Request) -> None:
        """Frees all that it holds. A step in flight may still write its pages, but before any new owner."""
        request.has_ended = True
        del self.requests[request.id]
        self._waiting.pop(request, None)
        if request in self._running:
            self._unseat(request)

    def schedule(self) -> Step | None:
        """The next step, which the caller must launch, or None if there is nothing to compute."""
        for request in [each for each in self._running if each.num_computed + 1 == each.max_len]:
            self._unseat(request)  # its last token is on its way
        preemptions_before = self._num_preemptions
        decodes = self._schedule_decodes()
        chunks = self._schedule_chunks(
            self._limits.max_tokens - len(decodes),
            # Besides the lack of room: the newest token of a request just preempted is still in flight.
            may_admit=self._num_preemptions == preemptions_before,
        )
        if not decodes and not chunks:
            return None
        self._num_steps += 1
        self._num_mixed_steps += bool(decodes and chunks)
        return Step(decodes, chunks)

    def accept(self, request: Request, token: int, logprobs: TokenLogprobs | None = None) -> StepOutput:
        """Takes in a token that has reached the host."""
        request.tokens.append(token)
        reason = None
        if token in request.stop_tokens:
            reason = FinishReason.STOP
        elif len(request.tokens) == request.max_len:
            reason = FinishReason.LENGTH
        if reason:
            self.end(request)
        reported = None if logprobs is None else (logprobs,)
        return StepOutput(request.id, (token,), reported, reason, request.num_cached_tokens)

    def _schedule_decodes(self) -> list[Request]:
        decodes = []
        for request in list(self._running):
            if request.num_computed < request.prefill_len:
                continue
            while request in self._running and not self._allocator.reserve(
                request.lease, request.num_computed + 1
            ):
                self._preempt(next(reversed(self._running)))
            if request not in self._running:
                break  # preempted, after all that are newer
            self._advance(request, 1)
            decodes.append(request)
        return decodes

    def _schedule_chunks(self, budget: int, may_admit: bool) -> list[Chunk]:
        chunks = []
        newest = next(reversed(self._running), None)
        if newest and newest.num_computed < newest.prefill_len:
            chunks.append(self._next_chunk(newest, budget))
            budget -= chunks[-1].end - chunks[-1].start
        if not (may_admit and budget and self._waiting):
            return chunks
        promised_pages = sum(map(self._pages_to_come, self._running))
        while budget and self._waiting and self._free_seats:
            request = next(iter(self._waiting))
            if not self._admit(request, promised_pages):
                break  # nobody overtakes it, so it cannot starve
            promised_pages += self._pages_to_come(request)
            chunks.append(self._next_chunk(request, budget))
            budget -= chunks[-1].end - chunks[-1].start
        return chunks

    def _admit(self, request: Request, promised_pages: int) -> bool:
        num_cached = self._allocator.attach_prefix(request.lease, request.tokens)
        if promised_pages + self._pages_to_come(request) > self._allocator.num_free_pages:
            self._allocator.release(request.lease)
            return False
        self._allocator.reserve(request.lease, len(request.tokens))
        if not request.prefill_len:  # finding its own pages after a preemption is not a cache hit
            request.num_cached_tokens = num_cached
        request.num_computed = num_cached
        request.prefill_len = len(request.tokens)
        request.seat = self._free_seats.pop()
        del self._waiting[request]
        self._running[request] = None
        return True

    def _pages_to_come(self, request: Request) -> int:
        horizon = min(len(request.tokens) + LOOKAHEAD_TOKENS, request.max_len - 1)
        return max(-(-horizon // self._allocator.page_size) - len(request.lease.pages), 0)

    def _next_chunk(self, request: Request, budget: int) -> Chunk:
        start = request.num_computed
        self._advance(request, min(request.prefill_len - start, budget))
        return Chunk(request, start, request.num_computed)

    def _advance(self, request: Request, num_tokens: int) -> None:
        request.num_computed += num_tokens
        self._num_computed_tokens += num_tokens
        # Offered at once, so that requests that arrive together compute a shared prefix once, even
        # within one step: a layer writes the keys of the whole step before it attends.
        self._allocator.publish(request.lease, request.tokens, min(request.num_computed, len(request.tokens)))

    def _preempt(self, request: Request) -> None:
        self._unseat(request)
        self._waiting[request] = None
        self._waiting.move_to_end(request, last=False)
        self._num_preemptions += 1

    def _unseat(self, request: Request) -> None:
        del self._running[request]
        self._free_seats.append(request.seat)
        self._allocator.release(request.lease)
