"""Replies whose calls stand in a section of their own, as DeepSeek's, Kimi's and MiniMax's do."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fmha_serve.config.chat_formats import SectionFormat
from fmha_serve.engine.chat.reply_grammar import ReplyLayout
from fmha_serve.engine.chat.reply_parser import (
    CallPart,
    MessagePart,
    ReplyParser,
    as_json_text,
    split_undecided,
)
from fmha_serve.engine.chat.tagged_arguments import read_kimi_tags, read_minimax_tags
from fmha_serve.engine.chat.tools import TOOL_NAME


class SectionParser:
    """Takes out the section and the trailers, and has a `ReplyParser` read the rest.

    A call is given once it is whole. One that cannot be read, or names no offered tool, is content.
    So are markers that text follows, since the model only quotes those.
    """

    def __init__(self, layout: ReplyLayout) -> None:
        markup = layout.tool_format if isinstance(layout.tool_format, SectionFormat) else None
        self._layout, self._markup = layout, markup
        self._prose = ReplyParser(replace(layout, tool_format=None, tools=None) if markup else layout)
        self._trailers = layout.reasoning.trailers if layout.reasoning else ()
        self._outside = self._markers = (*([markup.opener] if markup else []), *self._trailers)
        self._undecided = ""
        self._held: list[str] = []
        """Markers, and blanks around calls: dropped if a call or the end follows, and otherwise text."""

        self._has_answered = self._follows_call = False
        self._call: list[str] | None = None
        self._is_call_cut = False
        self._num_section_calls = 0

    @property
    def num_calls(self) -> int:
        return self._num_section_calls + self._prose.num_calls

    @property
    def has_whole_calls(self) -> bool:
        return (self._num_section_calls > 0 and not self._is_call_cut) or self._prose.has_whole_calls

    def push(self, text: str, *, is_last: bool = False) -> MessagePart:
        part = MessagePart()
        text, self._undecided = self._undecided + text, ""
        while text:
            safe, undecided = split_undecided(text, self._markers)
            found = _first_of(self._markers, text)
            # One marker may be the start of another, so one within the undecided ending has to wait.
            if not found or (found.start() >= len(safe) and not is_last):
                self._take(safe, part)
                self._undecided = undecided
                break
            self._take(text[: found.start()], part)
            self._pass(found[0], part)
            text = text[found.end() :]
        if is_last:
            if not self._is_among_markers:  # There, it is one more that was cut short.
                self._take(self._undecided, part)
            self._add_prose("", part, is_last=True)
            if self._call is not None and self._markup:
                part.content += self._markup.call_opener + "".join(self._call)
                self._is_call_cut = True
        return part

    @property
    def _is_among_markers(self) -> bool:
        return self._call is None and (self._follows_call or bool(self._held))

    def _take(self, text: str, part: MessagePart) -> None:
        if self._call is not None:
            self._call.append(text)
        elif self._is_among_markers and not text.strip():
            self._held.append(text)
        else:
            self._add_prose("".join([*self._held, text]), part)
            self._held, self._follows_call = [], False

    def _pass(self, marker: str, part: MessagePart) -> None:
        markup = self._markup
        if not markup or marker in self._trailers or (self._layout.is_answer_shaped and self._has_answered):
            self._held.append(marker)
        elif marker == markup.call_opener:
            self._held.clear()
            self._call, self._markers = [], (markup.call_closer,)
        elif marker == markup.closer:
            self._held = [] if self._follows_call else [*self._held, marker]
            self._markers = self._outside
        else:
            if self._call is None:
                self._held.append(marker)
            else:
                self._close_call(markup, "".join(self._call), part)
                self._follows_call = True
            self._call, self._markers = None, (markup.call_opener, markup.closer, *self._outside)

    def _add_prose(self, text: str, part: MessagePart, *, is_last: bool = False) -> None:
        read = self._prose.push(text, is_last=is_last)
        self._has_answered |= bool(read.content.strip())
        part.reasoning += read.reasoning
        part.content += read.content
        part.calls += read.calls

    def _close_call(self, markup: SectionFormat, text: str, part: MessagePart) -> None:
        functions = self._layout.tools.functions if self._layout.tools else {}
        head = re.match(_head_pattern(markup.head), text, re.ASCII)
        arguments = None
        if head and head[1] in functions:
            arguments = _arguments(markup, text[head.end() :], functions[head[1]].get("parameters"))
        if head and arguments is not None:
            part.calls.append(CallPart(self._num_section_calls, head[1], arguments))
            self._num_section_calls += 1
        else:
            part.content += markup.call_opener + text + markup.call_closer


def _first_of(markers: Sequence[str], text: str) -> re.Match[str] | None:
    return re.search("|".join(map(re.escape, sorted(markers, key=len, reverse=True))), text)


def _head_pattern(head: str) -> str:
    holes = {"{name}": f"({TOOL_NAME.pattern})", "{number}": r"\d+"}
    pieces = re.split(r"(\{name\}|\{number\})", head.strip())
    return r"\s*" + "".join(holes.get(piece) or re.escape(piece) for piece in pieces)


def _arguments(markup: SectionFormat, text: str, schema: Any) -> str | None:
    """JSON as the model wrote it, or the value of its tags. None if they cannot be read."""
    if markup.arguments == "json":
        return text.strip().removesuffix(markup.tail.strip()).strip() or "{}"
    try:
        is_kimi = markup.arguments == "kimi_tags"
        return as_json_text(read_kimi_tags(text) if is_kimi else read_minimax_tags(text, schema))
    except (ValueError, RecursionError):
        return None


def spell_section(markup: SectionFormat, calls: Sequence[tuple[str, str]]) -> str:
    """From names and JSON arguments. The formats that have tags come with templates that spell them."""
    spelled = (
        markup.call_opener + markup.head.format(name=name, number=number) + arguments + markup.tail
        for number, (name, arguments) in enumerate(calls)
    )
    return markup.opener + markup.padding.join(call + markup.call_closer for call in spelled) + markup.closer


def with_kimi_ids(messages: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Kimi K2's template spells a call by its id alone, so that has to hold the function's name."""
    renamed: dict[object, str] = {}
    number, rewritten = 0, []
    for message in map(dict, messages):
        if "tool_calls" in message:
            message["tool_calls"] = list(map(dict, message["tool_calls"]))
        for call in message.get("tool_calls", ()):
            renamed[call.get("id")] = call["id"] = f"functions.{call['function']['name']}:{number}"
            number += 1
        if message["role"] == "tool" and message.get("tool_call_id") in renamed:
            message["tool_call_id"] = renamed[message.get("tool_call_id")]
        rewritten.append(message)
    return rewritten
