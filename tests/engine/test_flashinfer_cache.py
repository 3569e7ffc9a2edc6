"""The self-test runs each route on a thread of its own, so FlashInfer's modules are asked for at once."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from fmha_serve.engine import flashinfer_cache
from fmha_serve.engine.kernel_folder import KernelFolder
from fmha_serve.engine.kernel_source import KernelSource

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
