"""The engine's side of the link to the HTTP server: commands come in, and each step's outputs go out."""

from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from fmha_serve.core.errors import RequestError
from fmha_serve.engine.intake import Validator
from fmha_serve.engine.outputs import FinishReason, StepOutput
from fmha_serve.engine.sampling_params import SamplingParams

if TYPE_CHECKING:
    from fmha_serve.engine.engine import Engine


class Add(NamedTuple):
    request_id: int
    prompt: list[int]
    params: SamplingParams
    cache_salt: str


class Abort(NamedTuple):
    request_id: int


Command = Add | Abort


class EngineLink(Validator, Protocol):
    """All that the HTTP side knows of the engine. Only plain values cross it, and no call blocks."""

    def send(self, commands: Sequence[Command]) -> None: ...

    def routes(self) -> dict[str, Any]: ...


class EngineWorker:
    """An `EngineLink` to an engine in this process, which runs in whichever thread calls `run`."""

    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self._inbox: SimpleQueue[Sequence[Command] | None] = SimpleQueue()

    @property
    def max_seq_len(self) -> int:
        return self._engine.max_seq_len

    def validate(self, prompt: Sequence[int], params: SamplingParams) -> None:
        self._engine.validate(prompt, params)

    def send(self, commands: Sequence[Command]) -> None:
        self._inbox.put(commands)

    def routes(self) -> dict[str, Any]:
        return self._engine.attention.report()

    def stop(self) -> None:
        self._inbox.put(None)

    def run(self, deliver: Callable[[list[StepOutput]], object]) -> None:
        """Steps until `stop`, and sleeps when idle. An exception means that the engine is dead."""
        while True:
            while not (self._engine.has_work and self._inbox.empty()):
                commands = self._inbox.get()
                if commands is None:
                    return
                for command in commands:
                    if isinstance(command, Abort):
                        self._engine.abort(command.request_id)
                        continue
                    try:
                        self._engine.add(*command)
                    except RequestError as error:
                        deliver(
                            [StepOutput(command.request_id, (), None, FinishReason.ERROR, error=str(error))]
                        )
            if outputs := self._engine.step():
                deliver(outputs)
