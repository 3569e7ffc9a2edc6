"""The grammar of a whole chat reply: reasoning, then an answer or tool calls, in the model's own markup."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fmha_serve.config.chat_formats import ReasoningFormat, SectionFormat, ToolFormat
from fmha_serve.engine.chat.tagged_arguments import KIMI_JSON_CLOSER, KIMI_JSON_OPENER, minimax_rule
from fmha_serve.engine.chat.tools import ToolUse
from fmha_serve.engine.grammar.rules import check_length, checked, json_rule, lark_grammar
from fmha_serve.engine.grammar.writer import ANY_TEXT, GrammarWriter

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

    is_harmony: bool = False


def reply_grammar(
    layout: ReplyLayout, answer_rule: str | None, thinking_budget: int | None, added_tokens: Mapping[str, int]
) -> str | None:
    """None if nothing has to be enforced. `added_tokens` has the ids of markers that are single tokens."""
    writer = _ReplyWriter(added_tokens)
    is_budgeted = layout.reasoning is not None and thinking_budget is not None
    if not (answer_rule or is_budgeted or (layout.tools and layout.tools.needs_grammar)):
        return None
    start = (writer.harmony if layout.is_harmony else writer.reply)(layout, answer_rule, thinking_budget)
    grammar = lark_grammar(start, *writer.rules)
    check_length(len(grammar), "tools" if layout.tools else "response_format")
    return grammar


class _ReplyWriter(GrammarWriter):
    def reply(self, layout: ReplyLayout, answer_rule: str | None, budget: int | None) -> str:
        body = answer_rule
        if layout.tools and layout.tool_format and (layout.tools.needs_grammar or answer_rule):
            body = self._calls_or_answer(layout.tool_format, layout.tools, answer_rule)
        if layout.reasoning:
            return self._after_reasoning(layout, budget, body)
        assert body is not None
        return body

    def harmony(self, layout: ReplyLayout, answer_rule: str | None, budget: int | None) -> str:
        """The prompt has opened the first message. The model ends its turn with a call, so there is one."""
        following = self.marker("<|start|>assistant")
        endings = []
        if tools := layout.tools:
            kind = f'(" "? {self.marker("<|constrain|>json")} | " json")? {self.marker("<|message|>")}'
            channel = self.marker("<|channel|>commentary")
            calls = []
            for name, rule in self._argument_rules(tools).items():
                recipient = json.dumps(f" to=functions.{name}")
                calls.append(f"({channel} {recipient} | {recipient} {channel}) {kind} {rule}")
            call = self.define("call", " | ".join(calls))
            preamble = f"{channel} {self.marker('<|message|>')} {self.text_through('<|end|>')} {following}"
            endings.append(call if tools.is_required or answer_rule else f"({preamble})? {call}")
        if not (tools and tools.is_required):
            endings.append(f"{self.marker('<|channel|>final<|message|>')} {answer_rule or ANY_TEXT}")
        body = self.define("body", " | ".join(endings))
        thought = f"{self._thought('<|end|>', budget)} {following}"
        if layout.starts_in_reasoning:
            return f"{thought} {body}"
        return f"({self.marker('<|channel|>analysis<|message|>')} {thought})? {body}"

    def _thought(self, closer: str, budget: int | None) -> str:
        return self.text_through(closer) if budget is None else self.tokens_through(closer, budget)

    def _after_reasoning(self, layout: ReplyLayout, budget: int | None, body: str | None) -> str:
        assert layout.reasoning is not None
        opener, closer = layout.reasoning.opener, layout.reasoning.closer
        thought = self._thought(closer, budget)
        if body is None:
            rest = other_reply = "<[*]>*"
            if not layout.starts_in_reasoning:
                other_reply = f"<[^{self.first_token(opener)}]> <[*]>*"
        else:
            if trailers := " | ".join(map(self.marker, layout.reasoning.trailers)):
                body = f"({body}) ({trailers})?"
            other_reply = self.define("body", body)
            rest = rf"/\n{{1,2}}/? {other_reply}"
        if layout.starts_in_reasoning:
            return f"{thought} {rest}"
        if layout.reasoning.may_skip_opener and body is not None:
            other_reply = f"{self.marker(closer)} {rest} | {other_reply}"
        return f"{self.marker(opener)} {thought} {rest} | {other_reply}"

    def _calls_or_answer(self, markup: ToolFormat, tools: ToolUse, answer_rule: str | None) -> str:
        calls = self._calls_after_opener(markup, tools)
        opened = f"{self.marker(markup.opener)} {calls}"
        if tools.is_required:
            return opened
        if answer_rule:
            return f"{opened} | {answer_rule}"
        if not markup.opener:
            return rf"{opened} | /\s*[^{{\s](?s:.*)/"
        return f"{self.text_through(markup.opener)} {calls} | {self.text_without(markup.opener)}"

    def _calls_after_opener(self, markup: ToolFormat, tools: ToolUse) -> str:
        if isinstance(markup, SectionFormat):
            return self._section(markup, tools)
        name_end = self.marker(markup.name_end)
        rules = self._argument_rules(tools, None if name_end else markup.arguments_key)
        alternatives = [
            (f"{json.dumps(name)} {name_end} " if name_end else "") + rule for name, rule in rules.items()
        ]
        call = self.define("call", " | ".join(alternatives))
        opener, closer, padding = map(self.marker, (markup.opener, markup.closer, markup.padding))
        is_single = tools.is_single or not markup.opener
        if markup.is_list:
            others = "" if is_single else rf"(/,\s?/ {call})*"
            return rf"/ ?\[\s?/ {call} {others} /\s?\]/ {closer}"
        one = f"{padding} {call} {padding} {closer}"
        return one if is_single else f"{one} ({padding} {opener} {one})*"

    def _section(self, markup: SectionFormat, tools: ToolUse) -> str:
        head, tail = markup.head, markup.tail
        if markup.arguments == "kimi_tags":  # its other spelling of arguments, which can be enforced
            head, tail = head + KIMI_JSON_OPENER, KIMI_JSON_CLOSER
        before, _, after = head.partition("{name}")
        after = " /[0-9]{1,4}/ ".join(map(self.marker, after.split("{number}")))
        alternatives = []
        for name, rule in self._argument_rules(tools).items():
            if markup.arguments == "minimax_tags":
                rule = minimax_rule(self, name, _arguments_of(tools.functions[name]), tools.is_strict(name))
            alternatives.append(f"{json.dumps(name)} {after} {rule}")
        named = self.define("named", " | ".join(alternatives))
        parts = map(self.marker, (markup.call_opener + before, tail + markup.call_closer))
        padding = f"{self.marker(markup.padding)}?" if markup.padding else ""
        one = f"{padding} {f' {named} '.join(parts)}"
        return f"({one}){'' if tools.is_single else '+'} {padding} {self.marker(markup.closer)}"

    def _argument_rules(self, tools: ToolUse, key: str | None = None) -> dict[str, str]:
        """Checked JSON rules, by name. With `key`, each is an object of the name and the arguments."""
        rules, length = {}, 0
        for name, function in tools.functions.items():
            schema = _arguments_of(function)
            if key:
                # All as JSON: a literal `{"name"` would take the brace from an answer that is JSON too.
                properties = {"name": {"const": name}, key: schema}
                schema = {"type": "object", "properties": properties, "required": list(properties)}
                schema["additionalProperties"] = False
            rules[name] = json_rule(schema, "tools", lenient=not tools.is_strict(name))
            length += len(rules[name])
            check_length(length, "tools")  # for all of them, before any is compiled
        return {name: checked(rule, "tools", f"The tool {name}") for name, rule in rules.items()}


def _arguments_of(function: Mapping[str, Any]) -> dict[str, Any]:
    # Its own $id keeps a $ref pointing into the arguments' schema once that is nested.
    arguments = {"$id": "arguments", **(function.get("parameters") or _NO_ARGUMENTS)}
    arguments.pop("$schema", None)  # Older drafts would pass over that $id.
    if "$ref" not in arguments:  # llguidance takes no other keyword beside a circular one.
        arguments["type"] = "object"
    return arguments
