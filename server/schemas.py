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
from fmha_serve.engine.sampling_params import MAX_LISTED_TOKENS, SamplingParams

MAX_SEQUENCES = 1024
"""Prompts times `n`, in one request."""

MAX_CACHE_SALT_LENGTH = 256

Texts = Annotated[list[str], Field(fail_fast=True)]
TokenIds = Annotated[list[int], Field(fail_fast=True)]

# Features that are not built. Clients often send the value that asks for nothing, and that is accepted.
_INERT_VALUES: dict[str, tuple[object, ...]] = {
    "annotations": ([],),
    "early_stopping": (False,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "include_obfuscation": (False,),
    "length_penalty": (1,),
    "modalities": (["text"],),
    "priority": (0,),
    "prompt_cache_options": ({}, {"mode": "implicit"}),
    "prompt_cache_retention": ("in_memory",),
    "return_context_logits": (False,),
    "service_tier": ("auto", "default"),
    "spaces_between_special_tokens": (True, False),  # Only tokenizers written in Python ever added any.
    "store": (False,),
    "suffix": ("",),
    "top_p_min": (0,),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
    # SGLang's gateway adds these to each request that it forwards.
    "continue_final_message": (False,),
    "no_stop_trim": (False,),
    "return_hidden_states": (False,),
    "separate_reasoning": (True,),
    "stream_reasoning": (True,),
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
                if name not in cls.model_fields and f"{name}_" not in cls.model_fields:
                    break  # One unknown name is enough to refuse, and a million would be slow to report.
        return kept


def plain(value: Any) -> Any:
    """Without nulls. `model_dump` would also walk a client's schema, and fail on a deep one."""
    if isinstance(value, list):
        return [plain(each) for each in value]
    if not isinstance(value, Schema):
        return value
    return {
        field.alias or name: plain(given)
        for name, field in type(value).model_fields.items()
        if (given := getattr(value, name)) is not None and not field.exclude
    }


def one_complaint(value: Any, handler: ValidatorFunctionWrapHandler, expected: str) -> Any:
    """For a union, where pydantic would complain once about each member."""
    try:
        return handler(value)
    except SchemaError:
        raise ValueError(f"Input should be {expected}") from None


class StreamOptions(Schema):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class NamedSchema(Schema):
    name: str | None = None
    description: str | None = None
    schema_: dict[str, Any] = Field(alias="schema")
    strict: bool | None = None


class ResponseFormat(Schema):
    type: Literal["text", "json_object", "json_schema", "json", "regex"]
    json_schema: NamedSchema | None = None
    schema_: dict[str, Any] | None = Field(None, alias="schema")
    regex: str | None = None

    @model_validator(mode="after")
    def _check_fields(self) -> "ResponseFormat":
        for name, owner in {"json_schema": "json_schema", "schema_": "json", "regex": "regex"}.items():
            if (getattr(self, name) is not None) != (self.type == owner):
                raise ValueError(f"The field {name.rstrip('_')} and the type {owner} go together")
        return self


class GenerationRequest(Schema):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    echo: bool = False
    cache_salt: str = Field("", max_length=MAX_CACHE_SALT_LENGTH)

    # Labels for the client's own use, or hints that change no reply.
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    metadata: dict[str, Any] | None = None

    n: int = 1
    best_of: int | None = None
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
    detokenize: bool | None = None
    truncate_prompt_tokens: int | None = None
    response_format: ResponseFormat | None = None

    @field_validator("stop", mode="wrap")
    @classmethod
    def _check_stop(cls, value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        return one_complaint(value, handler, "a string or a list of strings")

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _count_biases_first(cls, value: Any) -> Any:
        # Pydantic would read every entry, and complain of each, before it counted them.
        if isinstance(value, dict) and len(value) > MAX_LISTED_TOKENS:
            raise ValueError(f"Input should have at most {MAX_LISTED_TOKENS} entries")
        return value

    def sampling_params(self) -> SamplingParams:
        if self.best_of not in (None, self.n):
            raise RequestError("best_of must equal n: this server does not rank choices.", "best_of")
        given = {field.name: getattr(self, field.name, None) for field in dataclasses.fields(SamplingParams)}
        given |= {"response_format": plain(self.response_format), **self._respelled()}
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
        return one_complaint(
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

    def _respelled(self) -> dict[str, Any]:
        if not self.echo:
            return {}
        # The engine scores a prompt on the way to a first token, which the reply then drops.
        return {"prompt_logprobs": self.logprobs, "max_tokens": self.max_tokens or 1}
