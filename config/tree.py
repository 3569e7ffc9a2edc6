"""Nested mappings, addressed by dotted keys."""

from collections.abc import Mapping
from typing import Any

Tree = dict[str, Any]


def nested(dotted_key: str, value: Any) -> Tree:
    """`a.b` and a value, as `{a: {b: value}}`."""
    block, dot, rest = dotted_key.partition(".")
    return {block: nested(rest, value) if dot else value}


def merged(*trees: Mapping[str, Any]) -> Tree:
    """The trees laid over one another. Mappings merge key by key; otherwise the last value wins."""
    result: Tree = {}
    for tree in trees:
        for key, value in tree.items():
            below = result.get(key)
            both_mappings = isinstance(below, Mapping) and isinstance(value, Mapping)
            result[key] = merged(result[key], value) if both_mappings else value
    return result
