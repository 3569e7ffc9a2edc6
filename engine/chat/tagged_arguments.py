"""A call's arguments as tags in place of JSON: MiniMax-M3's, which carry no types, and Kimi K3's."""

import json
import re
from collections import deque
from collections.abc import Iterator, Mapping
from reprlib import repr as brief
from typing import Any

from fmha_serve.config.chat_formats import MINIMAX_TAG
from fmha_serve.core.errors import RequestError
from fmha_serve.engine.grammar.rules import check_length, json_rule
from fmha_serve.engine.grammar.writer import ANY_TEXT, GrammarWriter

KIMI_JSON_OPENER, KIMI_JSON_CLOSER = '<|open|>json type="object"<|sep|>', "<|close|>json<|sep|>"

Schema = Mapping[str, Any]
Element = str | list[tuple[str, "Element"]]
"""What stands between two tags: text, or further elements by name."""

_KIMI_ARGUMENT = re.compile(r'\s*<\|open\|>argument key="([^"]*)" type="(\w+)"<\|sep\|>(.*)', re.DOTALL)
_NUMBER_KEYWORDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_UNENFORCED_KEYWORDS = {"pattern", "format", "prefixItems", "patternProperties", "minProperties", "allOf"}
_TYPE_NAMES = {str: "string", list: "array", dict: "object", type(None): "null"}


def read_kimi_tags(text: str) -> object:
    """Raises `ValueError`."""
    text = text.strip()
    if text.startswith(KIMI_JSON_OPENER):
        return text.removeprefix(KIMI_JSON_OPENER).removesuffix(KIMI_JSON_CLOSER).strip()
    *elements, rest = text.split("<|close|>argument<|sep|>")
    found = [match for element in elements if (match := _KIMI_ARGUMENT.fullmatch(element))]
    if rest or len(found) < len(elements):
        raise ValueError("not a row of arguments")
    return {
        key.replace("&quot;", '"').replace("&amp;", "&"): value if kind == "string" else _json_or_text(value)
        for key, kind, value in (match.groups() for match in found)
    }


def read_minimax_tags(text: str, schema: Any) -> object:
    """The schema says whether `7` is a number, and whether nothing is a list. Raises `ValueError`."""
    open_elements: list[tuple[str, str, list[tuple[str, Element]]]] = [("", "", [])]
    for piece in text.split(MINIMAX_TAG)[1:]:
        name, found, content = piece.removeprefix("<").partition(">")
        if not found or (name.startswith("/") and len(open_elements) == 1):
            raise ValueError("a stray tag")
        if name.startswith("/"):
            name, content, children = open_elements.pop()
            open_elements[-1][2].append((name, children or content))
        else:
            open_elements.append((name, content, []))
    [(_, _, arguments)] = open_elements
    return _object(arguments, list(_branches(schema, schema)), schema)


def _value(element: Element, schemas: list[Any], root: Any) -> object:
    distinct = {id(schema): schema for schema in schemas}  # or a circular anyOf would multiply them
    branches = [branch for schema in distinct.values() for branch in _branches(schema, root)]
    kinds = {branch.get("type") for branch in branches}
    if not isinstance(element, str):
        if "object" not in kinds and all(name == "item" for name, _ in element):
            return [_value(item, [each.get("items") for each in branches], root) for _, item in element]
        return _object(element, branches, root)
    if "null" in kinds and element == "null":
        return None
    if "string" in kinds:
        return element
    if not element.strip() and kinds & {"array", "object"}:
        return [] if "array" in kinds else {}
    return _json_or_text(element)


def _object(elements: list[tuple[str, Element]], branches: list[Schema], root: Any) -> dict[str, object]:
    def schemas_of(name: str) -> list[Any]:
        return [_properties(each).get(name, each.get("additionalProperties")) for each in branches]

    return {name: _value(element, schemas_of(name), root) for name, element in elements}


def _json_or_text(text: str) -> object:
    try:
        json.dumps(value := json.loads(text), allow_nan=False)
    except ValueError:
        return text
    return value


def _properties(schema: Schema) -> Schema:
    properties = schema.get("properties")
    return properties if isinstance(properties, Mapping) else {}


def _branches(schema: Any, root: Any) -> Iterator[Schema]:
    """The schema's alternatives, each with one `type` or none, and with `enum` for any `const`."""
    pending, followed = [schema], set()
    while pending:
        match each := pending.pop():
            case {"$ref": str(pointer)}:
                if pointer not in followed:
                    followed.add(pointer)
                    pending.append(_follow(pointer, root))
            case {"anyOf": [*options]} | {"oneOf": [*options]} | {"allOf": [_] as options}:
                pending += options
            case {"const": value}:
                pending.append({"enum": [value]})
            case {"enum": [*values]}:
                yield from ({"type": _TYPE_NAMES.get(type(one), "number"), "enum": [one]} for one in values)
            case {"type": [*kinds]}:
                yield from ({**each, "type": str(kind)} for kind in kinds)
            case Mapping():
                implied = "object" if "properties" in each else "array" if "items" in each else ""
                yield {**each, "type": str(each.get("type", implied))}
            case _:
                yield {"type": ""}


def _follow(pointer: str, root: Any) -> Any:
    for step in pointer.split("/")[1:]:
        root = root.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(root, Mapping) else None
    return root


def minimax_rule(writer: GrammarWriter, name: str, schema: Schema, is_strict: bool) -> str:
    """The rule for a tool's arguments. `schema` has passed as a rule for JSON."""
    if not writer.starts_with_token(MINIMAX_TAG):
        raise RequestError(
            f"Calls can be enforced only with a tokenizer in which {MINIMAX_TAG} is a token.", "tools"
        )
    return _TagRules(writer, name, schema, is_strict).write()


class _TagRules:
    """One rule for each part of a schema, written in turn, since `$ref`s may go round or on for long."""

    def __init__(self, writer: GrammarWriter, name: str, root: Schema, is_strict: bool) -> None:
        self._writer, self._tool, self._root, self._is_strict = writer, name, root, is_strict
        self._stem = f"tags_{len(writer.rules)}"
        self._tag = writer.marker(MINIMAX_TAG)
        self._names: dict[int, str] = {}
        self._pending: deque[Any] = deque()

    def write(self) -> str:
        start, length = self._name(self._root), 0
        while self._pending:
            schema = self._pending.popleft()
            rule = " | ".join(map(self._branch, _branches(schema, self._root))) or '""'
            self._writer.rules.append(f"{self._name(schema)}: {rule}")
            check_length(length := length + len(rule), "tools")
        return start

    def _name(self, schema: Any) -> str:
        if id(schema) not in self._names:
            self._names[id(schema)] = f"{self._stem}_{len(self._names)}"
            self._pending.append(schema)
        return self._names[id(schema)]

    def _branch(self, schema: Schema) -> str:
        if self._is_strict and (keywords := sorted(_UNENFORCED_KEYWORDS & schema.keys())):
            self._refuse(keywords[0])
        match schema["type"], schema.get("enum"):
            case "array" | "object", [value]:
                return self._refuse(f"the constant {brief(value)}") if self._is_strict else self._name(None)
            case _, [value]:
                return json.dumps(value if isinstance(value, str) else json.dumps(value))
            case "string", _:
                return f"/(?s:.{_repeats(schema, 'Length')})/"
            case "integer" | "number" | "boolean" | "null", _:
                kept = {key: value for key, value in schema.items() if key in {"type", *_NUMBER_KEYWORDS}}
                return json_rule(kept, "tools")
            case "array", _:
                return self._element('"<item>"', schema.get("items"), '"</item>"') + _repeats(schema, "Items")
            case "object", _ if _properties(schema) or schema.get("additionalProperties") is False:
                elements = (
                    self._element(json.dumps(f"<{key}>"), each, json.dumps(f"</{key}>"))
                    + ("" if key in schema.get("required", ()) else "?")
                    for key, each in _properties(schema).items()
                    if each is not False
                )
                return " ".join(elements) or '""'
        others = self._element(r"/<[\w.-]+>/", schema.get("additionalProperties"), r"/<\/[\w.-]+>/") + "*"
        return others if schema["type"] == "object" else f"{ANY_TEXT} | {others}"

    def _element(self, opener: str, schema: Any, closer: str) -> str:
        return f"({self._tag} {opener} {self._name(schema)} {self._tag} {closer})"

    def _refuse(self, what: str) -> str:
        raise RequestError(
            f"The tool {self._tool} cannot be enforced in this model's markup: it has {what}. "
            "Remove that, or do not set strict.",
            "tools",
        )


def _repeats(schema: Schema, unit: str) -> str:
    least, most = int(schema.get(f"min{unit}", 0)), schema.get(f"max{unit}")
    return f"{{{least},{'' if most is None else int(most)}}}"
