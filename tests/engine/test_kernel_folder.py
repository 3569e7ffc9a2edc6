import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from fmha_serve.backends.flashinfer import TrtllmGen
from fmha_serve.backends.sdpa.kernel import SdpaKernel
from fmha_serve.config.settings import Settings
from fmha_serve.core.case import Phase
from fmha_serve.core.device import describe_gpu
from fmha_serve.core.errors import SetupError
from fmha_serve.engine import startup
from fmha_serve.engine.compiled.kernel_folder import KernelFolder
from fmha_serve.engine.compiled.kernel_setup import open_kernels
from fmha_serve.engine.deployment import plan_deployment
from tests.engine.driving import start_engine
from tests.server.process import write_config


def contents(folder, entry):
    return {name: path.read_bytes() for name, path in folder.find(entry).items()}


def test_racing_publishers_leave_the_files_of_one(tmp_path):
    folder = KernelFolder(tmp_path)

    def publish(writer):
        for entry in range(30):
            folder.publish(f"kind/{entry}", dict.fromkeys("ab", bytes([writer]) * 1000))
            files = contents(folder, f"kind/{entry}")
            assert files["a"] == files["b"]

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(publish, range(6)))
    assert os.listdir(tmp_path) == ["kind"]


@pytest.mark.parametrize("name", ["a", "sha256.json"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:2])])
def test_a_damaged_entry_is_absent_until_it_is_published_again(tmp_path, name, damage):
    folder = KernelFolder(tmp_path)
    folder.publish("entry", {"a": b"first"})
    damage(tmp_path / "entry" / name)
    assert folder.find("entry") is None
    folder.publish("entry", {"a": b"second"})
    assert contents(folder, "entry") == {"a": b"second"}


@pytest.mark.parametrize(("filling", "message"), [(False, "is not a kernel folder"), (True, "Cannot write")])
def test_a_path_that_is_no_folder_is_a_setup_error(tmp_path, filling, message):
    model = write_config(tmp_path / "model")
    settings = Settings.build(model=model, kernel_dir=model / "config.json")
    with pytest.raises(SetupError, match=message):
        open_kernels(plan_deployment(settings, describe_gpu(90)), filling=filling)


def test_a_library_that_picks_cubins_by_batch_size_sees_every_size_before_ready(tmp_path, monkeypatch):
    sizes, plan = set(), SdpaKernel.plan

    def note(kernel, batch):
        if batch.phase is Phase.DECODE:
            sizes.add(batch.num_requests)
        plan(kernel, batch)

    monkeypatch.setattr(SdpaKernel, "plan", note)
    monkeypatch.setattr(startup, "TrtllmGen", type("StandIn", (TrtllmGen,), {"name": "sdpa"}))
    start_engine(write_config(tmp_path / "model"), load_format="dummy", max_batch_size=9)
    assert sizes == set(range(1, 10))
