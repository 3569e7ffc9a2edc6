"""Reads YAML with every scalar left as text, for the settings to convert.

So `32` and `"32"` are the same, as they are in a flag, and YAML cannot turn the revision `0123` into
83 or `off` into false.
"""

import os
import re
from pathlib import Path
from typing import Any

import yaml

from fmha_serve.config.tree import Tree
from fmha_serve.core.errors import ConfigError


class _TextLoader(yaml.SafeLoader):
    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        lines: dict[str, int] = {}
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode) or key.tag.endswith(":null"):
                raise yaml.MarkedYAMLError(problem="a key must be a name", problem_mark=key.start_mark)
            if key.value in lines:
                problem = f"duplicate key {key.value!r}, first set on line {lines[key.value]}"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            lines[key.value] = key.start_mark.line + 1
        return node


for _kind in ("bool", "int", "float", "timestamp"):
    _TextLoader.add_constructor(f"tag:yaml.org,2002:{_kind}", lambda _, node: node.value)


def parse_yaml(text: str | bytes, source: str) -> Any:
    """The value in `text`. An error names `source` and the line, but shows no text: it may hold a key."""
    try:
        return yaml.load(text, _TextLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        opened = f" ({error.context} from line {error.context_mark.line + 1})" if error.context_mark else ""
        pasted = error.problem_mark and "\N{NO-BREAK SPACE}" in (error.problem_mark.buffer or "")
        hint = " The text holds no-break spaces, which YAML does not take for spaces." if pasted else ""
        problem = error.problem or ""
        if re.search(r"\b(alias|anchor|tag)\b", problem + opened):  # PyYAML quotes the value
            problem, opened = (re.sub(r" ['\"].*['\"]", "", each) for each in (problem, opened))
            hint = " Put a value that starts with *, & or ! in quotes."
        raise ConfigError(f"{source}{line}: {problem}{opened}.{hint}") from None
    except yaml.reader.ReaderError as error:
        before = text[: error.position]
        number = 1 + (before.count(b"\n") if isinstance(before, bytes) else before.count("\n"))
        raise ConfigError(
            f"{source}, line {number}: {error.reason}. Save it as plain text in UTF-8."
        ) from None


def read_yaml_file(path: str) -> Tree:
    try:
        content = parse_yaml(Path(os.path.expanduser(path)).read_bytes(), path)
    except OSError as error:
        raise ConfigError(f"Cannot read the configuration file {path}: {error.strerror}.") from error
    if not isinstance(content, dict | None):
        raise ConfigError(f"{path} must hold a mapping, with lines such as `max_batch_size: 64`.")
    return content or {}
