import json

import pytest

from fmha_serve.core.case import BlockSparsity, Dtype, LayerKind, LayerSpec, Phase
from fmha_serve.core.device import CPU, describe_gpu, detect_device
from fmha_serve.selector import measure
from fmha_serve.selector.cells import Cell, latent_layer, random_cells
from fmha_serve.selector.costs import cache_bytes, flops
from fmha_serve.server.bench import attention as bench_attention
from fmha_serve.server.cli import main

LAYER = LayerSpec(4, 2, 16)


@pytest.mark.parametrize(
    ("text", "phase", "requests", "keys_read"),
    [
        ("2x1k", Phase.DECODE, [(1023, 1)] * 2, 2048),
        ("1x40,2x9:q4", Phase.VERIFY, [(36, 4), (5, 4), (5, 4)], 58),
        ("2x0+5,1x7+3", Phase.PREFILL, [(0, 5), (0, 5), (7, 3)], 20),
        ("3x10:shared64", Phase.DECODE, [(73, 1)] * 3, 94),
    ],
)
def test_a_cell_means_what_its_text_says(text, phase, requests, keys_read):
    cell = Cell.parse(text, LAYER, 16)
    assert (cell.phase, list(cell.requests), cell.keys_read) == (phase, requests, keys_read)


@pytest.mark.parametrize("window", [None, 1, 6, 9, 50])
def test_flops_count_the_pairs_that_are_visible(window):
    cell = Cell.parse("1x7+5,1x0+12", LayerSpec(4, 2, 16, window=window), 16)
    pairs = sum(min(position + 1, window or 99) for position in [*range(7, 12), *range(12)])
    assert flops(cell) == 4 * pairs * 4 * 16


def test_a_sparse_cell_costs_its_scores_and_its_picked_blocks():
    layer = LayerSpec(
        4, 2, 16, kind=LayerKind.SPARSE, sparsity=BlockSparsity(8, 16, 3, index_dtype=Dtype.FP8)
    )
    cell = Cell.parse("1x165,1x40", layer, 16)
    # The first request scores 10 blocks and takes two of them and 5 keys. The second has no choice.
    assert cache_bytes(cell, cell.case(Dtype.BF16, CPU)) == 160 * 8 + (37 + 40) * 2 * 2 * 16 * 2
    assert flops(cell) == 2 * 160 * 2 * 8 + 4 * (37 + 40) * 4 * 16


@pytest.mark.parametrize(("kind", "heads"), [("sparse", "4/2"), ("mla", "2/1"), ("recurrent", "2/2")])
def test_every_kind_of_layer_can_be_measured(kind, heads, tmp_path):
    flags = ["--layer", kind, "--heads", heads, "--kv_dtype", "bf16", "--json", str(tmp_path / "out.json")]
    assert main(["bench", "attention", "1x2500", "1x40+9", *flags, "--library", "sdpa"]) == 0
    for row in json.loads((tmp_path / "out.json").read_text())["results"]:
        (route,) = [result for result in row["libraries"] if result["library"] != measure.CUDNN]
        assert row["cell"].startswith(kind) and route["library"] == "sdpa"
        assert all(result["error"] < 0.01 and result["tb_per_s"] > 0 for result in row["libraries"])


@pytest.mark.parametrize(("chain", "expected"), [("", "msa_decode"), ("native", "native")])
def test_the_sparse_kernels_are_timed_once_under_the_selected_name(monkeypatch, chain, expected):
    timed = []
    monkeypatch.setenv("TLLM_FMHA_LIBS", chain)
    monkeypatch.setattr(bench_attention, "detect_device", lambda: describe_gpu(90))
    monkeypatch.setattr(measure, "measure", lambda cell, case, names: (timed.extend(names) or [], {}))
    monkeypatch.setattr(measure, "dense_time_us", lambda cell, case: None)
    assert main(["bench", "attention", "1x8k", "--layer", "sparse", "--kv_dtype", "bf16"]) == 0
    assert sorted(timed) == [expected, "sdpa"]


def test_random_cells_repeat_for_a_seed_and_reach_every_phase():
    cells = random_cells(32, seed=2)
    assert cells == random_cells(32, seed=2) != random_cells(32, seed=3)
    assert {cell.phase for cell in cells} == set(Phase)


def test_it_reports_time_bandwidth_and_error_for_the_selected_route(tmp_path, capsys):
    flags = [
        "--heads",
        "6/2",
        "--head_size",
        "48",
        "--window",
        "20",
        "--kv_dtype",
        "nvfp4",
        "--library",
        "sdpa",
    ]
    assert main(["bench", "attention", "2x100", "1x30+9", *flags, "--json", str(tmp_path / "out.json")]) == 0
    decode, prefill = json.loads((tmp_path / "out.json").read_text())["results"]
    (result,) = decode["libraries"]
    assert (decode["phase"], prefill["phase"], result["library"]) == ("decode", "prefill", "sdpa")
    assert 0 < result["error"] < 0.005
    assert result["tb_per_s"] * result["time_us"] * 1e6 == pytest.approx(2 * 20 * 2 * 2 * 48 * 4.5 / 8)
    assert f"{result['time_us']:.1f} µs" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["16x"], "not a cell"),
        (["1x8", "--json", "."], "Cannot write --json"),
        (["0x8k"], "no new token"),
        (["1x3:q4"], "too few keys"),
        (["1x8,1x0+4"], "mixes phases"),
        (["1x8", "--heads", "7/2"], "divides"),
        (["--head_size", "64"], "Name a cell"),
        (["1x8", "--layer", "mla", "--heads", "8/2"], "one KV head"),
        (["1x8", "--index_dtype", "fp8"], "--layer sparse"),
        (["--layer", "sparse", "--random", "2"], "only gqa"),
    ],
)
def test_a_bad_shape_is_one_message(words, cause, capsys):
    assert main(["bench", "attention", *words]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.gpu
def test_the_peers_of_mla_prefill_compute_the_same_attention():
    cell = Cell.parse("2x300+200", latent_layer(6), 64)
    case = cell.case(Dtype.BF16, detect_device())
    peers = measure.measure_peers(cell, case, ["flashinfer_mla"])
    assert [peer.library for peer in peers] == [measure.CUDNN, *[measure.FA3] * (case.device.sm == 90)]
    assert all(peer.error < 0.005 for peer in peers)
