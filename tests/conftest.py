import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

HAS_GPU = torch.cuda.is_available()

if not HAS_GPU:
    # Triton reads this when a kernel is defined, so it must be set before any is imported.
    os.environ["TRITON_INTERPRET"] = "1"
    from tests.backends import interpreter, quick_types

    interpreter.install()
    quick_types.install()
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def default_chain(monkeypatch):
    monkeypatch.delenv("TLLM_FMHA_LIBS", raising=False)


@pytest.fixture(scope="session")
def real_model():
    """A name or folder for SmolLM2-135M-Instruct. A host with no network sets the variable."""
    return os.environ.get("FMHA_SERVE_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def published_configs():
    """Published `config.json` and trtllm-serve files, which are not ours to ship."""
    folder = Path(os.environ.get("FMHA_SERVE_TEST_CONFIGS", Path(__file__).parents[2] / "shared" / "configs"))
    if not folder.is_dir():
        pytest.skip(f"{folder} is absent")
    return folder
