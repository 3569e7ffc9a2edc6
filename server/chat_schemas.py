"""The body of a chat request."""

from typing import Annotated, Any, Literal

from pydantic import Field, ValidatorFunctionWrapHandler, field_validator, model_validator

from fmha_serve.core.errors import RequestError
from fmha_serve.engine.chat.template import ChatTemplate
from fmha_serve.engine.chat.tools import MAX_TOOLS
from fmha_serve.engine.sampling_params import MAX_LOGPROBS
from fmha_serve.server.schemas import GenerationRequest, Schema, TokenIds, one_complaint

MAX_MESSAGES = 16384
"""With their content parts and tool calls."""

MAX_DOCUMENTS = 1024


class TextPart(Schema):
    type: Literal["text"]
    text: str


class RefusalPart(Schema):
    type: Literal["refusal"]
    refusal: str


class FunctionCall(Schema):
    name: str
    arguments: str | dict[str, Any]
    parsed_arguments: Any = Field(None, exclude=True)
    """This, `index` and `parsed` come along when a client sends back what the openai package gave it."""


class ToolCall(Schema):
    id: str | None = None
    type: Literal["function"] = "function"
    function: FunctionCall
    index: int | None = Field(None, exclude=True)


class Message(Schema):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[TextPart | RefusalPart], Field(fail_fast=True)] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Annotated[list[ToolCall], Field(fail_fast=True)] | None = None
    tool_call_id: str | None = None
    parsed: Any = Field(None, exclude=True)

    @field_validator("content", mode="wrap")
    @classmethod
    def _check_content(cls, value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        return one_complaint(value, handler, "a string or a list of text parts, each with only type and text")

    @model_validator(mode="after")
    def _check_role(self) -> "Message":
        if self.role != "assistant":
            if self.content is None:
                raise ValueError(f"A {self.role} message needs content")
            if self.tool_calls or self.refusal or self.reasoning or self.reasoning_content:
                raise ValueError("Only an assistant message can have tool calls, reasoning or a refusal")
        return self


class Function(Schema):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Schema):
    type: Literal["function"] = "function"
    function: Function


Tools = Annotated[list[Tool], Field(fail_fast=True, max_length=MAX_TOOLS)]


class AllowedTools(Schema):
    mode: Literal["auto", "required"]
    tools: Tools


class AllowedToolsChoice(Schema):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class ChatRequest(GenerationRequest):
    messages: Annotated[list[Message], Field(fail_fast=True, min_length=1)]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    tools: Tools = Field([])
    tool_choice: Literal["none", "auto", "required"] | Tool | AllowedToolsChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    thinking_token_budget: int | None = None
    documents: Annotated[list[dict[str, Any]], Field(fail_fast=True, max_length=MAX_DOCUMENTS)] = Field([])
    add_generation_prompt: bool = True
    add_special_tokens: bool = False
    chat_template_kwargs: dict[str, Any] = Field({})
    prompt_token_ids: TokenIds | None = None

    @field_validator("messages", mode="before")
    @classmethod
    def _count_messages_first(cls, messages: Any) -> Any:
        # Each of them costs the event loop a few microseconds to check.
        if isinstance(messages, list):
            inner = (
                each.get(name)
                for each in messages[:MAX_MESSAGES]
                if isinstance(each, dict)
                for name in ("content", "tool_calls")
            )
            if len(messages) + sum(len(each) for each in inner if isinstance(each, list)) > MAX_MESSAGES:
                raise ValueError(f"Input should have at most {MAX_MESSAGES} messages, parts and tool calls")
        return messages

    @field_validator("tool_choice", mode="wrap")
    @classmethod
    def _check_tool_choice(cls, value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        return one_complaint(value, handler, "none, auto, required, a function or allowed_tools")

    def template_variables(self, template: ChatTemplate) -> dict[str, Any]:
        if self.reasoning_effort is None:
            return self.chat_template_kwargs
        efforts = template.reasoning_format.efforts if template.reasoning_format else {}
        if self.prompt_token_ids is None:
            if self.reasoning_effort in efforts:
                return self.chat_template_kwargs | dict(efforts[self.reasoning_effort])
            if efforts:
                raise RequestError(
                    f"This model's reasoning_effort is {' or '.join(efforts)}, not {self.reasoning_effort}. "
                    "thinking_token_budget sets any other limit.",
                    "reasoning_effort",
                )
            if template.mentions("reasoning_effort"):
                return self.chat_template_kwargs | {"reasoning_effort": self.reasoning_effort}
            if self.reasoning_effort == "none" and template.mentions("enable_thinking"):
                return self.chat_template_kwargs | {"enable_thinking": False}
        if self.reasoning_effort == "none" and template.reasoning_format is None:
            return self.chat_template_kwargs
        raise RequestError(
            f"reasoning_effort {self.reasoning_effort!r} cannot take effect through this model's chat "
            "template. Leave it out, or use thinking_token_budget.",
            "reasoning_effort",
        )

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
