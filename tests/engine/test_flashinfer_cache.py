"""The self-test runs each route on a thread of its own, so FlashInfer's modules are asked for at once."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

from fmha_serve.core.errors import SetupError
from fmha_serve.engine.compiled import flashinfer_cache
from fmha_serve.engine.compiled.kernel_folder import KernelFolder
from fmha_serve.engine.compiled.kernel_source import KernelSource

env = pytest.importorskip("flashinfer.jit.env")


class Spec:
    """Like FlashInfer's, it looks up its folder each time that it needs it."""

    def __init__(self, name):
        self.name, self.num_builds = name, 0

    @property
    def jit_library_path(self):
        return env.FLASHINFER_JIT_DIR / f"{self.name}.so"

    def try_load(self):
        return None

    def build(self):
        self.num_builds += 1
        self.jit_library_path.write_text(self.name)
        time.sleep(0.05)

    def load(self, library):
        return Path(library).read_text()


def test_modules_asked_for_at_once_are_each_built_once(tmp_path, monkeypatch):
    monkeypatch.setattr(flashinfer_cache, "_build_tools", dict)
    own_folder = env.FLASHINFER_JIT_DIR
    source = KernelSource(KernelFolder(tmp_path), "", may_build=True)
    specs = [Spec("prefill"), Spec("prefill"), Spec("xqa")]
    with ThreadPoolExecutor(len(specs)) as pool:
        loaded = list(pool.map(lambda spec: flashinfer_cache._load_module(source, spec), specs))
    assert loaded == ["prefill", "prefill", "xqa"]
    assert sum(spec.num_builds for spec in specs) == 2
    assert own_folder == env.FLASHINFER_JIT_DIR


def test_a_warmed_prims_ts_kernel_loads_without_its_compiler_and_another_is_missed(tmp_path, monkeypatch):
    from flashinfer.jit.cute_dsl_core import build_and_load_cute_dsl_kernel

    def load_module(path, enable_tvm_ffi):
        return SimpleNamespace(**{Path(path).read_text(): "loaded"})

    cute = SimpleNamespace(runtime=SimpleNamespace(load_module=load_module))
    monkeypatch.setitem(sys.modules, "cutlass", SimpleNamespace(cute=cute))
    monkeypatch.setitem(sys.modules, "cutlass.cute", cute)
    monkeypatch.setenv("CUTE_DSL_ARCH", "sm_100a")
    flashinfer_cache.hook_flashinfer()

    def compiler():
        return SimpleNamespace(export_to_c=lambda path, function_name: Path(path).write_text(function_name))

    def kernel(name, compiler, may_build):
        with KernelSource(KernelFolder(tmp_path), "warm it", may_build=may_build).in_use():
            return build_and_load_cute_dsl_kernel("prims_ts_mla", name, compiler, source_sha256="0")

    assert kernel("decode", compiler, may_build=True) == kernel("decode", None, may_build=False) == "loaded"
    with pytest.raises(SetupError, match=r"lacks the FlashInfer kernel prims_ts_mla\S*/verify"):
        kernel("verify", compiler, may_build=False)
