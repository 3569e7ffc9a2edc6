"""The event loop's side of the link to the engine: admit requests, and hand each one its outputs."""

import asyncio
import itertools
import logging
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager

from fmha_serve.engine.generation import Choice, CompletionOutput, GenerationError
from fmha_serve.engine.outputs import StepOutput
from fmha_serve.server.engine_worker import Abort, Add, EngineLink
from fmha_serve.server.errors import ApiError

logger = logging.getLogger(__name__)


class Mailbox:
    """The outputs of one HTTP request. Reading yields all that has arrived since the last read."""

    def __init__(self, num_choices: int) -> None:
        self._num_unfinished = num_choices
        self._unread: list[CompletionOutput] = []
        self._error: ApiError | None = None
        self._changed = asyncio.Event()

    def put(self, part: CompletionOutput) -> None:
        self._unread.append(part)
        self._num_unfinished -= part.finish_reason is not None
        self._changed.set()

    def fail(self, error: ApiError) -> None:
        self._error = error
        self._changed.set()

    async def __aiter__(self) -> AsyncIterator[list[CompletionOutput]]:
        while self._num_unfinished or self._unread:
            await self._changed.wait()
            self._changed.clear()
            if self._error is not None:
                raise self._error
            parts, self._unread = self._unread, []
            yield parts


class Dispatcher:
    """Only the event loop's thread calls it."""

    def __init__(self, engine: EngineLink, capacity: int) -> None:
        """`capacity` is the most sequences that may run and wait together."""
        self.engine = engine
        self._capacity = capacity
        self._request_ids = itertools.count()
        self._open: dict[int, tuple[Choice, Mailbox]] = {}
        self._closed_because: str | None = None

    def check_health(self) -> None:
        if self._closed_because is not None:
            raise ApiError(503, self._closed_because)

    def check_room(self, num_choices: int) -> None:
        self.check_health()
        if len(self._open) + num_choices > self._capacity:
            raise ApiError(
                429,
                f"The server is full: it holds {len(self._open)} of {self._capacity} sequences. Retry later.",
            )

    @contextmanager
    def submit(self, choices: Sequence[Choice], cache_salt: str) -> Iterator[Mailbox]:
        """Runs the choices. However the block is left, the engine drops those that are unfinished."""
        self.check_room(len(choices))
        mailbox = Mailbox(len(choices))
        adds = [Add(next(self._request_ids), choice.prompt, choice.params, cache_salt) for choice in choices]
        self._open.update(
            (add.request_id, (choice, mailbox)) for add, choice in zip(adds, choices, strict=True)
        )
        self.engine.send(adds)
        try:
            yield mailbox
        finally:
            self._abort([add.request_id for add in adds])

    def deliver(self, outputs: Sequence[StepOutput]) -> None:
        """Takes one step's outputs. Text is made here, so a stop ends even a stream that nobody reads."""
        stopped = []
        for output in outputs:
            if output.request_id not in self._open:
                continue  # The engine made this before it saw our abort.
            choice, mailbox = self._open[output.request_id]
            try:
                part = choice.advance(output)
            except GenerationError as error:
                logger.error("A request failed: %s", error)
                mailbox.fail(ApiError(500, str(error)))
                continue
            mailbox.put(part)
            if output.finish_reason is not None:
                del self._open[output.request_id]
            elif part.finish_reason is not None:
                stopped.append(output.request_id)
        self._abort(stopped)

    def close(self, reason: str) -> None:
        """Fails every open request, and refuses all later ones."""
        self._closed_because = reason
        for _, mailbox in self._open.values():
            mailbox.fail(ApiError(503, reason))

    def _abort(self, request_ids: Sequence[int]) -> None:
        if aborts := [Abort(request_id) for request_id in request_ids if self._open.pop(request_id, None)]:
            self.engine.send(aborts)
