import json

import pytest

from fmha_serve.server.cli import main
from tests.models.tiny_models import save_tiny_model


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    folder = tmp_path_factory.mktemp("config_only")
    save_tiny_model("llama", folder)
    for path in folder.iterdir():
        if path.name != "config.json":
            path.unlink()
    return ["bench", "engine", str(folder), "--load_format", "dummy", "--device", "cpu"]


def test_several_workloads_run_from_a_config_alone(command, tmp_path, capsys):
    workloads = ["--workload", "4x20/5", "--workload", "3x64+8/2", "--workload", "1x4/1"]
    assert main([*command, *workloads, "--json", str(tmp_path / "out.json")]) == 0
    rows = json.loads((tmp_path / "out.json").read_text())["workloads"]
    assert [row["output_tokens"] for row in rows] == [20, 6, 1]
    assert [row["computed_tokens"] for row in rows] == [4 * 24, 64 + 3 * 9, 4]
    assert "3x64+8/2" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--workload", "fast"], "not a workload"),
        (["--requests", "0"], "at least one request"),
        (["--input_len", "500", "--output_len", "13"], "exceeds the context of 512"),
    ],
)
def test_a_bad_workload_gets_one_message(command, flags, message, capsys):
    assert main([*command, *flags]) == 2
    assert message in capsys.readouterr().err
