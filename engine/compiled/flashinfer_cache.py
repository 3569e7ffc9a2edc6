"""Keeps FlashInfer's modules, trtllm-gen's cubins and PrimTS's kernels in the kernel folder that is in use.

FlashInfer's own cache needs ninja even to load a module, and is built in place, under a lock with no
deadline. Here a module is built in a private folder, and then published.
"""

import os
import shutil
import tempfile
import threading
from collections.abc import Callable
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

from fmha_serve.core.errors import SetupError
from fmha_serve.engine.compiled.kernel_folder import can_write, scratch_folder
from fmha_serve.engine.compiled.kernel_source import IN_USE, KernelSource
from fmha_serve.selector.chain import VARIABLE

WORKSPACE_VARIABLE = "FLASHINFER_WORKSPACE_BASE"

_ONE_MODULE_AT_A_TIME = threading.RLock()
"""The self-test has a thread for each route, and a build moves FlashInfer's folder for the whole process."""


@cache
def hook_flashinfer() -> None:
    _import_flashinfer()
    from flashinfer.jit import core, cubin_loader, cute_dsl_core
    from flashinfer.jit.attention import modules

    own_build_and_load, own_get_artifact = core.JitSpecNvcc.build_and_load, cubin_loader.get_artifact

    def build_and_load(spec: Any) -> Any:
        source = IN_USE.get()
        return own_build_and_load(spec) if source is None else _load_module(source, spec)

    own_dsl_build_and_load = cute_dsl_core.JitSpecCuteDsl.build_and_load

    def dsl_build_and_load(spec: Any) -> Any:
        source = IN_USE.get()
        return own_dsl_build_and_load(spec) if source is None else _load_dsl_kernel(source, spec)

    def get_artifact(name: str, sha256: str, session: object = None) -> Any:
        source = IN_USE.get()
        if source is None:
            return own_get_artifact(name, sha256, session)
        data = cubin_loader.load_cubin(str(source.folder.path / "cubins" / name), sha256)
        if source.may_build:
            source.admit(f"the trtllm-gen file {name}", is_built=True)
            # Asked even if we have the file, since the launcher is built with headers from its folder.
            fetched = own_get_artifact(name, sha256, session)
            if fetched and not data:
                source.folder.publish_file(f"cubins/{name}", fetched)
            return fetched
        data = data or cubin_loader.load_cubin(str(cubin_loader.FLASHINFER_CUBIN_DIR / name), sha256)
        source.admit(f"the trtllm-gen file {name}", is_built=data is not None)
        return data

    core.JitSpecNvcc.build_and_load = build_and_load
    cute_dsl_core.JitSpecCuteDsl.build_and_load = dsl_build_and_load
    cubin_loader.get_artifact = modules.get_artifact = get_artifact


def _import_flashinfer() -> None:
    """It writes a log as it is imported, and generated sources later, even where it builds nothing."""
    base = Path(os.environ.get(WORKSPACE_VARIABLE, os.path.expanduser("~")))
    if not can_write(base / ".cache" / "flashinfer"):
        os.environ[WORKSPACE_VARIABLE] = str(scratch_folder())
    try:
        import_module("flashinfer")
    except Exception as error:  # it loads native code, which can fail in any way
        raise SetupError([
            f"FlashInfer is installed, but does not load: {type(error).__name__}: {error}\n"
            f"Fix: reinstall it, or serve without it, as in {VARIABLE}=-flashinfer"
        ]) from error  # fmt: skip


def _load_module(source: KernelSource, spec: Any) -> Any:
    entry, filename = f"flashinfer/{spec.name}", f"{spec.name}.so"
    description = f"the FlashInfer module {spec.name}"
    if source.may_build and (prebuilt := spec.try_load()) is not None:
        source.admit(description, is_built=True)
        source.folder.publish(entry, {filename: spec.aot_path.read_bytes()})
        return prebuilt
    library = _find_or_build(source, description, entry, filename, lambda: _build(spec))
    # FlashInfer opens these paths again, to hand the loaded library its cubins.
    spec.get_library_paths = lambda: (library,)
    return spec.load(library)


def _load_dsl_kernel(source: KernelSource, spec: Any) -> Any:
    """A kernel of the CuTe DSL, which compiles in this process. Its name holds a hash of its parameters."""

    def build() -> bytes:
        with tempfile.TemporaryDirectory(prefix="fmha-serve-") as private:
            spec.module_dir = Path(private, "module")
            spec.object_path = spec.module_dir / "kernel.o"
            spec.build()
            return bytes(spec.object_path.read_bytes())

    entry = f"flashinfer/{spec.name}"
    spec.object_path = _find_or_build(source, f"the FlashInfer kernel {spec.name}", entry, "kernel.o", build)
    return spec._load_from_disk()  # its public `load` wants FlashInfer's own cache around the file


def _find_or_build(
    source: KernelSource, description: str, entry: str, filename: str, build: Callable[[], bytes]
) -> Path:
    with _ONE_MODULE_AT_A_TIME:
        is_built = source.folder.find(entry) is not None
        source.admit(description, is_built=is_built)
        if not is_built:
            source.folder.publish(entry, {filename: build()})
    return source.folder.path / entry / filename


def _build(spec: Any) -> bytes:
    from flashinfer.jit import env

    if absent := [name for name, command in _build_tools().items() if not shutil.which(command)]:
        raise SetupError([
            f"The FlashInfer module {spec.name} has to be built, and this node lacks {' and '.join(absent)}."
            "\nFix: install what is lacking (CUDA_HOME says where nvcc is), or pass --kernel_dir with a "
            "folder that `fmha-serve warm` filled."
        ])  # fmt: skip
    with (
        tempfile.TemporaryDirectory(prefix="fmha-serve-", ignore_cleanup_errors=True) as private,
        patch.object(env, "FLASHINFER_JIT_DIR", Path(private)),
    ):
        spec.build()
        return Path(spec.jit_library_path).read_bytes()


def _build_tools() -> dict[str, str]:
    """The programs that FlashInfer's build would run."""
    from flashinfer.jit.cpp_ext import get_cuda_path

    def program(variable: str) -> str:
        return os.environ.get(variable, "").strip().partition(" ")[0]

    try:
        nvcc = program("FLASHINFER_NVCC") or f"{get_cuda_path()}/bin/nvcc"
    except (RuntimeError, OSError):  # it found no toolkit
        nvcc = ""
    return {"nvcc": nvcc, "a C++ compiler": program("CXX") or "c++", "ninja": "ninja"}
