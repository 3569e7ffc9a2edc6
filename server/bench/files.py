"""The files that the benchmarks write. Check them first: a bad path should not cost a whole run."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fmha_serve.core.errors import ConfigError


def check_plot_file(path: Path) -> None:
    if not path.parent.is_dir():
        raise ConfigError(f"--plot: the folder {path.parent} does not exist.")
    if path.is_dir():
        raise ConfigError(f"--plot: {path} is a folder. Name a file.")
    try:
        from fmha_serve.server.bench.plot import FILE_TYPES
    except ImportError as error:
        raise ConfigError(f"--plot needs matplotlib ({error}).\nFix: pip install matplotlib") from error
    if path.suffix.lower().removeprefix(".") not in FILE_TYPES:
        raise ConfigError(f"--plot {path}: end the name with .png, .svg or .pdf.")


def check_json_writable(path: Path | None) -> None:
    """Leaves earlier results as they are, in case the start fails."""
    _write(path, "", "a")


def write_json(report: Mapping[str, Any], path: Path | None) -> None:
    _write(path, json.dumps(report, indent=2) + "\n", "w")


def _write(path: Path | None, text: str, mode: str) -> None:
    if path is None:
        return
    try:
        with path.open(mode) as file:
            file.write(text)
    except OSError as error:
        raise ConfigError(f"Cannot write --json {path}: {error.strerror}.") from error
