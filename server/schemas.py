"""The bodies of OpenAI's requests, with trtllm-serve's extra fields. `SamplingParams` checks the ranges."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    Strict,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)
from pydantic import ValidationError as SchemaError

from fmha_serve.core.errors import RequestError
from fmha_serve.engine.intake import Prompt, as_prompts
from fmha_serve.engine.sampling_params import MAX_LISTED_TOKENS, MAX_LOGPROBS, SamplingParams

MAX_SEQUENCES = 1024
"""Prompts times `n`, in one request."""

MAX_MESSAGES = 16384
MAX_CACHE_SALT_LENGTH = 256

Texts = Annotated[list[str], Field(fail_fast=True)]
TokenIds = Annotated[list[int], Field(fail_fast=True)]

# Features that are not built. Clients often send the value that asks for nothing, and that is accepted.
_INERT_VALUES: dict[str, tuple[object, ...]] = {
    "best_of": (1,),
    "continuous_usage_stats": (False,),
    "echo": (False,),
    "early_stopping": (False,),
    "include_obfuscation": (False,),
    "length_penalty": (1,),
    "parallel_tool_calls": (True, False),
    "response_format": ({"type": "text"},),
    "return_context_logits": (False,),
    "store": (False,),
    "suffix": ("",),
    "tool_calls": ([],),
    "annotations": ([],),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "top_p_min": (0,),
    "use_beam_search": (False,),
    "detokenize": (True,),
}


class Schema(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_what_asks_for_nothing(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        kept = {}
        for name, value in body.items():
            if value is not None and value not in _INERT_VALUES.get(name, ()):
                kept[name] = value
                if name not in cls.model_fields:
                    break  # One unknown name is enough to refuse, and a million would be slow to report.
        return kept


def _one_complaint(value: Any, handler: ValidatorFunctionWrapHandler, expected: str) -> Any:
    """For a union, where pydantic would complain once about each member."""
    try:
        return handler(value)
    except SchemaError:
        raise ValueError(f"Input should be {expected}") from None


class StreamOptions(Schema):
    include_usage: bool = False


class GenerationRequest(Schema):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str | None = None
    cache_salt: str = Field("", max_length=MAX_CACHE_SALT_LENGTH)

    n: int = 1
    max_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[Annotated[int, Strict(False)], float] | None = None
    ignore_eos: bool | None = None
    stop: str | Texts | None = None
    stop_token_ids: TokenIds | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None

    @field_validator("stop", mode="wrap")
    @classmethod
    def _check_stop(cls, value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        return _one_complaint(value, handler, "a string or a list of strings")

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _count_biases_first(cls, value: Any) -> Any:
        # Pydantic would read every entry, and complain of each, before it counted them.
        if isinstance(value, dict) and len(value) > MAX_LISTED_TOKENS:
            raise ValueError(f"Input should have at most {MAX_LISTED_TOKENS} entries")
        return value

    def sampling_params(self) -> SamplingParams:
        given = {field.name: getattr(self, field.name, None) for field in dataclasses.fields(SamplingParams)}
        given |= self._respelled()
        return SamplingParams(**{name: value for name, value in given.items() if value is not None})

    def _respelled(self) -> dict[str, Any]:
        return {}


class CompletionRequest(GenerationRequest):
    prompt: (
        str | Texts | TokenIds | Annotated[list[TokenIds], Field(fail_fast=True, max_length=MAX_SEQUENCES)]
    )
    max_tokens: int | None = 16
    logprobs: int | None = None
    add_special_tokens: bool = True

    @field_validator("prompt", mode="wrap")
    @classmethod
    def _check_prompt(cls, value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        return _one_complaint(
            value, handler, f"a string, a list of token ids, or up to {MAX_SEQUENCES} of either"
        )

    @property
    def prompts(self) -> Sequence[Prompt]:
        prompts = as_prompts(self.prompt)
        if not 0 < len(prompts) * self.n <= MAX_SEQUENCES:
            raise RequestError(
                f"Prompts times n must be 1 to {MAX_SEQUENCES} in one request, not {len(prompts) * self.n}.",
                "prompt",
            )
        return prompts


class TextPart(Schema):
    type: Literal["text"]
    text: str


class Message(Schema):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Annotated[list[TextPart], Field(fail_fast=True)]
    name: str | None = None

    @field_validator("content", mode="wrap")
    @classmethod
    def _check_content(cls, value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        return _one_complaint(value, handler, "a string or a list of text parts")


class ChatRequest(GenerationRequest):
    messages: Annotated[list[Message], Field(fail_fast=True, min_length=1, max_length=MAX_MESSAGES)]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    add_generation_prompt: bool = True
    add_special_tokens: bool = False
    chat_template_kwargs: dict[str, Any] | None = None

    def _respelled(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        limits = {self.max_tokens, self.max_completion_tokens} - {None}
        if len(limits) > 1:
            raise RequestError("max_tokens and max_completion_tokens differ. Send only one.", "max_tokens")
        return {
            "max_tokens": next(iter(limits), None),
            "logprobs": self.top_logprobs if self.logprobs else None,
        }
