"""How models mark their reasoning and their tool calls, by the names of the two parser settings."""

from dataclasses import dataclass

AUTO, NONE = "auto", "none"


@dataclass(frozen=True)
class ReasoningFormat:
    opener: str
    closer: str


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


_THINK = ReasoningFormat("<think>", "</think>")

REASONING_FORMATS = {
    "qwen3": _THINK,
    "qwen3_5": _THINK,
    "deepseek-r1": _THINK,
    "mistral": ReasoningFormat("[THINK]", "[/THINK]"),
}

TOOL_FORMATS = {
    "qwen3": ToolFormat("<tool_call>", "</tool_call>", padding="\n"),
    "llama3": ToolFormat(arguments_key="parameters"),
    "mistral": ToolFormat("[TOOL_CALLS]", is_list=True),
    "mistral_args": ToolFormat("[TOOL_CALLS]", name_end="[ARGS]"),
    "smollm2": ToolFormat("<tool_call>", "</tool_call>", is_list=True),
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
