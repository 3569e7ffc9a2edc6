"""A model's chat template: conversations to prompts, and the markup that its replies will have."""

import hashlib
import inspect
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from fmha_serve.config.chat_formats import (
    AUTO,
    HARMONY,
    MINIMAX_TAG,
    NONE,
    REASONING_FORMATS,
    TOOL_FORMATS,
    SectionFormat,
    ToolFormat,
)
from fmha_serve.core.errors import RequestError
from fmha_serve.engine.chat import harmony
from fmha_serve.engine.chat.sections import spell_section, with_kimi_ids
from fmha_serve.engine.chat.tools import Tool

if TYPE_CHECKING:
    from transformers import TokenizersBackend

Conversation = Sequence[Mapping[str, Any]]

CALL_ID_LENGTH = 9
"""Mistral's templates refuse any other."""

# The first of these in a template says how its model writes calls, even if the template cannot offer tools.
_SECTION_SIGNS = {
    "<|channel|>": HARMONY,
    MINIMAX_TAG: "minimax_m3",
    "<|open|>": "kimi_k3",
    "<|tool_calls_section_begin|>": "kimi_k2",
}
# The same, for a template that has tools. We cannot read the two kinds of XML.
_TOOL_SIGNS = {
    "[ARGS]": "mistral_args",
    "[TOOL_CALLS]": "mistral",
    "<function=": None,
    "<arg_key>": None,
    "<tool_call>": "qwen3",
    '"parameters": ': "llama3",
}


class ChatTemplate:
    def __init__(
        self, tokenizer: "TokenizersBackend", tool_parser: str = AUTO, reasoning_parser: str = AUTO
    ) -> None:
        self._tokenizer = tokenizer
        templates = tokenizer.chat_template or ""
        # A checkpoint may have a second template for tools.
        self._source = "\n".join(templates.values()) if isinstance(templates, dict) else templates
        self._words = frozenset(re.findall(r"\w+", self._source))
        self._options = frozenset(inspect.signature(tokenizer.apply_chat_template).parameters)
        self.guards_control_tokens = bool(getattr(tokenizer, "sanitize_control_tokens", False))
        """The checkpoint wants those in a message read as text. Only token ids can tell them from its own."""

        self.knows_tools = self.mentions("tools") and self.mentions("tool_calls")
        tool_parser = self._tool_parser() if tool_parser == AUTO else tool_parser
        reasoning_parser = self._reasoning_parser() if reasoning_parser == AUTO else reasoning_parser
        self.is_harmony = HARMONY in (tool_parser, reasoning_parser)
        if self.is_harmony:  # its messages hold both reasoning and calls
            tool_parser, reasoning_parser = (
                NONE if name == NONE else HARMONY for name in (tool_parser, reasoning_parser)
            )
        self.tool_format = TOOL_FORMATS.get(tool_parser)
        self.reasoning_format = REASONING_FORMATS.get(reasoning_parser)

    def mentions(self, word: str) -> bool:
        return word in self._words

    @property
    def markers(self) -> set[str]:
        """What a parser must see in a reply, even if it has special tokens."""
        if self.is_harmony:
            return set(harmony.MARKERS)
        tools, reasoning = self.tool_format, self.reasoning_format
        markers = [tools.opener, tools.closer, tools.name_end] if tools else []
        if isinstance(tools, SectionFormat):
            markers += [tools.call_opener, tools.head, tools.call_closer]
        return {*markers, *((reasoning.opener, reasoning.closer) if reasoning else ())} - {""}

    def check_tool_format(self) -> None:
        if self.tool_format is None:
            raise RequestError(
                "This server cannot read this model's tool calls. Leave tools out, or start it with "
                f"--tool_parser set to one of {', '.join(TOOL_FORMATS)}.",
                "tools",
            )

    def render(
        self,
        messages: Conversation,
        *,
        tools: Sequence[Tool] = (),
        documents: Sequence[Mapping[str, str]] = (),
        add_generation_prompt: bool = True,
        variables: Mapping[str, Any] | None = None,
        response_format: Mapping[str, Any] | None = None,
        tokenize: bool = False,
    ) -> Any:
        """The prompt, as text or token ids. transformers runs the template in Jinja's sandbox."""
        if not self._source:
            raise RequestError(
                "This model has no chat template. Start it with chat_template set, or send a plain prompt.",
                "messages",
            )
        # Such a name would reach transformers as an option, and could replace the template itself.
        if options := sorted(self._options.intersection(variables or ())):
            raise RequestError(
                f"chat_template_kwargs cannot set {options[0]!r}: it takes only the template's variables.",
                "chat_template_kwargs",
            )
        if documents and not self.mentions("documents"):
            raise RequestError(
                "This model's chat template takes no documents. Put them in a message.", "documents"
            )
        plain = [self._plain(message) for message in messages]
        if response_format and self.mentions("response_format"):
            variables = {"response_format": response_format, **(variables or {})}
        if self.is_harmony:
            plain, tools = harmony.conversation(plain, response_format), harmony.described(tools)
        elif self.tool_format is TOOL_FORMATS["kimi_k2"]:
            plain = with_kimi_ids(plain)
        if not self.knows_tools:
            plain = _with_tools_as_text(
                plain, tools, self.tool_format or TOOL_FORMATS["smollm2"], self.mentions("system")
            )
            tools = ()
        try:
            return self._tokenizer.apply_chat_template(
                plain,
                tools=[dict(tool) for tool in tools] or None,
                documents=[dict(document) for document in documents] or None,
                add_generation_prompt=add_generation_prompt,
                tokenize=tokenize,
                return_dict=False,
                **(variables or {}),
            )
        except Exception as error:  # A template is a program, and may fail in any way.
            raise RequestError(f"The chat template refused these messages: {error}", "messages") from None

    def _tool_parser(self) -> str:
        if TOOL_FORMATS["deepseek_v3"].opener in self._source:
            return "deepseek_v3" if "```json" in self._source else "deepseek_v31"
        if section := next((name for sign, name in _SECTION_SIGNS.items() if sign in self._source), None):
            return section
        if not self.knows_tools:
            return "smollm2"
        return next((name for sign, name in _TOOL_SIGNS.items() if sign in self._source), None) or NONE

    def _reasoning_parser(self) -> str:
        if (name := self._tool_parser()) in (HARMONY, "kimi_k3"):  # these build their markers from parts
            return name
        formats = ((name, each) for name, each in REASONING_FORMATS.items() if name != HARMONY)
        return next((name for name, each in formats if each.closer in self._source), NONE)

    def _plain(self, message: Mapping[str, Any]) -> dict[str, Any]:
        """OpenAI's other spellings of a message, in the form that every template knows."""
        plain = {name: value for name, value in message.items() if value is not None and value != []}
        plain["content"] = text_of(message)
        if plain["role"] == "developer" and not self.mentions("developer"):
            plain["role"] = "system"
        if thought := plain.pop("reasoning", None):
            plain.setdefault("reasoning_content", thought)
        if "tool_calls" in plain:
            plain["tool_calls"] = [_plain_call(call) for call in plain["tool_calls"]]
        if self.tool_format and self.tool_format.opener == "[TOOL_CALLS]":
            for call in plain.get("tool_calls", ()):
                call["id"] = _short_id(call.get("id", ""))
            if "tool_call_id" in plain:
                plain["tool_call_id"] = _short_id(plain["tool_call_id"])
        return plain


def _short_id(call_id: str) -> str:
    """A conversation may have begun with another model, whose ids are longer."""
    if len(call_id) == CALL_ID_LENGTH:
        return call_id
    return hashlib.sha256(ascii(call_id).encode()).hexdigest()[:CALL_ID_LENGTH]


def text_of(message: Mapping[str, Any]) -> str:
    content = message.get("content") or ""
    text = content if isinstance(content, str) else "\n".join(part[part["type"]] for part in content)
    return "\n".join(filter(None, [text, message.get("refusal")]))


def _plain_call(call: Mapping[str, Any]) -> dict[str, Any]:
    """OpenAI sends the arguments as JSON text, and templates expect the object."""
    name, arguments = call["function"]["name"], call["function"]["arguments"]
    if isinstance(arguments, str):
        # A model may have written broken JSON, and the conversation must be able to go on.
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments or "{}")
    return {**call, "function": {"name": name, "arguments": arguments}}


def _with_tools_as_text(
    messages: list[dict[str, Any]], tools: Sequence[Tool], markup: ToolFormat, takes_system: bool
) -> list[dict[str, Any]]:
    """For a template that would drop tools, calls and their results: the same, as ordinary turns."""
    turns: list[list[dict[str, Any]]] = []
    for message in messages:
        if turns and message["role"] == turns[-1][0]["role"] == "tool":
            turns[-1].append(message)
        else:
            turns.append([message])
    rewritten = [_as_text(turn, markup) for turn in turns]
    if not tools:
        return rewritten
    example = _spell_calls([{"name": "tool_name", "arguments": {"argument": "value"}}], markup)
    offer = (
        f"You have access to the following tools:\n<tools>{_json(list(tools))}</tools>\n\n"
        f"To call a tool, reply in exactly this format, with no other text:\n{example}"
    )
    if rewritten and rewritten[0]["role"] in ("system", "developer"):
        return [rewritten[0] | {"content": f"{rewritten[0]['content']}\n\n{offer}"}, *rewritten[1:]]
    if rewritten and not takes_system:
        return [rewritten[0] | {"content": f"{offer}\n\n{rewritten[0]['content']}"}, *rewritten[1:]]
    return [{"role": "system", "content": offer}, *rewritten]


def _as_text(turn: list[dict[str, Any]], markup: ToolFormat) -> dict[str, Any]:
    message = dict(turn[0])
    if message["role"] == "tool":
        results = (f"<tool_response>\n{each['content']}\n</tool_response>" for each in turn)
        return {"role": "user", "content": "\n".join(results)}
    if calls := message.pop("tool_calls", None):
        spelled = _spell_calls([call["function"] for call in calls], markup)
        message["content"] = f"{message['content']}\n{spelled}" if message["content"] else spelled
    return message


def _spell_calls(functions: Sequence[Mapping[str, Any]], markup: ToolFormat) -> str:
    if isinstance(markup, SectionFormat):
        return spell_section(markup, [(each["name"], _json(each["arguments"])) for each in functions])
    calls = [
        f"{each['name']}{markup.name_end}{_json(each['arguments'])}"
        if markup.name_end
        else _json({"name": each["name"], markup.arguments_key: each["arguments"]})
        for each in functions
    ]
    blocks = [f"[{', '.join(calls)}]"] if markup.is_list else calls
    return markup.padding.join(markup.padding.join([markup.opener, block, markup.closer]) for block in blocks)


def _json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except RecursionError:
        raise RequestError("A tool or a call's arguments nest too deep. Flatten them.", "tools") from None
