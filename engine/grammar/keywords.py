"""The keywords of a JSON schema that llguidance would get wrong, or refuses even when it is lenient."""

import re
from collections.abc import Mapping
from reprlib import repr as brief
from typing import Any

from fmha_serve.core.errors import RequestError

MAX_EXACT = 2**53 - 1
"""llguidance reads every number as a double."""

MAX_BOUND = 2**63 - 2**12
"""It builds a range from 64-bit integers."""

MIN_BOUND = 1e-30
"""Each leading zero nests its pattern deeper."""

MAX_LENGTH = 2**32 - 1

_INWARDS = {"minimum": 1, "exclusiveMinimum": 1, "maximum": -1, "exclusiveMaximum": -1}
_HOLD_DATA = {"const", "enum", "default", "example", "examples"}
_HOLD_NAMED_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}

_NOT_REGULAR = re.compile(r"(\\[bBk1-9]|\(\?<?[=!])|\\.")
"""Its group finds a word boundary, a back-reference or look-around. Other escapes are only stepped over."""


def enforceable(schema: Any, param: str, *, lenient: bool) -> Any:
    """A copy whose every instance fits `schema`. With `lenient`, it leaves out what cannot be enforced."""
    if isinstance(schema, list):
        return [enforceable(each, param, lenient=lenient) for each in schema]
    if not isinstance(schema, Mapping):
        return schema
    kept: dict[str, Any] = {}
    for keyword, value in schema.items():
        if fault := _fault_of(keyword, value, schema):
            if not lenient:
                raise RequestError(f"{param} cannot be enforced: {keyword} {brief(value)} {fault}.", param)
        elif keyword in _INWARDS and _is_extreme(value):
            if not lenient:
                kept[keyword] = _narrowed(value, _INWARDS[keyword])
        elif lenient and keyword == "pattern" and any(_NOT_REGULAR.findall(str(value))):
            continue  # otherwise llguidance says what is wrong with it
        elif keyword == "maxLength" and isinstance(value, int) and value > MAX_LENGTH:
            continue  # no output is that long
        elif keyword in _HOLD_NAMED_SCHEMAS and isinstance(value, Mapping):
            kept[keyword] = {name: enforceable(each, param, lenient=lenient) for name, each in value.items()}
        else:
            kept[keyword] = value if keyword in _HOLD_DATA else enforceable(value, param, lenient=lenient)
    return kept


def _fault_of(keyword: str, value: Any, schema: Mapping[str, Any]) -> str | None:
    match keyword, value, schema.get("required", []):
        case "const" | "enum", _, _ if _has_inexact_integer(value):
            return f"has an integer beyond {MAX_EXACT}, which would be rounded. Write it as a string"
        case "minProperties", int(), list(required) if value > len(required) + 1:
            return "could be met by repeating a name. List the properties in `required`"
    return None


def _has_inexact_integer(value: Any) -> bool:
    if isinstance(value, Mapping | list):
        return any(map(_has_inexact_integer, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, int) and abs(value) > MAX_EXACT


def _is_extreme(bound: Any) -> bool:
    return isinstance(bound, int | float) and (abs(bound) > MAX_EXACT or 0 < abs(bound) < MIN_BOUND)


def _narrowed(bound: float, inwards: int) -> float:
    """Far enough inside that no rounding takes it out again."""
    if abs(bound) < MIN_BOUND:
        return inwards * MIN_BOUND if bound * inwards > 0 else 0
    if abs(bound) > MAX_BOUND:
        return -inwards * MAX_BOUND if bound * inwards < 0 else bound
    return int(bound) + inwards * (int(abs(bound)) >> 50)
