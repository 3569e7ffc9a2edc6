"""Sorts the keys that were given into those that take effect, are ignored, or are errors."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, get_args

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from fmha_serve.config.keys import KEYS, OLD_NAMES, Fate
from fmha_serve.config.tree import Tree, merged, nested
from fmha_serve.core.errors import ConfigError, did_you_mean


@dataclass(frozen=True)
class Triage:
    fields: Tree
    """The keys that take effect, still to be validated."""

    ignored: tuple[str, ...]
    unserved: tuple[str, ...]
    faults: tuple[str, ...]


def fields_of(schema: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every field by its dotted key: blocks, and the fields inside them."""
    for name, field in schema.model_fields.items():
        yield prefix + name, field
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                yield from fields_of(kind, f"{prefix}{name}.")


def with_current_names(tree: Mapping[str, Any]) -> Tree:
    """The tree with each value that stands under an old name moved to the current one."""
    result = {key: dict(value) if isinstance(value, Mapping) else value for key, value in tree.items()}
    for old, current in OLD_NAMES.items():
        (old_block, old_name), (block, name) = _locate(result, old), _locate(result, current)
        if (value := old_block.pop(old_name, None)) is None:
            continue
        if str(block.get(name, value)) != str(value):
            raise ConfigError(f"{old} is an older name of {current}, and the two differ. Remove the former.")
        result = merged(result, nested(current, value))
    return result


def _locate(tree: Tree, key: str) -> tuple[Tree, str]:
    """The mapping that would hold a key, which may be an empty one, and the key's name in it."""
    block_name, _, name = key.rpartition(".")
    block = tree.get(block_name) if block_name else tree
    return (block if isinstance(block, dict) else {}), name


def triage(tree: Mapping[str, Any], schema: type[BaseModel]) -> Triage:
    fields = dict(fields_of(schema))
    known = [*fields, *KEYS]
    blocks = {key.partition(".")[0] for key in known if "." in key}
    kept: list[Tree] = []
    named: dict[Fate, list[str]] = {fate: [] for fate in Fate}
    faults = []
    for key, value in _entries(with_current_names(tree), blocks):
        if key in fields:
            # Null restores the default, except where it is a value: a block that can be turned off.
            if value is not None or type(None) in get_args(fields[key].annotation):
                kept.append(nested(key, value))
        elif key in KEYS:
            if value not in (None, [], {}) and str(value).strip().lower() not in KEYS[key].harmless:
                named[KEYS[key].fate].append(key)
        elif key not in blocks:
            faults.append(f"Unknown key {key!r}.{_suggestion(key, [*known, *blocks])}")
        elif value not in (None, {}):
            faults.append(f"{key} is {value!r}: expected a mapping of keys to values.")
    faults += map(_refusal, named[Fate.REFUSED])
    ignored, unserved = (tuple(sorted(named[fate])) for fate in (Fate.IGNORED, Fate.UNSERVED))
    return Triage(merged(*kept), ignored, unserved, tuple(faults))


def _entries(tree: Tree, blocks: set[str]) -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if key in blocks and isinstance(value, Mapping):
            yield key, {}
            yield from ((f"{key}.{name}", inner) for name, inner in value.items())
        else:
            yield key, value


def _refusal(key: str) -> str:
    harmless = f", or set it to {KEYS[key].harmless[0]}" if KEYS[key].harmless else ""
    return f"{key} asks for {KEYS[key].feature}, which fmha-serve does not support. Remove it{harmless}."


def _suggestion(key: str, known: list[str]) -> str:
    # A right name in the wrong block, often a slip of indentation, is far from its key as text.
    name = key.rpartition(".")[2]
    misplaced = [other for other in known if other.rpartition(".")[2] == name]
    return f" Did you mean {misplaced[0]!r}?" if misplaced else did_you_mean(key, known)
