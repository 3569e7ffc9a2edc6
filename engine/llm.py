"""Generate in this process, with no server. Shaped like TensorRT-LLM's `LLM`."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast, overload

from fmha_serve.config.settings import Settings
from fmha_serve.core.errors import RequestError
from fmha_serve.engine.deployment import plan_deployment
from fmha_serve.engine.engine import Engine
from fmha_serve.engine.generation import Choice, CompletionOutput, Generation
from fmha_serve.engine.intake import Intake, Prompt, as_prompts, is_one_prompt
from fmha_serve.engine.sampling_params import SamplingParams
from fmha_serve.engine.text import Conversation, load_codec

Params = SamplingParams | Sequence[SamplingParams] | None
"""One for all prompts, or one for each."""


@dataclass(frozen=True)
class RequestOutput:
    prompt: str | None
    """None for token ids and for a conversation."""

    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    cached_tokens: int
    """Prompt tokens that came from the prefix cache."""


class LLM:
    """A loaded model. Use it from one thread at a time."""

    def __init__(self, model: str | Path, **settings: Any) -> None:
        """`settings` are the keys of the server's YAML file. Raises `ConfigError` or `SetupError`."""
        self.deployment = plan_deployment(Settings.build(model=model, **settings))
        codec = load_codec(self.deployment.settings)
        self.engine = Engine(self.deployment)
        self._intake = Intake(self.engine, codec)
        self._request_ids = itertools.count()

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
        generations = list(map(self._intake.completion, batch, _for_each(sampling_params, len(batch))))
        results = self._run(generations, [prompt if isinstance(prompt, str) else None for prompt in batch])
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
            self._intake.chat(conversation, params, **options)
            for conversation, params in zip(batch, _for_each(sampling_params, len(batch)), strict=True)
        ]
        results = self._run(generations, [None] * len(batch))
        return results[0] if is_one else results

    def routes(self) -> dict[str, Any]:
        """Which library serves each attention case, with call counts, as at `/v1/attention/routes`."""
        return self.engine.attention.report()

    def _run(self, generations: Sequence[Generation], prompts: Sequence[str | None]) -> list[RequestOutput]:
        running = {next(self._request_ids): choice for each in generations for choice in each.choices}
        parts: dict[Choice, list[CompletionOutput]] = {choice: [] for choice in running.values()}
        try:
            for request_id, choice in running.items():
                self.engine.add(request_id, choice.prompt, choice.params)
            while running:
                for step in self.engine.step():
                    part = running[step.request_id].advance(step)
                    parts[running[step.request_id]].append(part)
                    if part.finish_reason is not None:
                        self.engine.abort(step.request_id)
                        del running[step.request_id]
        finally:
            # After Ctrl-C or an error, the next call must find the engine empty.
            for request_id in running:
                self.engine.abort(request_id)
        return [
            RequestOutput(
                prompt=prompt,
                prompt_token_ids=generation.prompt,
                outputs=[CompletionOutput.join(parts[choice]) for choice in generation.choices],
                cached_tokens=generation.usage.cached_tokens,
            )
            for prompt, generation in zip(prompts, generations, strict=True)
        ]


def _for_each(params: Params, count: int) -> Sequence[SamplingParams]:
    if params is None or isinstance(params, SamplingParams):
        return [params or SamplingParams()] * count
    if len(params) != count:
        raise RequestError(
            f"There are {count} prompts and {len(params)} SamplingParams. Give one, or one for each."
        )
    return params
