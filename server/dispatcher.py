"""Admit requests, send them to the engine, and hand each one its outputs."""

import asyncio
import itertools
import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from fmha_serve.engine.generation import Choice, CompletionOutput, GenerationError
from fmha_serve.engine.grammar.rules import GRAMMAR_FAILED
from fmha_serve.engine.outputs import StepOutput
from fmha_serve.engine.sampling_params import SamplingParams
from fmha_serve.server.engine_client import EngineClient
from fmha_serve.server.errors import ApiError
from fmha_serve.server.link import Abort, Add, Progress
from fmha_serve.server.metrics import Metrics

logger = logging.getLogger(__name__)

MAX_HELD_PROMPT_TOKENS = 2**26
"""Over all sequences. Each has a copy of its prompt, so a count of sequences alone does not bound memory."""

MAX_EVENTS_PER_S = 25_000
"""Above this many tokens a second, a stream gets several in one event. Each event costs a system call, and
a loop that is always writing is slow to admit the requests that keep the engine busy."""

_PROBE_ID = -1


class Mailbox:
    """Tells one HTTP request which of its choices have something to send.

    Output waits in the choice itself. A reader that falls behind gets it in fewer, longer parts, so the
    cost of a token drops just when the process is short of time.
    """

    def __init__(self, num_choices: int, interval: int | None) -> None:
        """A choice is due at its first token, then every `interval` tokens, and at its end.
        With no interval, only at its end."""
        self.interval = interval
        self.num_unfinished = num_choices
        self._due: dict[Choice, None] = {}
        self._error: ApiError | None = None
        self._loop = asyncio.get_running_loop()
        self._reader: asyncio.Future[None] | None = None

    def put(self, choice: Choice) -> None:
        self._due[choice] = None
        self._wake()

    def fail(self, error: ApiError) -> None:
        self._error = error
        self._wake()

    async def get(self) -> list[CompletionOutput]:
        """One part for each choice that is due. Call it while `num_unfinished` is not 0."""
        if not self._due and self._error is None:
            self._reader = self._loop.create_future()
            await self._reader
        if self._error is not None:
            raise self._error
        parts = []
        for choice in self._due:
            parts.append(choice.take())
            self.num_unfinished -= choice.finish_reason is not None
        self._due.clear()
        return parts

    def _wake(self) -> None:
        if self._reader is not None and not self._reader.done():
            self._reader.set_result(None)


class Dispatcher:
    """Only the event loop's thread calls it."""

    def __init__(self, engine: EngineClient, metrics: Metrics, capacity: int) -> None:
        """`capacity` is the most sequences that may be held. One that has finished is held until it has
        been sent, so clients that do not read cannot pile output up without limit."""
        self.engine = engine
        self.metrics = metrics
        self._capacity = capacity
        self._num_held = self._num_held_tokens = 0
        self._request_ids = itertools.count()
        self._open: dict[int, tuple[Choice, Mailbox]] = {}
        self._closed_because: str | None = None
        self._next_round_s = 0.0
        self._is_probing = False
        self._next_output: asyncio.Future[str | None] | None = None
        metrics.held.set_function(lambda: self._num_held)

    def check_health(self) -> None:
        if self._closed_because is not None:
            raise ApiError(503, self._closed_because)

    async def check_generation(self) -> None:
        """Returns once the engine makes a token. Anyone's will do, so a long queue fails no probe."""
        self.check_health()
        if not self._is_probing:  # However many ask, the engine holds one probe.
            self._is_probing = True
            self.engine.send([Add(_PROBE_ID, [0], SamplingParams(max_tokens=1, temperature=0), "")])
        self._next_output = self._next_output or asyncio.get_running_loop().create_future()
        error = await asyncio.shield(self._next_output)
        self.check_health()
        if error is not None:
            raise ApiError(500, error)

    def check_room(self, num_choices: int, num_prompt_tokens: int = 0) -> None:
        self.check_health()
        for asked, held, most, things in (
            (num_choices, self._num_held, self._capacity, "sequences"),
            (num_prompt_tokens, self._num_held_tokens, MAX_HELD_PROMPT_TOKENS, "prompt tokens"),
        ):
            if asked > most:
                fault = f"With n, the request has {asked} {things}, and the server holds at most {most}."
                raise ApiError(400, f"{fault} Lower n, or send fewer prompts.", "n")
            if held + asked > most:
                self.metrics.refused.inc()
                raise ApiError(429, f"The server is full: it holds {held} of {most} {things}. Retry later.")

    @contextmanager
    def submit(self, choices: Sequence[Choice], cache_salt: str, interval: int | None) -> Iterator[Mailbox]:
        """Runs the choices. However the block is left, the engine drops those that are unfinished."""
        num_tokens = sum(len(choice.prompt) for choice in choices)
        self.check_room(len(choices), num_tokens)
        mailbox = Mailbox(len(choices), interval)
        running = {next(self._request_ids): choice for choice in choices}
        self._open.update((request_id, (choice, mailbox)) for request_id, choice in running.items())
        self._num_held += len(choices)
        self._num_held_tokens += num_tokens
        try:
            self.engine.send(
                [Add(key, each.prompt, each.params, cache_salt) for key, each in running.items()]
            )
            yield mailbox
        finally:
            self._num_held -= len(choices)
            self._num_held_tokens -= num_tokens
            for request_id in running:
                self._end(request_id, "abort")

    def deliver(self, progress: Progress) -> None:
        """Takes one step's outputs. Text is made here, so a stop ends even a stream that nobody reads."""
        self.metrics.record_step(progress)
        now_s = time.perf_counter()
        if is_round := now_s >= self._next_round_s:
            self._next_round_s = now_s + len(progress.outputs) / MAX_EVENTS_PER_S
        for row in progress.outputs:
            output = tuple.__new__(StepOutput, row)  # StepOutput(*row), at a third of the cost
            if output.request_id in self._open:
                self._advance(output, now_s, is_round)
            elif output.request_id == _PROBE_ID:
                self._is_probing = False
                self._answer_probes(output.error)
            # Otherwise the engine made it before it saw our abort.
        if self._next_output is not None and any(StepOutput(*row).token_ids for row in progress.outputs):
            self._answer_probes(None)

    def close(self, reason: str) -> None:
        """Fails every open request, and refuses all later ones."""
        self._closed_because = reason
        for _, mailbox in self._open.values():
            mailbox.fail(ApiError(503, reason))
        self._answer_probes(reason)

    def _advance(self, output: StepOutput, now_s: float, is_round: bool) -> None:
        """A first or last token goes out at once. The others wait for a round."""
        choice, mailbox = self._open[output.request_id]
        try:
            choice.advance(output, now_s)
        except Exception as error:  # Whatever the cause, one request fails alone.
            mailbox.fail(_as_failure(error))
            self._end(output.request_id, "error")
            return
        if choice.num_steps == 1:
            self.metrics.record_first_token(choice, output)
        if choice.finish_reason is not None:
            self._end(output.request_id, choice.finish_reason, engine_knows=output.finish_reason is not None)
            mailbox.put(choice)
        elif mailbox.interval and (
            choice.num_steps == 1 or (is_round and choice.num_untaken >= mailbox.interval)
        ):
            mailbox.put(choice)

    def _end(self, request_id: int, reason: str, *, engine_knows: bool = False) -> None:
        if entry := self._open.pop(request_id, None):
            self.metrics.record_end(entry[0], reason)
            if not engine_knows:
                self.engine.send([Abort(request_id)])

    def _answer_probes(self, error: str | None) -> None:
        if self._next_output is not None:
            self._next_output.set_result(error)
            self._next_output = None


def _as_failure(error: Exception) -> ApiError:
    if not isinstance(error, GenerationError):
        logger.error("A request failed.", exc_info=error)
        return ApiError(500, "The server failed on this request. Its log has the cause.")
    if str(error).startswith(GRAMMAR_FAILED):  # It may quote the schema or the output, so it is not logged.
        return ApiError(400, str(error), "response_format")
    logger.error("A request failed: %s", error)
    return ApiError(500, str(error))
