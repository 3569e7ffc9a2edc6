"""Keeps Triton's kernels, launchers and driver helper in the kernel folder that is in use.

Triton's own cache cannot travel: it records absolute paths, and makes folders as it reads.
"""

import os
import platform
import shutil
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from triton import knobs
from triton.runtime import build
from triton.runtime.cache import FileCacheManager

from fmha_serve.core.errors import SetupError
from fmha_serve.engine.compiled.kernel_source import IN_USE, KernelSource

DRIVER_HELPER = "cuda_utils"


@cache
def hook_triton() -> None:
    own_manager = knobs.cache.manager_class or FileCacheManager

    def manager(key: str, **debugging: bool) -> Any:
        source = IN_USE.get()
        return own_manager(key, **debugging) if source is None or debugging else _Entry(source, key)

    knobs.cache.manager_class = manager
    # Triton's key for a launcher changes with whether the `file` command is installed.
    build.platform_key = platform.machine


class _Entry:
    """Triton's `CacheManager` for one key: a kernel's group of files, or one C extension."""

    def __init__(self, source: KernelSource, key: str) -> None:
        self._source = source
        self._key = key
        self._files: dict[str, bytes] = {}

    def get_group(self, filename: str) -> dict[str, str] | None:
        files = self._find(filename, f"the Triton kernel {Path(filename).stem}")
        return {name: str(path) for name, path in files.items()} if files else None

    def get_file(self, filename: str) -> str | None:
        module = f"Triton's C module {filename.partition('.')[0]}"
        if files := self._find(filename, module):
            return str(files[filename])
        if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
            raise SetupError([
                f"{module} has to be built, and this node has no C compiler.\n"
                "Fix: install gcc, or pass --kernel_dir with a folder that `fmha-serve warm` filled."
            ])  # fmt: skip
        return None

    def put(self, data: object, filename: str, binary: bool = True) -> str:
        """Triton reads a kernel's files only after `put_group`, so they are published together then."""
        self._files[filename] = data if isinstance(data, bytes) else str(data).encode()
        if filename.endswith(".so"):
            self.put_group(filename, {})
        return str(self._source.folder.path / self._name(filename) / filename)

    def put_group(self, filename: str, group: Mapping[str, str]) -> None:
        self._source.folder.publish(self._name(filename), self._files)

    def _find(self, filename: str, description: str) -> dict[str, Path] | None:
        files = self._source.folder.find(self._name(filename))
        self._source.admit(description, is_built=files is not None)
        return files

    def _name(self, filename: str) -> str:
        # A version of Triton has one driver helper, but newer ones put this node's paths into its key.
        return f"triton/{DRIVER_HELPER if filename.startswith(DRIVER_HELPER + '.') else self._key}"
