"""Turn what a caller sends into checked `Generation`s, before any of it reaches the engine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Protocol, cast

from fmha_serve.core.errors import RequestError
from fmha_serve.engine.generation import Generation
from fmha_serve.engine.sampling_params import SamplingParams
from fmha_serve.engine.text import Conversation, TextCodec

Prompt = str | Sequence[int]


class Validator(Protocol):
    """The part of an engine that any thread may use."""

    @property
    def max_seq_len(self) -> int: ...

    def validate(self, prompt: Sequence[int], params: SamplingParams) -> None: ...


def is_one_prompt(prompts: Prompt | Sequence[Prompt]) -> bool:
    return isinstance(prompts, str) or (len(prompts) > 0 and isinstance(prompts[0], Integral))


def as_prompts(prompts: Prompt | Sequence[Prompt]) -> Sequence[Prompt]:
    return cast(Sequence[Prompt], [prompts] if is_one_prompt(prompts) else prompts)


@dataclass(frozen=True)
class Intake:
    """Its methods raise `RequestError`. They tokenise, so a server calls them off its event loop."""

    engine: Validator
    codec: TextCodec | None

    def completion(
        self, prompt: Prompt, params: SamplingParams, *, add_special_tokens: bool = True, first_index: int = 0
    ) -> Generation:
        token_ids = self._admit(prompt, params, add_special_tokens)
        return Generation(token_ids, params, self.codec, first_index=first_index)

    def chat(
        self,
        messages: Conversation,
        params: SamplingParams,
        *,
        add_generation_prompt: bool = True,
        add_special_tokens: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Generation:
        prompt = self._codec_for("messages").render_chat(
            messages, add_generation_prompt=add_generation_prompt, variables=chat_template_kwargs
        )
        return Generation(self._admit(prompt, params, add_special_tokens), params, self.codec, is_reply=True)

    def _admit(self, prompt: Prompt, params: SamplingParams, add_special_tokens: bool) -> list[int]:
        if params.stop:
            self._codec_for("stop")
        if isinstance(prompt, str):
            prompt = self._codec_for("prompt").encode(
                prompt, add_special_tokens=add_special_tokens, max_seq_len=self.engine.max_seq_len
            )
        self.engine.validate(prompt, params)
        return list(prompt)

    def _codec_for(self, param: str) -> TextCodec:
        if self.codec is None:
            raise RequestError(
                f"This model has no tokenizer, so it cannot read the text in {param}. Use token ids, or "
                "start it with a tokenizer.",
                param,
            )
        return self.codec
