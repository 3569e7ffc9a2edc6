"""The grammar of a whole chat reply: reasoning, then an answer or tool calls, in the model's own markup."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fmha_serve.config.chat_formats import ReasoningFormat, ToolFormat
from fmha_serve.core.errors import RequestError
from fmha_serve.engine.grammar_rules import check_length, checked, json_rule, lark_grammar
from fmha_serve.engine.tools import ToolUse

_ANY_TEXT = "/(?s:.*)/"
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


@dataclass(frozen=True)
class ReplyLayout:
    """What one request's replies may hold. The grammar and the parser both follow it."""

    reasoning: ReasoningFormat | None = None
    starts_in_reasoning: bool = False
    """The prompt ends with the opener."""

    tool_format: ToolFormat | None = None
    tools: ToolUse | None = None
    """Set together with `tool_format`."""

    is_answer_shaped: bool = False
    """By `response_format`. Markers inside such an answer are only its text."""


def reply_grammar(
    layout: ReplyLayout, answer_rule: str | None, thinking_budget: int | None, added_tokens: Mapping[str, int]
) -> str | None:
    """None if nothing has to be enforced. `added_tokens` has the ids of markers that are single tokens."""
    writer = _Writer(added_tokens)
    if layout.tools and layout.tool_format and (layout.tools.needs_grammar or answer_rule):
        body = writer.calls_or_answer(layout.tool_format, layout.tools, answer_rule)
    elif answer_rule:
        body = answer_rule
    elif layout.reasoning and thinking_budget is not None:
        body = None
    else:
        return None
    start = writer.after_reasoning(layout, thinking_budget, body) if layout.reasoning else body
    assert start is not None
    grammar = lark_grammar(start, *writer.rules)
    check_length(len(grammar), "tools" if layout.tools else "response_format")
    return grammar


class _Writer:
    """Its methods give expressions, and collect in `rules` the definitions that those name."""

    def __init__(self, added_tokens: Mapping[str, int]) -> None:
        self._added_tokens = added_tokens
        self.rules: list[str] = []

    def after_reasoning(self, layout: ReplyLayout, budget: int | None, body: str | None) -> str:
        assert layout.reasoning is not None
        opener, closer = layout.reasoning.opener, layout.reasoning.closer
        thought = self._text_through(closer) if budget is None else self._tokens_through(closer, budget)
        if body is None:
            rest = other_reply = "<[*]>*"
            if not layout.starts_in_reasoning:
                other_reply = f"<[^{self._token_id(opener)}]> <[*]>*"
        else:
            other_reply = self._define("body", body)
            rest = rf"/\n{{1,2}}/? {other_reply}"
        if layout.starts_in_reasoning:
            return f"{thought} {rest}"
        return f"{self._marker(opener)} {thought} {rest} | {other_reply}"

    def calls_or_answer(self, markup: ToolFormat, tools: ToolUse, answer_rule: str | None) -> str:
        calls = self._calls_after_opener(markup, tools)
        opened = f"{self._marker(markup.opener)} {calls}"
        if tools.is_required:
            return opened
        if answer_rule:
            return f"{opened} | {answer_rule}"
        if not markup.opener:
            return rf"{opened} | /\s*[^{{\s](?s:.*)/"
        return f"{self._text_through(markup.opener)} {calls} | {self._text_without(markup.opener)}"

    def _calls_after_opener(self, markup: ToolFormat, tools: ToolUse) -> str:
        rules, length = {}, 0
        for name, function in tools.functions.items():
            rules[name] = self._call_rule(markup, name, function)
            length += len(rules[name])
            check_length(length, "tools")  # for all of them, before any is compiled
        name_end = self._marker(markup.name_end)
        alternatives = [
            (f"{json.dumps(name)} {name_end} " if name_end else "")
            + checked(rule, "tools", f"The tool {name}")
            for name, rule in rules.items()
        ]
        call = self._define("call", " | ".join(alternatives))
        opener, closer, padding = map(self._marker, (markup.opener, markup.closer, markup.padding))
        is_single = tools.is_single or not markup.opener
        if markup.is_list:
            others = "" if is_single else rf"(/,\s?/ {call})*"
            return rf"/ ?\[\s?/ {call} {others} /\s?\]/ {closer}"
        one = f"{padding} {call} {padding} {closer}"
        return one if is_single else f"{one} ({padding} {opener} {one})*"

    def _call_rule(self, markup: ToolFormat, name: str, function: Mapping[str, Any]) -> str:
        # Its own $id keeps a $ref pointing into the arguments' schema once that is nested.
        arguments = {"$id": "arguments", **(function.get("parameters") or _NO_ARGUMENTS)}
        arguments.pop("$schema", None)  # Older drafts would pass over that $id.
        if "$ref" not in arguments:  # llguidance takes no other keyword beside a circular one.
            arguments["type"] = "object"
        lenient = not function.get("strict")
        if markup.name_end:
            return json_rule(arguments, "tools", lenient=lenient)
        # All of it as JSON: a literal `{"name"` would take the brace from an answer that is JSON too.
        properties = {"name": {"const": name}, markup.arguments_key: arguments}
        call = {"type": "object", "properties": properties, "required": list(properties)}
        return json_rule(call | {"additionalProperties": False}, "tools", lenient=lenient)

    def _marker(self, text: str) -> str:
        if text in self._added_tokens and text.strip():
            return f"<[{self._added_tokens[text]}]>"
        return json.dumps(text) if text else ""

    def _text_without(self, marker: str) -> str:
        if marker in self._added_tokens:
            # Text never holds the token itself. To forbid its spelling too would make masks ten times dearer.
            return _ANY_TEXT
        return self._define("TEXT", f"{_ANY_TEXT} & ~({_ANY_TEXT} {json.dumps(marker)} {_ANY_TEXT})")

    def _text_through(self, marker: str) -> str:
        if marker in self._added_tokens:
            return f"{_ANY_TEXT} {self._marker(marker)}"
        return self._define("through", f"{_ANY_TEXT} {json.dumps(marker)}", "[lazy]")

    def _tokens_through(self, marker: str, most: int) -> str:
        # End-of-sequence is among the added tokens, and must not cut the reply short here.
        ordinary = f"<[^{','.join(map(str, sorted(self._added_tokens.values())))}]>"
        return (f"{ordinary}{{0,{most}}} " if most else "") + f"<[{self._token_id(marker)}]>"

    def _token_id(self, marker: str) -> int:
        if marker not in self._added_tokens:
            raise RequestError(
                f"thinking_token_budget needs a model in which {marker} is one token. Leave it out.",
                "thinking_token_budget",
            )
        return self._added_tokens[marker]

    def _define(self, stem: str, expression: str, options: str = "") -> str:
        name = f"{stem}_{len(self.rules)}"
        self.rules.append(f"{name}{options}: {expression}")
        return name
