"""gpt-oss's chat format. A reply is a row of messages, each with a channel and perhaps a recipient:

<|channel|>analysis<|message|>Reasoning<|end|><|start|>assistant<|channel|>final<|message|>Answer
<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>{...}
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fmha_serve.core.errors import RequestError
from fmha_serve.engine.chat.reply_grammar import ReplyLayout
from fmha_serve.engine.chat.reply_parser import CallPart, MessagePart, split_undecided
from fmha_serve.engine.chat.tools import TOOL_NAME, Tool

MARKERS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>")
STOPS = ("<|return|>", "<|call|>")

MAX_CALLS_TIMES_MESSAGES = 1 << 23
"""For each call, gpt-oss's template looks through all later messages."""

Message = dict[str, Any]

_END, _BODY = "<|end|>", "<|message|>"
_NEXT = "<|end|><|start|>"
"""Both together, since an answer may well quote one of them."""

_HEADER_STARTS = ("<|channel|>", "<|start|>", "<|constrain|>", _BODY, "to=")
_MAX_HEADER_LENGTH = 512
_CHANNEL = re.compile(r"<\|channel\|>\s*(\w+)")
_RECIPIENT = re.compile(rf"\bto=(?:functions\.)?({TOOL_NAME.pattern})", re.ASCII)


class HarmonyParser:
    """Like `ReplyParser`. A message for a recipient that is no offered tool goes by its channel."""

    def __init__(self, layout: ReplyLayout) -> None:
        self._layout = layout
        self._names = layout.tools.functions if layout.tools else {}
        self._kind = "reasoning" if layout.starts_in_reasoning else "header"
        self._is_announced = False
        """The model has opened a message itself. Until then, it may be continuing one from the prompt."""

        self._undecided = ""
        self._written: set[str] = set()
        self._separator = ""
        self._is_call_whole = False
        self.num_calls = 0

    @property
    def has_whole_calls(self) -> bool:
        return self._is_call_whole

    def push(self, text: str, *, is_last: bool = False) -> MessagePart:
        part = MessagePart()
        text, self._undecided = self._undecided + text, ""
        while text:
            text = (self._in_header if self._kind == "header" else self._in_body)(text, part, is_last)
        return part

    def _in_header(self, text: str, part: MessagePart, is_last: bool) -> str:
        header, found, _ = text[:_MAX_HEADER_LENGTH].partition(_BODY)
        first = text.lstrip()
        may_be_header = self._is_announced or any(
            first.startswith(start) or start.startswith(first) for start in _HEADER_STARTS
        )
        if not may_be_header or (not found and len(text) >= _MAX_HEADER_LENGTH):
            self._begin("content")
            return text
        if not found:
            self._undecided = text  # A reply that ends here has said nothing yet.
            return ""
        recipient, channel = _RECIPIENT.search(header), _CHANNEL.search(header)
        if recipient and recipient[1] in self._names:
            part.calls.append(CallPart(self.num_calls, recipient[1]))
            self.num_calls += 1
            self._kind, self._is_call_whole = "call", False
        else:
            self._begin("reasoning" if channel and channel[1] == "analysis" else "content")
        return text[len(header) + len(_BODY) :]

    def _in_body(self, text: str, part: MessagePart, is_last: bool) -> str:
        if self._kind == "content" and self._layout.is_answer_shaped:
            self._write(text, part)
            return ""
        body, found, rest = text.partition(_NEXT)
        if not found:
            body, self._undecided = split_undecided(text, [_NEXT])
            if is_last and not self._undecided.startswith(_END):
                body = text
        self._write(body, part)
        if found:
            self._kind, self._is_announced = "header", True
        return rest

    def _begin(self, kind: str) -> None:
        self._kind, self._separator = kind, "\n" if kind in self._written else ""

    def _write(self, text: str, part: MessagePart) -> None:
        if not text:
            return
        if self._kind == "call":
            if not part.calls:
                part.calls.append(CallPart(self.num_calls - 1, None))
            part.calls[-1].arguments += text
            self._is_call_whole = text.rstrip().endswith("}") if text.strip() else self._is_call_whole
            return
        text, self._separator = self._separator + text, ""
        self._written.add(self._kind)
        if self._kind == "reasoning":
            part.reasoning += text
        else:
            part.content += text


def conversation(messages: Sequence[Message], response_format: Mapping[str, Any] | None) -> list[Message]:
    """As gpt-oss's template needs it. That reads instructions from the first message alone, and one call
    from a message, and puts each result down to the call before it. It would drop the rest in silence."""
    instructions = [each["content"] for each in messages if each["role"] in ("system", "developer")]
    instructions += _format_instructions(response_format)
    turns: list[list[Message]] = []
    for message in messages:
        if message["role"] == "tool" and turns and "tool_calls" in turns[-1][0]:
            turns[-1].append(message)
        elif message["role"] not in ("system", "developer"):
            turns.append([message])
    rewritten = [{"role": "developer", "content": "\n\n".join(instructions)}] if instructions else []
    for first, *results in turns:
        rewritten += _call_by_call(first, results) if "tool_calls" in first else [first]
    num_calls = sum("tool_calls" in message for message in rewritten)
    if num_calls * len(rewritten) > MAX_CALLS_TIMES_MESSAGES:
        raise RequestError(
            f"The conversation has {num_calls:,} tool calls among {len(rewritten):,} messages, and this "
            f"model's limit on their product is {MAX_CALLS_TIMES_MESSAGES:,}. Leave out the oldest turns.",
            "messages",
        )
    return rewritten


def described(tools: Sequence[Tool]) -> list[Tool]:
    """The template fails on a missing description, and on a choice whose default is not text."""
    functions = [{**each["function"]} for each in tools]
    for function in functions:
        function["description"] = function.get("description") or ""
        match function.get("parameters"):
            case {"properties": {**properties}, **others}:
                spelled = {name: _with_spelled_default(each) for name, each in properties.items()}
                function["parameters"] = {**others, "properties": spelled}
    return [{"type": "function", "function": function} for function in functions]


def _with_spelled_default(schema: Any) -> Any:
    match schema:
        case {"default": value} if (schema.get("enum") or schema.get("oneOf")) and not isinstance(value, str):
            return {**schema, "default": json.dumps(value, ensure_ascii=False)}
    return schema


def _format_instructions(response_format: Mapping[str, Any] | None) -> list[str]:
    """The model plans its answer as it reasons, so it is shown the schema that the grammar will enforce."""
    match response_format:
        case {"type": "json_schema", "json_schema": {"schema": schema, **options}}:
            name, note = options.get("name") or "answer", options.get("description")
        case {"type": "json", "schema": schema}:
            name, note = "answer", None
        case _:
            return []
    spelled = json.dumps(schema, ensure_ascii=False, separators=(",", ":"))
    return [f"# Response Formats\n\n## {name}\n\n" + (f"// {note}\n" if note else "") + spelled]


def _call_by_call(message: Message, results: Sequence[Message]) -> Iterator[Message]:
    calls = message["tool_calls"]
    numbers = {call["id"]: number for number, call in enumerate(calls) if "id" in call}
    answers: list[list[Message]] = [[] for _ in calls]
    for place, result in enumerate(results):
        answers[numbers.get(result.get("tool_call_id"), min(place, len(calls) - 1))].append(result)
    # The template takes either as reasoning, and refuses both together.
    thought = "\n".join(filter(None, [message.get("reasoning_content"), message["content"]]))
    for number, call in enumerate(calls):
        thinking = {"thinking": thought} if thought and not number else {}
        yield {"role": "assistant", "content": "", "tool_calls": [call], **thinking}
        yield from answers[number]
