"""`bench engine`, and the workloads and the report that it shares with `bench serve`."""

import json
from pathlib import Path

import numpy as np
import pytest

from fmha_serve.server.bench.report import Timing, summarize
from fmha_serve.server.bench.trace import Span, group_of, share_out
from fmha_serve.server.bench.workload import parse_workload
from fmha_serve.server.cli import main
from tests.server.process import write_config

TEXT = Path(__file__).with_name("harbour.txt")


@pytest.fixture
def command(tmp_path):
    return ["bench", "engine", str(write_config(tmp_path)), "--load_format", "dummy", "--device", "cpu"]


def bench(command, tmp_path, *workloads):
    words = [word for workload in workloads for word in ("--workload", workload)]
    assert main([*command, *words, "--json", str(tmp_path / "out.json")]) == 0
    return json.loads((tmp_path / "out.json").read_text())["workloads"]


def test_several_workloads_run_from_a_config_alone(command, tmp_path, capsys):
    rows = bench(
        command, tmp_path, "2x8/6,trace=1", "4x20/5", "3x64+8/2", "1x4/1", "4x8/3,concurrency=1,rate=200,n=2"
    )
    assert [row["output_tokens"] for row in rows] == [20, 6, 1, 24, 12]
    assert [row["computed_tokens"] for row in rows[:3]] == [4 * 24, 64 + 3 * 9, 4]
    assert [row["steps"] for row in rows] == [5, 2, 1, 4 * 3, 6]
    assert all(ms > 0 for ms in rows[-1]["trace"]["groups_ms"].values())
    assert "3x64+8/2" in capsys.readouterr().out


@pytest.mark.real_model
def test_a_schema_and_a_text_go_through_the_tokenizer(command, tmp_path, real_model):
    command += ["--tokenizer", real_model, "--set", "model_kwargs={vocab_size: 49152, eos_token_id: 2}"]
    shaped, copied = bench(command, tmp_path, "4x8/12,schema=records,share=0.5", f"2x50/4,text={TEXT}")
    assert {name: group["output_tokens"] for name, group in shaped["groups"].items()} == {
        "plain": 24,
        "schema": 24,
    }
    assert copied["prompt_tokens"] > 2 * 50


@pytest.mark.parametrize(
    ("workload", "message"),
    [
        ("fast", "not a workload"),
        ("0x8/8", "at least one request"),
        ("2x8-4/8", "from low to high"),
        ("1x250/7", "exceeds the context of 256"),
        ("999999kx1k/1", "prompt tokens"),
        ("2x8/8,concurency=2", "Did you mean 'concurrency'"),
        ("2x8/8,rate=nan", "cannot use rate=nan"),
        ("2x8/8,top_p=2", "top_p must be"),
        ("2x8/8,text=absent", "No such file"),
        (f"2x8k/8,text={TEXT}", "needs 32,768 characters"),
        ("2x8/8,schema=records", "needs a tokenizer"),
    ],
)
def test_a_bad_workload_gets_one_message(command, workload, message, capsys):
    assert main([*command, "--workload", workload]) == 2
    assert message in capsys.readouterr().err


def test_two_draws_differ_only_in_their_tokens():
    workload = parse_workload("4000x4+1-9/2-3,logprobs=1,share=0.1", {"rate": "50"})
    first, second = workload.draw(1000), workload.draw(1000)
    for one, other in zip(first, second, strict=True):
        assert (len(one.prompt), one.fields, one.arrival_s) == (
            len(other.prompt),
            other.fields,
            other.arrival_s,
        )
    assert first[0].prompt[:4] == first[1].prompt[:4] != second[0].prompt[:4]
    assert {len(each.prompt) for each in first} == set(range(5, 14))
    assert sum("logprobs" in each.fields for each in first) == 400
    gaps_s = np.diff([each.arrival_s for each in first])
    assert (gaps_s.mean(), gaps_s.std()) == pytest.approx((1 / 50, 1 / 50), rel=0.1)


def test_the_figures_of_a_known_run():
    run = [Timing("plain", 0, 1, 3, 10, 0, 10, 1.0), Timing("plain", 1, 4, 8, 30, 16, 6, 2.0)]
    row = summarize(parse_workload("2x8/8,n=2", {}), [run])
    assert (row["total_s"], row["output_tokens_per_s"], row["total_tokens_per_s"]) == (8, 2, 7)
    assert row["first_token_ms"] == pytest.approx({"p50": 2000, "p90": 2800, "p99": 2980})
    assert row["per_token_ms"]["p50"] == (500 + 2000) / 2
    assert row["acceptance_length"] == 1.5


def test_a_trace_counts_each_nanosecond_once():
    spans = [Span(20, 25, "late"), Span(0, 10, "first"), Span(2, 4, "inside"), Span(8, 15, "overlapping")]
    assert list(share_out(spans)) == [("first", 10), ("overlapping", 5), ("idle", 5), ("late", 5)]


@pytest.mark.parametrize(
    ("kernel", "group"),
    [
        ("nvjet_tst_128x256_64x4_2x1_v_bz_coopA_TNT", "matrix products"),
        ("cudnn_generated_fort_native_sdpa_sm90_flash_fprop_wgmma_f16", "attention"),
        ("attend_few_rows", "attention"),
        ("_rms_norm", "other"),
    ],
)
def test_kernels_are_grouped_by_name(kernel, group):
    assert group_of(kernel) == group
