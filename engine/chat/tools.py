"""Which calls a reply may hold: OpenAI's `tools`, `tool_choice` and `parallel_tool_calls`, checked."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from reprlib import repr as brief
from typing import Any

from fmha_serve.core.errors import RequestError

MAX_TOOLS = 512
TOOL_NAME = re.compile(r"[\w.:/-]{1,128}", re.ASCII)

Tool = Mapping[str, Any]
ToolChoice = str | Mapping[str, Any]


@dataclass(frozen=True)
class ToolUse:
    functions: Mapping[str, Mapping[str, Any]]
    """Those that may be called, by name."""

    is_required: bool
    is_single: bool
    needs_grammar: bool
    """Otherwise the model is free, and its calls are only read."""

    def is_strict(self, name: str) -> bool:
        return bool(self.functions[name].get("strict"))


def tool_use(
    tools: Sequence[Tool], choice: ToolChoice, *, parallel: bool, is_trusted: bool = True
) -> ToolUse | None:
    """None if the reply is to hold no call. A model that is not trusted has all of its calls enforced."""
    offered = _by_name(tools, "tools")
    match choice:
        case "none":
            return None
        case "auto" | "required":
            mode, allowed = choice, offered
        case {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*some]},
        }:
            allowed = _by_name(some, "tool_choice")
        case {"function": function}:
            mode, allowed, parallel = "required", _by_name([{"function": function}], "tool_choice"), False
        case _:
            raise RequestError(
                f"tool_choice must be none, auto, required, a function or allowed_tools: {brief(choice)}.",
                "tool_choice",
            )
    if missing := [name for name in allowed if name not in offered]:
        raise RequestError(f"tool_choice names {missing[0]!r}, which is not in tools.", "tool_choice")
    if not allowed:
        if mode == "required":
            raise RequestError(
                "tool_choice requires a call, and there is no tool. Send tools.", "tool_choice"
            )
        return None
    functions = {name: offered[name] for name in allowed}
    is_strict = any(function.get("strict") for function in functions.values())
    is_free = is_trusted and mode == "auto" and parallel and len(allowed) == len(offered) and not is_strict
    return ToolUse(
        functions, is_required=mode == "required", is_single=not parallel, needs_grammar=not is_free
    )


def _by_name(tools: Sequence[Tool], param: str) -> dict[str, Mapping[str, Any]]:
    if len(tools) > MAX_TOOLS:
        raise RequestError(f"{param} has {len(tools)} tools, and the limit is {MAX_TOOLS}.", param)
    functions = {}
    for tool in tools:
        match tool:
            case {"function": {"name": str(name)} as function} if TOOL_NAME.fullmatch(name):
                if name in functions:
                    raise RequestError(f"{param} has two functions named {name!r}. Rename one.", param)
                functions[name] = function
            case _:
                raise RequestError(
                    f"Each of {param} needs a function.name of 1 to 128 letters, digits or any of _.:/-",
                    param,
                )
    return functions
