"""Turn JSON schemas and `response_format` into checked rules of llguidance's Lark grammars."""

import json
import re
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from reprlib import repr as brief
from typing import Any, TypeVar

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, regex_to_lark

from fmha_serve.core.errors import RequestError
from fmha_serve.engine.grammar.keywords import enforceable

MAX_GRAMMAR_LENGTH = 256 * 2**10
MAX_SCHEMA_DEPTH = 64
MAX_PROPERTIES = 512
"""In one object. Compiling takes time that grows with their square."""

GRAMMAR_FAILED = "Structured output failed: "
"""How a guide's error begins. The fault lies in the request, not in the engine."""

# A verbose error quotes the whole grammar and the output so far.
LIMITS = LLParserLimits(max_items_in_row=8 * MAX_PROPERTIES, verbose_errors=False)

# Enough for indented JSON. With no bound, a model that dislikes the schema writes blanks for ever.
_WHITESPACE = r" |\n[ \t]{0,40}"

# llguidance follows `$ref`s by recursion, at up to 500 bytes of stack for each character of a schema.
# A few thousand in a chain overflow an ordinary stack, which kills the process.
_STACK_BYTES = 2048 * MAX_GRAMMAR_LENGTH
_stack_size_lock = threading.Lock()

_PATTERN_FAULT = re.compile(r"regex parse error:\n(?:~+\n)? *(.*)\n(?s:.*?)^error: (.*)", re.MULTILINE)
"""The regex parser's message has the pattern on its second line, and the cause on its last."""

_IN_OUR_WORDS = {
    "NoExtensionBias": "no text fits it",
    "Enable 'coerce_one_of' option to approximate oneOf with anyOf": "Use anyOf, or set strict to false",
}

Result = TypeVar("Result")


def lark_grammar(start: str, *other_rules: str) -> str:
    # Forcing tokenises all text that must follow, at each step: a second for a pattern like `(a{999}){999}`.
    return "\n".join(['%llguidance {"no_forcing": true}', f"start: {start}", *other_rules])


def response_rule(response_format: Mapping[str, Any] | None) -> str | None:
    """The rule for OpenAI's or trtllm-serve's `response_format`. None where any text will do."""
    param = "response_format"
    match response_format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return checked(json_rule({"type": "object"}, param), param)
        case {"type": "json_schema", "json_schema": {"schema": Mapping() as schema, **options}}:
            return checked(json_rule(schema, param, lenient=options.get("strict") is False), param)
        case {"type": "json", "schema": Mapping() as schema}:
            return checked(json_rule(schema, param), param)
        case {"type": "regex", "regex": str(pattern)}:
            check_length(len(pattern), param)
            return checked(f"/(?:{regex_to_lark(_escape_surrogates(pattern), 'dw')})/", param)
    raise RequestError(
        "response_format must have the type text, json_object, json_schema (with json_schema.schema), "
        f"json (with schema) or regex (with regex), not {brief(response_format)}.",
        param,
    )


def json_rule(schema: Mapping[str, Any], param: str, *, lenient: bool = False) -> str:
    """Within the limits, and yet to be `checked`. `lenient` passes over keywords that llguidance lacks."""
    _check_shape(schema, param)
    schema = enforceable(schema, param, lenient=lenient)
    options = {"whitespace_pattern": _WHITESPACE, "lenient": lenient, "coerce_one_of": lenient}
    try:
        text = json.dumps({**schema, "x-guidance": options}, separators=(",", ":"), allow_nan=False)
    except (TypeError, ValueError) as error:
        raise RequestError(f"The schema in {param} is not JSON: {error}.", param) from None
    check_length(len(text), param)
    return f"%json {text}"


def check_grammar(grammar: str) -> None:
    """For a grammar that the caller wrote. It may name tokens, so only the engine can compile it."""
    check_length(len(grammar), "grammar")
    if fault := _fault_of_grammar(grammar):
        raise RequestError(f"The grammar is not valid: {summary(fault)}", "grammar")


def check_length(length: int, param: str) -> None:
    if length > MAX_GRAMMAR_LENGTH:
        raise RequestError(
            f"{param} is too large to enforce: the limit is {MAX_GRAMMAR_LENGTH} characters. Simplify it.",
            param,
        )


def on_deep_stack(compile_grammar: Callable[[], Result]) -> Result:
    """Runs it on a thread whose stack no grammar can overflow. Only the part that is used takes memory."""
    with ThreadPoolExecutor(1, "grammar") as pool:
        with _stack_size_lock:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                outcome = pool.submit(compile_grammar)
            finally:
                threading.stack_size(usual)
        return outcome.result()


def summary(fault: str) -> str:
    """llguidance's reason, without the place in a grammar that the caller never saw."""
    if found := _PATTERN_FAULT.search(fault):
        return f"the pattern {brief(found[1])} has a fault: {found[2]}"
    reason = fault.partition("\n")[0].rpartition("failed to compile JSON schema: ")[2][:300]
    for theirs, ours in _IN_OUR_WORDS.items():
        reason = reason.replace(theirs, ours)
    return reason


def _check_shape(schema: Mapping[str, Any], param: str) -> None:
    level: list[Any] = [schema]
    num_values = 0
    for _ in range(MAX_SCHEMA_DEPTH):
        deeper: list[Any] = []
        for node in level:
            num_values += len(node)
            check_length(num_values, param)
            if isinstance(node, Mapping):
                for name in ("properties", "required"):
                    if isinstance(node.get(name), Mapping | list) and len(node[name]) > MAX_PROPERTIES:
                        raise RequestError(
                            f"An object in {param} has over {MAX_PROPERTIES} properties. Split it.", param
                        )
                node = node.values()
            deeper += [value for value in node if isinstance(value, dict | list)]
        if not (level := deeper):
            return
    raise RequestError(
        f"The schema in {param} nests over {MAX_SCHEMA_DEPTH} deep. Flatten it with $ref.", param
    )


def checked(rule: str, param: str, subject: str = "") -> str:
    if fault := _fault_of(rule):
        raise RequestError(f"{subject or param} cannot be enforced: {summary(fault)}", param)
    return rule


@lru_cache(maxsize=256)
def _fault_of(rule: str) -> str:
    """Compiles the rule over single bytes and takes a first step, where some faults first show."""

    def try_out() -> str:
        matcher = LLMatcher(LLTokenizer("byte"), lark_grammar(rule), log_level=0, limits=LIMITS)
        matcher.compute_bitmask()
        return matcher.get_error()

    return on_deep_stack(try_out)


@lru_cache(maxsize=256)
def _fault_of_grammar(grammar: str) -> str:
    return on_deep_stack(lambda: LLMatcher.validate_grammar(_escape_surrogates(grammar), limits=LIMITS))


def _escape_surrogates(text: str) -> str:
    """Rust takes no lone surrogate. Escaped, it is refused as any other bad character is."""
    return text.encode(errors="backslashreplace").decode()
