"""Replies as models write them, cut into pieces in every way."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fmha_serve.config.chat_formats import REASONING_FORMATS, TOOL_FORMATS
from fmha_serve.engine.chat.reply_grammar import ReplyLayout
from fmha_serve.engine.chat.reply_parser import ReplyParser
from fmha_serve.engine.chat.tools import tool_use
from fmha_serve.server.replies import parser_for
from tests.engine.chat_models import tool

TOOLS = tool_use([tool("f"), tool("g")], "auto", parallel=True)
THINK = REASONING_FORMATS["qwen3"]
TRICKY = r'{"a": "}\"{ </tool_call> \\", "b": {"c": [1]}}'


def layout(name, **differences):
    return ReplyLayout(THINK, tool_format=TOOL_FORMATS[name], tools=TOOLS, **differences)


def read(layout, pieces):
    """Reasoning, content and calls, joined as a client joins them."""
    parser, reasoning, content, calls = parser_for(layout), "", "", []
    for count, piece in enumerate(pieces, start=1):
        part = parser.push(piece, is_last=count == len(pieces))
        reasoning, content = reasoning + part.reasoning, content + part.content
        for call in part.calls:
            if call.name is not None:
                calls.append((call.name, ""))
            assert call.index == len(calls) - 1
            calls[-1] = (calls[-1][0], calls[-1][1] + call.arguments)
    return reasoning, content, calls


def qwen(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


UNCHANGED = None
CASES = [
    (ReplyLayout(THINK), "<think>\nHm.\n\nSo.\n</think>\n\nYes <think>.", "Hm.\n\nSo.", "Yes <think>.", []),
    (ReplyLayout(THINK), "\n<think>cut </thi", "cut </thi", "", []),
    (ReplyLayout(THINK), " <thin air </think>", "", UNCHANGED, []),
    (ReplyLayout(THINK, starts_in_reasoning=True), "a < b</think>c", "a < b", "c", []),
    (ReplyLayout(THINK), qwen("f", "{}"), "", UNCHANGED, []),
    (
        layout("qwen3"),
        f"<think>{qwen('g', '{}')}</think>\n\n{qwen('f', '{}')}",
        qwen("g", "{}"),
        "",
        [("f", "{}")],
    ),
    (
        layout("qwen3"),
        f"On it.\n{qwen('f', TRICKY)}\n{qwen('g', '{}')}\n",
        "",
        "On it.",
        [("f", TRICKY), ("g", "{}")],
    ),
    (layout("qwen3"), qwen("f", "{}") + "\nDone. ", "", "Done. ", [("f", "{}")]),
    (
        layout("qwen3"),
        '<tool_call>{"arguments": {"é":1}, "name": "g"}</tool_call>',
        "",
        "",
        [("g", '{"é": 1}')],
    ),
    (layout("qwen3"), '<tool_call>{"name": "g"}</tool_call>', "", "", [("g", "{}")]),
    (
        layout("qwen3"),
        '<tool_call>{"name": "f", "arguments": {}</tool_call>' + qwen("g", "{}"),
        "",
        "",
        [("f", "{}"), ("g", "{}")],
    ),
    (layout("qwen3"), '<tool_call>\n{"name": "f", "arguments": {"a": "cu', "", "", [("f", '{"a": "cu')]),
    (layout("qwen3"), 'Now <tool_call>\n{"name": "f", "argu', "", UNCHANGED, []),
    (layout("qwen3"), qwen("unknown", "{}"), "", UNCHANGED, []),
    (layout("qwen3"), "Write <tool_call> and {then} <tool_", "", UNCHANGED, []),
    (layout("qwen3", is_answer_shaped=True), '"<tool_call>{\\"name\\": \\"f\\"}"', "", UNCHANGED, []),
    (layout("llama3"), f'{{"name": "f", "parameters": {TRICKY}}}', "", "", [("f", TRICKY)]),
    (
        layout("llama3"),
        '{"type": "function", "name": "f", "parameters": {}}; {"name": "g", "parameters": {}}',
        "",
        "",
        [("f", "{}"), ("g", "{}")],
    ),
    (layout("llama3"), '{"name": "Ada", "home": {"city": "Rome"}} is her.', "", UNCHANGED, []),
    (layout("llama3"), '[1] Send {"name": "f", "parameters": {}}', "", UNCHANGED, []),
    (layout("llama3", is_answer_shaped=True), '{"name": "f"}', "", UNCHANGED, []),
    (
        layout("mistral"),
        '[TOOL_CALLS] [{"name": "f", "arguments": {"a": 1}, "id": "x"}, {"name": "g", "arguments": {}}]',
        "",
        "",
        [("f", '{"a": 1}'), ("g", "{}")],
    ),
    (
        layout("mistral_args"),
        f"Sure.[TOOL_CALLS]f[ARGS]{TRICKY}[TOOL_CALLS]g[ARGS]{{}}",
        "",
        "Sure.",
        [("f", TRICKY), ("g", "{}")],
    ),
    (layout("mistral_args"), "[TOOL_CALLS]h[ARGS]{}", "", UNCHANGED, []),
    (
        layout("smollm2"),
        '<tool_call>[\n{"name": "f", "arguments": {}},\n{"name": "g", "arguments": {}}\n]</tool_call>',
        "",
        "",
        [("f", "{}"), ("g", "{}")],
    ),
]


@pytest.mark.parametrize(("layout", "text", "reasoning", "content", "calls"), CASES)
def test_a_reply_is_split_alike_wherever_it_is_cut(layout, text, reasoning, content, calls):
    expected = (reasoning, text if content is UNCHANGED else content, calls)
    for pieces in ([text], list(text), *([text[:at], text[at:], ""] for at in range(len(text)))):
        assert read(layout, pieces) == expected, pieces


@pytest.mark.parametrize(
    ("name", "call", "markup"),
    [
        ("qwen3", '<tool_call>\n{"name": "f", "arguments": {}', "}\n</tool_call>\n<tool_call>\n"),
        ("smollm2", '<tool_call>[{"name": "f", "arguments": {}', "}]</tool_call>"),
        ("mistral_args", "[TOOL_CALLS]f[ARGS]{}", "[TOOL_CALLS]"),
    ],
)
def test_a_reply_that_ends_inside_the_markup_after_a_call_shows_none_of_it(name, call, markup):
    for length in range(len(markup) + 1):
        assert read(layout(name), [call + markup[:length]]) == ("", "", [("f", "{}")]), markup[:length]


def test_a_call_is_passed_on_before_it_ends():
    parser = ReplyParser(layout("qwen3"))
    [call] = parser.push('<tool_call>\n{"name": "f", "arguments": {"text": "Once').calls
    assert (call.name, call.arguments, parser.has_whole_calls) == ("f", '{"text": "Once', False)
    [call] = parser.push(' upon"}}').calls
    assert (call.name, call.arguments, parser.has_whole_calls) == (None, ' upon"}', True)


FRAGMENTS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "f[ARGS]"),
    *('{"name": "f", "arguments": {', '{"name": "g"}', "}}", *'{}[]<"\\ \n,fx'),
]


@settings(max_examples=400)
@given(st.sampled_from(list(TOOL_FORMATS)), st.booleans(), st.lists(st.sampled_from(FRAGMENTS), min_size=1))
def test_any_text_is_split_alike_and_is_kept_if_it_holds_nothing(name, is_answer_shaped, fragments):
    chosen, text = layout(name, is_answer_shaped=is_answer_shaped), "".join(fragments)
    _, content, calls = whole = read(chosen, [text])
    assert read(chosen, fragments) == read(chosen, [*text, ""]) == whole
    assert calls or text.lstrip().startswith("<think>") or content == text
