"""Generate with no server: in this process, or on ranks that it starts. Shaped like TensorRT-LLM's `LLM`."""

import itertools
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, cast, overload

from fmha_serve.config.settings import Settings
from fmha_serve.core.errors import RequestError
from fmha_serve.engine.chat.template import Conversation
from fmha_serve.engine.deployment import mapping_of, plan_deployment
from fmha_serve.engine.engine import Engine
from fmha_serve.engine.generation import Choice, CompletionOutput, Generation
from fmha_serve.engine.intake import Intake, Prompt, as_prompts, is_one_prompt
from fmha_serve.engine.outputs import TokenLogprobs
from fmha_serve.engine.parallel.engine import ParallelEngine
from fmha_serve.engine.parallel.processes import before_first_rank, follow_first_rank
from fmha_serve.engine.sampling_params import SamplingParams
from fmha_serve.engine.text import load_codec

Params = SamplingParams | Sequence[SamplingParams] | None
"""One for all prompts, or one for each."""


@dataclass(frozen=True)
class RequestOutput:
    request_id: int = field(compare=False)
    prompt: str | None
    """None for token ids and for a conversation."""

    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    cached_tokens: int
    """Prompt tokens that came from the prefix cache."""

    prompt_logprobs: Sequence[TokenLogprobs]
    """If they were asked for, one for each prompt token but the first."""

    first_token_s: float = field(compare=False)
    """On the clock of `time.perf_counter`."""

    last_token_s: float = field(compare=False)


@dataclass
class _Request:
    id: int
    prompt: str | None
    generation: Generation
    num_unfinished: int

    def result(self) -> RequestOutput:
        choices = self.generation.choices
        return RequestOutput(
            request_id=self.id,
            prompt=self.prompt,
            prompt_token_ids=self.generation.prompt,
            outputs=[choice.take() for choice in choices],
            cached_tokens=self.generation.usage.cached_tokens,
            prompt_logprobs=self.generation.prompt_logprobs,
            first_token_s=min(choice.first_token_s for choice in choices),
            last_token_s=max(choice.last_token_s for choice in choices),
        )


class LLM:
    """A loaded model. Use it from one thread at a time."""

    def __init__(self, model: str | Path | Settings, **settings: Any) -> None:
        """`settings` are the keys of the server's YAML file. Raises `ConfigError` or `SetupError`."""
        if isinstance(model, Settings) and settings:
            raise TypeError("Give a Settings or keys, not both.")
        given = model if isinstance(model, Settings) else Settings.build(model=model, **settings)
        if is_parallel := mapping_of(given).world_size > 1:
            follow_first_rank(given)
        with before_first_rank(given):
            self.deployment = plan_deployment(given)
            codec = load_codec(given)
        self.engine = ParallelEngine(self.deployment) if is_parallel else Engine(self.deployment)
        self.intake = Intake(self.engine.admission, codec)
        self._ids = itertools.count()
        self._running: dict[int, tuple[Choice, _Request]] = {}
        self._finished: dict[int, RequestOutput] = {}

    # A string is also a sequence of strings, so the overloads overlap. The first one wins.
    @overload
    def generate(self, prompts: Prompt, sampling_params: Params = None) -> RequestOutput: ...  # type: ignore[overload-overlap]
    @overload
    def generate(self, prompts: Sequence[Prompt], sampling_params: Params = None) -> list[RequestOutput]: ...
    def generate(
        self, prompts: Prompt | Sequence[Prompt], sampling_params: Params = None
    ) -> RequestOutput | list[RequestOutput]:
        """Continues a prompt, or each of a list. A prompt is a string or a list of token ids."""
        batch = as_prompts(prompts)
        generations = list(map(self.intake.completion, batch, _for_each(sampling_params, len(batch))))
        results = self._run(generations, batch)
        return results[0] if is_one_prompt(prompts) else results

    @overload
    def chat(
        self, messages: Conversation, sampling_params: Params = None, **options: Any
    ) -> RequestOutput: ...
    @overload
    def chat(
        self, messages: Sequence[Conversation], sampling_params: Params = None, **options: Any
    ) -> list[RequestOutput]: ...
    def chat(
        self, messages: Conversation | Sequence[Conversation], sampling_params: Params = None, **options: Any
    ) -> RequestOutput | list[RequestOutput]:
        """Replies to a conversation, or to each of a list. `options` are those of `Intake.chat`."""
        is_one = len(messages) > 0 and isinstance(messages[0], Mapping)
        batch = cast(Sequence[Conversation], [messages] if is_one else messages)
        generations = [
            self.intake.chat(conversation, params, **options)
            for conversation, params in zip(batch, _for_each(sampling_params, len(batch)), strict=True)
        ]
        results = self._run(generations, [None] * len(batch))
        return results[0] if is_one else results

    def submit(self, prompt: Prompt, sampling_params: SamplingParams | None = None) -> int:
        """Queues a prompt beside those that are running, and gives its `request_id`. `step` runs it."""
        return self._add(self.intake.completion(prompt, sampling_params or SamplingParams()), prompt)

    def submit_chat(
        self, messages: Conversation, sampling_params: SamplingParams | None = None, **options: Any
    ) -> int:
        """`submit`, for a conversation."""
        return self._add(self.intake.chat(messages, sampling_params or SamplingParams(), **options), None)

    def step(self) -> list[RequestOutput]:
        """Runs one step, and gives the submitted requests that have finished.

        If it raises, as on Ctrl-C, every request is dropped and the `LLM` can be used again.
        """
        try:
            self._step()
        except BaseException:
            self._drop_all()
            raise
        finished, self._finished = self._finished, {}
        return list(finished.values())

    def routes(self) -> dict[str, Any]:
        """Which library serves each attention case, with call counts, as at `/v1/attention/routes`."""
        return self.engine.routes()

    def shutdown(self) -> None:
        """Ends the ranks of a parallel deployment. So does the end of this object, or of the program."""
        if isinstance(self.engine, ParallelEngine):
            self.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def _run(
        self, generations: Sequence[Generation], prompts: Sequence[Prompt | None]
    ) -> list[RequestOutput]:
        try:
            request_ids = list(map(self._add, generations, prompts))
            for request_id in request_ids:
                while request_id not in self._finished:
                    self._step()
        except BaseException:
            self._drop_all()
            raise
        return [self._finished.pop(request_id) for request_id in request_ids]

    def _add(self, generation: Generation, prompt: Prompt | None) -> int:
        text = prompt if isinstance(prompt, str) else None
        request = _Request(next(self._ids), text, generation, len(generation.choices))
        for choice in generation.choices:
            sequence_id = next(self._ids)
            self._running[sequence_id] = choice, request
            self.engine.add(sequence_id, choice.prompt, choice.params)
        return request.id

    def _step(self) -> None:
        outputs = self.engine.step()
        now_s = time.perf_counter()
        for output in outputs:
            choice, request = self._running[output.request_id]
            choice.advance(output, now_s)
            if choice.finish_reason is not None:
                self.engine.abort(output.request_id)
                del self._running[output.request_id]
                request.num_unfinished -= 1
                if not request.num_unfinished:
                    self._finished[request.id] = request.result()

    def _drop_all(self) -> None:
        for sequence_id in self._running:
            self.engine.abort(sequence_id)
        self._running.clear()
        self._finished.clear()


def _for_each(params: Params, count: int) -> Sequence[SamplingParams]:
    if params is None or isinstance(params, SamplingParams):
        return [params or SamplingParams()] * count
    if len(params) != count:
        raise RequestError(
            f"There are {count} prompts and {len(params)} SamplingParams. Give one, or one for each."
        )
    return params
