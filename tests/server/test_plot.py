import json
import sys

import pytest
import torch

import fmha_serve.server
from fmha_serve.selector import ceiling
from fmha_serve.selector.ceiling_kernel import block_sums
from fmha_serve.server.bench.plot import draw, figure_of
from tests.config.checkpoints import run_cli

TINY = ("bench", "attention", "2x64", "1x0+32", "--heads", "4/2", "--head_size", 32, "--library", "sdpa")


def row(phase, kv_dtype, selected, **speeds):
    libraries = [
        {"library": name, "tb_per_s": speed, "tflops": 100 * speed, "rounds_queries": name == "rough"}
        for name, speed in speeds.items()
    ]
    cell = f"4/2x32, page 32: {phase}"
    return {"cell": cell, "phase": phase, "kv_dtype": kv_dtype, "selected": selected, "libraries": libraries}


def test_the_panels_show_what_the_report_holds():
    rows = [
        row("decode", "bf16", None),
        row("decode", "fp8", "native", native=2.5, rough=2.75),
        row("prefill", "fp8", "sdpa", native=4, sdpa=5),
    ]
    empty, decode, _, prefill = figure_of({"card": "X", "read_ceiling_tb_per_s": 3, "results": rows}).axes

    def bars(panel):
        return {
            each.get_label(): (each[0].get_width(), bool(each[0].get_hatch())) for each in panel.containers
        }

    assert bars(empty) == {}
    assert bars(decode) == {"native": (2.5, False), "rough": (2.75, True)}
    assert bars(prefill) == {"native": (400, False), "sdpa": (500, False)}
    assert [text.get_text() for text in (*decode.texts, *prefill.texts)] == ["◀2.50", "◀500"]
    assert [line.get_xdata()[0] for line in (*decode.lines, *prefill.lines)] == [3]


def test_the_saved_json_gives_the_same_picture(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(ceiling, "CPU_BYTES", 1 << 20)
    saved, first, again = (tmp_path / name for name in ("results.json", "first.png", "again.png"))
    assert run_cli(capsys, *TINY, "--kv_dtype", "bf16", "--json", saved, "--plot", first).status == 0
    report = json.loads(saved.read_text())
    assert report["card"] == (torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU")
    draw(report, again)
    assert first.read_bytes() == again.read_bytes()


@pytest.mark.parametrize(
    ("name", "message"), [("a.txt", "end the name with"), ("no/a.png", "does not exist")]
)
def test_a_bad_file_name_is_refused_before_measuring(tmp_path, capsys, name, message):
    outcome = run_cli(capsys, *TINY, "--plot", tmp_path / name)
    assert (outcome.status, outcome.out) == (2, "") and message in outcome.err


def test_a_missing_matplotlib_is_reported_before_measuring(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.delitem(sys.modules, "fmha_serve.server.bench.plot")
    monkeypatch.delattr(fmha_serve.server.bench, "plot")
    outcome = run_cli(capsys, *TINY, "--plot", tmp_path / "a.png")
    assert (outcome.status, outcome.out) == (2, "") and "pip install matplotlib" in outcome.err


@pytest.mark.parametrize("block_size", ceiling.BLOCK_SIZES)
def test_the_ceilings_kernel_reads_every_value(block_size):
    values = (torch.arange(3 * block_size, device="cuda" if torch.cuda.is_available() else "cpu") % 7).float()
    assert torch.equal(block_sums(values, block_size), values.view(3, -1).sum(1))
