import json
import subprocess
import sys

import pytest

from tests.config.checkpoints import run_cli, write_checkpoint


def test_check_imports_nothing_heavy(tmp_path):
    model = write_checkpoint(tmp_path)
    program = f"""
import sys
from fmha_serve.server.cli import main
assert main(["check", {model!r}]) == main(["check", {model!r}, "--sm", "107"]) == 0
heavy = {{"torch", "transformers", "triton", "flashinfer", "fastapi", "huggingface_hub"}}
assert not heavy & set(sys.modules), heavy & set(sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_the_module_exits_with_2_and_no_traceback(tmp_path):
    command = [sys.executable, "-m", "fmha_serve", "check", tmp_path / "absent"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stdout, len(result.stderr.splitlines())) == (2, "", 1)


@pytest.mark.parametrize("path", ["~no-such-user/file", "x" * 300], ids=["unknown user", "too long"])
@pytest.mark.parametrize("flag", [None, "--config", "--profile"])
def test_a_path_that_the_system_refuses_gets_a_message(flag, path, tmp_path, capsys):
    words = [write_checkpoint(tmp_path), flag, path] if flag else [path]
    assert path in run_cli(capsys, "check", *words).err


def test_flags_take_underscores_or_hyphens_and_values_stay_as_typed(tmp_path, capsys):
    words = ["--kv-cache-dtype=fp8", "--tp-size", "2", "--served-model_name", "a-b_c", "--no-telemetry"]
    outcome = run_cli(capsys, "check", write_checkpoint(tmp_path), "--sm", 90, *words)
    assert "Attention routes of a-b_c on SM90" in outcome.out
    assert "1,024 bytes per token per rank" in outcome.out


def test_the_table_shows_all_that_the_json_holds(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("TLLM_FMHA_LIBS", "flashinfer_trtllm_gen,flashinfer_xqa,native")
    words = [
        "check",
        write_checkpoint(tmp_path),
        "--sm",
        90,
        "--kv_cache_dtype",
        "fp8",
        "--tool_parser",
        "no_such_parser",
    ]
    report, table = json.loads(run_cli(capsys, *words, "--json").out), run_cli(capsys, *words).out
    assert [route["rounds_queries"] for route in report["routes"]] == [False, True]
    assert table.count("rounds queries to FP8") == 1
    assert "`fmha-serve serve` refuses" in report["warnings"][0] and report["warnings"][0] in table
    for route in report["routes"]:
        assert route["passed_over"]
        for library, reasons in route["passed_over"].items():
            assert f"not {library}: {'; '.join(reasons)}" in table


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "Name a model or a command"),
        (["check"], "required: MODEL"),
        (["chek", "MODEL"], "Did you mean 'check'"),
        (["check", "MODEL", "--max_batchsize", "1"], "Did you mean '--max_batch_size'"),
        (["check", "MODEL", "--sm", "75"], "invalid choice"),
        (["check", "MODEL", "--sm", "90", "--device", "cpu"], "Remove one of them"),
        (["check", "MODEL", "--config", "absent.yaml"], "Cannot read the configuration file"),
        (["check", "MODEL", "--set", "port"], "KEY=VALUE"),
        (["MODEL", "--max_beam_width", "2"], "beam search"),
        (["disaggregated", "-c", "x.yaml"], "`disaggregated` is not supported"),
        (["bench", "everything"], "invalid choice"),
    ],
)
def test_a_mistake_is_one_message_and_status_2(tmp_path, capsys, words, message):
    model = write_checkpoint(tmp_path)
    outcome = run_cli(capsys, *(model if word == "MODEL" else word for word in words))
    assert (outcome.status, outcome.out) == (2, "")
    assert message in outcome.err


def test_a_bad_chain_names_the_variable(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("TLLM_FMHA_LIBS", "nativ")
    outcome = run_cli(capsys, "check", write_checkpoint(tmp_path), "--sm", 90)
    assert outcome.status == 2 and "TLLM_FMHA_LIBS" in outcome.err
