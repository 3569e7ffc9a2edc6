"""How models mark their reasoning and their tool calls, by the names of the two parser settings."""

# ruff: noqa: RUF001 (DeepSeek's markers have full-width bars)

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

AUTO, NONE = "auto", "none"


@dataclass(frozen=True)
class ReasoningFormat:
    opener: str
    closer: str
    may_skip_opener: bool = False
    """A reply with no reasoning may start with the closer."""

    trailers: tuple[str, ...] = ()
    """Markers that may follow the answer."""

    efforts: Mapping[str, Mapping[str, object]] = field(default_factory=dict)
    """The template's variables for each `reasoning_effort` that the model has, where we know them."""


@dataclass(frozen=True)
class ToolFormat:
    """A call is `{"name": NAME, "arguments": {...}}` between the markers, unless `name_end` is set."""

    opener: str = ""
    """With none, a call can only be the whole reply."""

    closer: str = ""
    padding: str = ""
    """What the model writes inside the markers, and between two calls."""

    is_list: bool = False
    """One pair of markers holds all of the calls, as a JSON list."""

    arguments_key: str = "arguments"
    name_end: str = ""
    """A call is its bare name, this marker, and its arguments."""


@dataclass(frozen=True, kw_only=True)
class SectionFormat(ToolFormat):
    """The markers hold all calls, each of them as `call_opener`, `head`, arguments, `tail`, `call_closer`."""

    call_opener: str
    head: str
    """With `{name}`, and perhaps the call's `{number}`."""

    tail: str = ""
    call_closer: str
    arguments: Literal["json", "minimax_tags", "kimi_tags"] = "json"


MINIMAX_TAG = "]<]minimax[>["
"""A token that stands ahead of each tag in MiniMax-M3's calls."""

HARMONY = "gpt_oss"
"""Under this name the whole reply is a row of messages, which `engine/chat/harmony.py` reads."""

_THINK = ReasoningFormat("<think>", "</think>")

REASONING_FORMATS = {
    "qwen3": _THINK,
    "qwen3_5": _THINK,
    "deepseek-r1": _THINK,
    "kimi_k2": _THINK,
    "kimi_k25": _THINK,
    "mistral": ReasoningFormat("[THINK]", "[/THINK]"),
    "minimax_m3": ReasoningFormat(
        "<mm:think>", "</mm:think>", may_skip_opener=True, efforts={"none": {"thinking_mode": "disabled"}}
    ),
    "kimi_k3": ReasoningFormat(
        "<|open|>think<|sep|>",
        "<|close|>think<|sep|><|open|>response<|sep|>",
        trailers=("<|close|>response<|sep|>", "<|close|>message<|sep|>"),
        efforts={
            "none": {"thinking": False},
            "low": {"thinking_effort": "low"},
            "high": {"thinking_effort": "high"},
            "xhigh": {"thinking_effort": "max"},
            "max": {"thinking_effort": "max"},
        },
    ),
    HARMONY: ReasoningFormat(
        "<|channel|>analysis<|message|>",
        "<|end|>",
        efforts={level: {"reasoning_effort": level} for level in ("low", "medium", "high")},
    ),
}

_DEEPSEEK_SECTION = SectionFormat(
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁calls▁end｜>",
    call_opener="<｜tool▁call▁begin｜>",
    head="{name}<｜tool▁sep｜>",
    call_closer="<｜tool▁call▁end｜>",
)

TOOL_FORMATS = {
    "qwen3": ToolFormat("<tool_call>", "</tool_call>", padding="\n"),
    "llama3": ToolFormat(arguments_key="parameters"),
    "mistral": ToolFormat("[TOOL_CALLS]", is_list=True),
    "mistral_args": ToolFormat("[TOOL_CALLS]", name_end="[ARGS]"),
    "smollm2": ToolFormat("<tool_call>", "</tool_call>", is_list=True),
    "deepseek_v3": replace(
        _DEEPSEEK_SECTION, head="function<｜tool▁sep｜>{name}\n```json\n", tail="\n```", padding="\n"
    ),
    "deepseek_v31": _DEEPSEEK_SECTION,
    "kimi_k2": SectionFormat(
        "<|tool_calls_section_begin|>",
        "<|tool_calls_section_end|>",
        call_opener="<|tool_call_begin|>",
        head="functions.{name}:{number}<|tool_call_argument_begin|>",
        call_closer="<|tool_call_end|>",
    ),
    "kimi_k3": SectionFormat(
        "<|close|>response<|sep|><|open|>tools<|sep|>",
        "<|close|>tools<|sep|>",
        call_opener="<|open|>call",
        head=' tool="{name}" index="{number}"<|sep|>',
        call_closer="<|close|>call<|sep|>",
        arguments="kimi_tags",
    ),
    "minimax_m3": SectionFormat(
        f"{MINIMAX_TAG}<tool_call>",
        f"{MINIMAX_TAG}</tool_call>",
        padding="\n",
        call_opener=f"{MINIMAX_TAG}<invoke",
        head=' name="{name}">',
        call_closer=f"{MINIMAX_TAG}</invoke>",
        arguments="minimax_tags",
    ),
    HARMONY: ToolFormat("<|channel|>commentary"),
}


def unknown_parsers(tool_parser: str, reasoning_parser: str) -> list[str]:
    """trtllm-serve has more parsers. `check` takes their names, and `serve` refuses them."""
    settings = [
        ("tool_parser", tool_parser, [AUTO, NONE, *TOOL_FORMATS]),
        ("reasoning_parser", reasoning_parser, [AUTO, NONE, *REASONING_FORMATS]),
    ]
    return [
        f"{key} as {name!r} (it takes {', '.join(known)})"
        for key, name, known in settings
        if name not in known
    ]
