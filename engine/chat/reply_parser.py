"""Splits a chat reply into reasoning, content and tool calls, as its text arrives.

However the text is cut into pieces, the parts add up to the same message. Text that only looks like
the start of a call is given back as content.
"""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from fmha_serve.config.chat_formats import ReasoningFormat, ToolFormat
from fmha_serve.engine.chat.reply_grammar import ReplyLayout
from fmha_serve.engine.chat.tools import TOOL_NAME

_CALL_HEAD = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"]*)"\s*,\s*"(?:arguments|parameters)"\s*:\s*'
)
_STRUCTURE = re.compile(r'[{}"\\<]')
_SEPARATORS = " \t\r\n[],;"


@dataclass(slots=True)
class CallPart:
    index: int
    name: str | None
    """Only in a call's first part."""

    arguments: str = ""


@dataclass(slots=True)
class MessagePart:
    reasoning: str = ""
    content: str = ""
    calls: list[CallPart] = field(default_factory=list)


class ReplyParser:
    """Each state is a method that takes text, and gives back what is left for the next state."""

    def __init__(self, layout: ReplyLayout) -> None:
        self._layout = layout
        self._thinking = layout.reasoning or ReasoningFormat("", "")
        self._markup = layout.tool_format or ToolFormat()
        self._names = layout.tools.functions if layout.tools else {}
        self._state: Callable[[str], str] = self._at_start if layout.reasoning else self._at_answer
        if layout.starts_in_reasoning:
            self._state = self._at_reasoning
        self._part = MessagePart()
        self._is_last = False
        self._undecided = ""
        """What may be the start of a marker. It is read again with the next text."""

        self._held: list[str] = []
        """Blanks and markup: dropped if a marker or a call follows, and otherwise text."""

        self._object: list[str] = []
        self._depth = 0
        self._in_string = self._is_escaped = self._has_opened_call = False
        self._follows_call = False
        self.num_calls = 0

    @property
    def has_whole_calls(self) -> bool:
        return self.num_calls > 0 and self._state != self._in_arguments

    def push(self, text: str, *, is_last: bool = False) -> MessagePart:
        self._part = part = MessagePart()
        self._is_last = is_last
        text, self._undecided = self._undecided + text, ""
        while text:
            text = self._state(text)
        if is_last:
            if self._state == self._in_reasoning:
                part.reasoning += self._release()
            elif self._object or not self._follows_call:
                part.content += self._release() + "".join(self._object)
        return part

    def _at_start(self, text: str) -> str:
        if not (text := self._hold_leading(text)) or self._awaits(self._thinking.opener, text):
            return ""
        if self._thinking.may_skip_opener:
            if self._awaits(self._thinking.closer, text):
                return ""
            if text.startswith(self._thinking.closer):
                return self._enter(self._in_reasoning, text)
        if text.startswith(self._thinking.opener):
            self._held.clear()
            return self._enter(self._at_reasoning, text.removeprefix(self._thinking.opener))
        return self._enter(self._at_answer, self._release() + text)

    def _at_reasoning(self, text: str) -> str:
        return self._enter(self._in_reasoning, text) if (text := text.lstrip()) else ""

    def _in_reasoning(self, text: str) -> str:
        thought, rest = self._text_before(self._thinking.closer, text)
        self._part.reasoning += thought
        if rest is None:
            return ""
        self._held.clear()
        return self._enter(self._after_reasoning, rest)

    def _after_reasoning(self, text: str) -> str:
        return self._enter(self._at_answer, text) if (text := text.lstrip("\n")) else ""

    def _at_answer(self, text: str) -> str:
        opener = self._markup.opener
        if not self._names:
            return self._enter(self._in_content, text)
        if not opener:
            return self._enter(self._between_calls, text)
        if self._layout.is_answer_shaped and not text.startswith(opener):
            return "" if self._awaits(opener, text) else self._enter(self._in_content, text)
        return self._enter(self._before_call, text)

    def _in_content(self, text: str) -> str:
        self._part.content += text
        return ""

    def _before_call(self, text: str) -> str:
        content, rest = self._text_before(self._markup.opener, text)
        if content:
            self._part.content += content
            self._follows_call = False
        if rest is None:
            return ""
        self._held.append(self._markup.opener)
        return self._enter(self._between_calls, rest)

    def _between_calls(self, text: str) -> str:
        markup = self._markup
        for marker in filter(None, (markup.opener, markup.closer)):
            if text.startswith(marker):
                self._held.append(marker)
                return text.removeprefix(marker)
            if self._awaits(marker, text):
                return ""
            if self._follows_call and marker.startswith(text):  # The reply was cut short inside it.
                return ""
        # With no marker and no call so far, a bracket is the start of an answer.
        if text[0].isspace() or (text[0] in _SEPARATORS and (markup.opener or self._follows_call)):
            self._held.append(text[0])
            return text[1:]
        if not markup.name_end and text[0] == "{":
            self._depth, self._has_opened_call = 0, False
            return self._enter(self._in_object, text)
        if markup.name_end and (name := TOOL_NAME.match(text)):
            if text.startswith(markup.name_end, name.end()) and name[0] in self._names:
                self._open_call(name[0])
                self._depth = 1  # as if inside an object that names the call
                return self._enter(self._in_arguments, text[name.end() + len(markup.name_end) :])
            if self._awaits(markup.name_end, text[name.end() :]):
                self._undecided = text
                return ""
        if self._follows_call:
            self._held.clear()
        return self._give_up(text)

    def _in_object(self, text: str) -> str:
        """In a call's JSON, outside the arguments that are being passed on."""
        end = self._scan(text, until=(0,) if self._has_opened_call else (0, 2))
        if not self._has_opened_call:
            self._object.append(text[:end])
        if end is None:
            return ""
        if self._depth == 2 and not self._has_opened_call:
            head = _CALL_HEAD.fullmatch("".join(self._object)[:-1])
            if head and head[1] in self._names:
                self._open_call(head[1], "{")
                return self._enter(self._in_arguments, text[end:])
            return self._enter(self._in_other_object, text[end:])
        return self._close_object(text[end:])

    def _in_other_object(self, text: str) -> str:
        """Its keys come in another order, so it can be judged only once it is whole."""
        end = self._scan(text, until=(0,))
        self._object.append(text[:end])
        return "" if end is None else self._close_object(text[end:])

    def _in_arguments(self, text: str) -> str:
        end = self._scan(text, until=(1,))
        if not self._part.calls:
            self._part.calls.append(CallPart(self.num_calls - 1, None))
        self._part.calls[-1].arguments += text[:end]
        if end is None:
            return ""
        is_over = self._markup.name_end or self._depth == 0
        return self._enter(self._between_calls if is_over else self._in_object, text[end:])

    def _close_object(self, rest: str) -> str:
        if not self._has_opened_call:
            match _loaded("".join(self._object)):
                case {"name": str(name), **others} if name in self._names and (
                    others.keys() & {"arguments", "parameters"} or not self._layout.is_answer_shaped
                ):
                    arguments = others.get("arguments", others.get("parameters")) or {}
                    self._open_call(name, as_json_text(arguments))
                case _:
                    return self._give_up(rest)
        return self._enter(self._between_calls, rest)

    def _open_call(self, name: str, arguments: str = "") -> None:
        self._part.calls.append(CallPart(self.num_calls, name, arguments))
        self.num_calls += 1
        self._has_opened_call = self._follows_call = True
        self._held.clear()
        self._object.clear()

    def _give_up(self, text: str) -> str:
        self._part.content += self._release() + "".join(self._object)
        self._object.clear()
        self._follows_call = False
        return self._enter(self._before_call if self._markup.opener else self._in_content, text)

    def _scan(self, text: str, until: tuple[int, ...]) -> int | None:
        """Follows JSON's nesting, and gives the place after the brace that reaches one of these depths."""
        position = 1 if self._is_escaped else 0
        self._is_escaped = False
        while found := _STRUCTURE.search(text, position):
            character, position = found[0], found.end()
            if character == '"':
                self._in_string = not self._in_string
            elif self._in_string:
                if character == "\\":
                    position += 1
                    self._is_escaped = position > len(text)
            elif character == "<":  # The model closes its marker with a brace missing.
                self._depth = 0
                return found.start()
            elif character != "\\":
                self._depth += 1 if character == "{" else -1
                if self._depth in until or self._depth == 0:
                    return position
        return None

    def _text_before(self, marker: str, text: str) -> tuple[str, str | None]:
        """The text that is safe to pass on, and what follows the marker if that has come."""
        before, found, rest = text.partition(marker)
        if not found and not self._is_last:
            before, self._undecided = split_undecided(text, [marker])
        safe = before.rstrip()
        blanks = before[len(safe) :]
        if safe and self._held:
            safe = self._release() + safe
        if blanks:
            self._held.append(blanks)
        return safe, rest if found else None

    def _awaits(self, marker: str, text: str) -> bool:
        """Keeps text that more text may turn into the marker."""
        may_grow = not self._is_last and len(text) < len(marker) and marker.startswith(text)
        if may_grow:
            self._undecided = text
        return may_grow

    def _hold_leading(self, text: str) -> str:
        rest = text.lstrip()
        self._held.append(text[: len(text) - len(rest)])
        return rest

    def _release(self) -> str:
        held = "".join(self._held)
        self._held.clear()
        return held

    def _enter(self, state: Callable[[str], str], text: str) -> str:
        self._state = state
        return text


def split_undecided(text: str, markers: Sequence[str]) -> tuple[str, str]:
    """Splits off the longest ending that more text may turn into one of the markers."""
    start = len(text)
    for marker in markers:
        at = text.find(marker[0], max(0, len(text) + 1 - len(marker)))
        while 0 <= at < start and not marker.startswith(text[at:]):
            at = text.find(marker[0], at + 1)
        start = min(start, at) if at >= 0 else start
    return text[:start], text[start:]


def _loaded(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def as_json_text(arguments: object) -> str:
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return text.encode(errors="backslashreplace").decode()  # JSON can spell a lone surrogate.
