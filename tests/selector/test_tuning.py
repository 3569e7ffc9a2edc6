"""`fmha-serve tune`. The libraries really run, but the tests of orders dictate their times."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fmha_serve import LLM
from fmha_serve.backends.sdpa import Sdpa
from fmha_serve.config.settings import Settings
from fmha_serve.core.batch import BatchLimits
from fmha_serve.core.case import AttentionCase, BlockSparsity, Dtype, LayerKind, LayerSpec, Phase
from fmha_serve.core.device import describe_gpu
from fmha_serve.engine.deployment import plan_deployment
from fmha_serve.selector import tuning
from fmha_serve.selector.chain import Chain
from fmha_serve.selector.measure import Measurement, measure
from fmha_serve.selector.profile import CaseKey, read_profile
from tests.config.checkpoints import run_cli, write_checkpoint
from tests.selector.routing import FA2, FA3, LLAMA, XQA, served_by
from tests.selector.test_profile import FORMAT_1

SMALL = ("--device", "cpu", "--max_seq_len", 64, "--max_batch_size", 16, "--dtype", "fp32")


class Steady(Sdpa):
    name = "steady"


class Uneven(Sdpa):
    name = "uneven"


class Inexact(Sdpa):
    name = "inexact"

    def build(self, case, limits):
        return super().build(replace(case, layer=replace(case.layer, window=8)), limits)


class Fragile(Sdpa):
    name = "fragile"

    def build(self, case, limits):
        if limits.max_requests > 1:
            raise OSError("too many requests")
        return super().build(case, limits)


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_checkpoint(tmp_path / "model", hidden_size=128)


def planned(model, **keys):
    return plan_deployment(Settings.build(model=model, profile="fmha-profile.json", **keys))


def test_tune_needs_only_the_config_and_its_profile_is_used(model, capsys):
    outcome = run_cli(capsys, "tune", model, *SMALL)
    assert outcome.status == 0 and outcome.out.count("order from the profile: sdpa") == 2
    routes = planned(model, device="cpu", dtype="fp32").routes.to_json()
    assert [route["profile_order"] for route in routes["routes"]] == [["sdpa"]] * 2
    assert routes["warnings"] == []


def test_llm_reads_the_profile(model):
    with pytest.raises(ValueError, match="Cannot read the profile"):
        LLM(model, device="cpu", profile="absent.json")


def test_the_order_is_by_geometric_mean_among_the_exact(model, capsys, install, monkeypatch):
    def dictated(cell, case, names):
        # `uneven` is worse by the arithmetic mean and on the large batch, and better by the geometric mean.
        times = {"sdpa": 20, "steady": 10, "uneven": 50 if len(cell.requests) > 1 else 1}
        results, failures = measure(cell, case, names)
        return [replace(result, time_us=times.get(result.library, 0.1)) for result in results], failures

    install(*(f"{__name__}:{name}" for name in ("Steady", "Uneven", "Inexact", "Fragile")))
    monkeypatch.setattr(tuning, "measure", dictated)
    out = run_cli(capsys, "tune", model, *SMALL).out
    assert out.count("order: uneven, steady, sdpa\n") == 2
    assert out.count("not inexact: is not exact") == out.count("OSError: too many requests") == 2
    deployment = planned(model, device="cpu", dtype="fp32")
    assert served_by(deployment) == ["uneven"] * 2
    assert read_profile(deployment.settings.profile).node.versions["extra-libraries"] == "1.0"


def test_with_no_exact_library_the_default_order_stays(model, capsys, install, monkeypatch):
    install(f"{__name__}:Inexact")
    monkeypatch.setenv("TLLM_FMHA_LIBS", "inexact")
    assert run_cli(capsys, "tune", model, *SMALL).out.count("so the default order stays") == 2
    monkeypatch.delenv("TLLM_FMHA_LIBS")
    deployment = planned(model, device="cpu", dtype="fp32")
    assert (served_by(deployment), deployment.routes.warnings) == (["sdpa"] * 2, ())


def test_tuning_again_keeps_the_other_cases_of_this_node_only(model, capsys, tmp_path):
    path = tmp_path / "fmha-profile.json"
    path.write_bytes(FORMAT_1.read_bytes())
    assert (
        "Replacing the profile that was measured on Example GPU" in run_cli(capsys, "tune", model, *SMALL).out
    )
    run_cli(capsys, "tune", model, *SMALL, "--kv_cache_dtype", "fp8")
    assert [tuned.case.kv_dtype for tuned in read_profile(path).cases] == ["fp32", "fp32", "fp8", "fp8"]


@pytest.mark.parametrize(
    ("name", "message"),
    [("model/config.json", "is not a profile"), ("absent/p.json", "not a writable folder")],
)
def test_a_file_that_tune_must_not_write_is_refused_before_measuring(model, capsys, name, message):
    outcome = run_cli(capsys, "tune", model, *SMALL, "--profile", name)
    assert (outcome.status, outcome.out) == (2, "") and message in outcome.err


@pytest.mark.parametrize(
    ("sm", "phase", "kv_dtype", "fastest_first", "order"),
    [
        (90, Phase.DECODE, Dtype.BF16, ["sdpa", XQA, FA2, "native"], (XQA, FA2, "native")),
        (90, Phase.DECODE, Dtype.FP8, ["sdpa", XQA, FA2, "native"], (FA2, "native")),
        (90, Phase.PREFILL, Dtype.BF16, ["sdpa", FA3, "native", FA2], ("sdpa", FA3, "native", FA2)),
        (90, Phase.PREFILL, Dtype.BF16, [FA3, "sdpa", "native", FA2], (FA3, "native", FA2)),
        (107, Phase.PREFILL, Dtype.BF16, [], ()),
    ],
)
def test_speed_alone_does_not_win_on_a_gpu(monkeypatch, sm, phase, kv_dtype, fastest_first, order):
    def dictated(cell, case, names):
        return [Measurement(name, 1 + fastest_first.index(name), 0.0) for name in names], {}

    monkeypatch.setattr(tuning, "measure", dictated)
    case = AttentionCase(LLAMA, phase, 128, kv_dtype, describe_gpu(sm))
    assert tuning.tune_case(case, BatchLimits(8, 512, 2048), Chain()).order == order


@pytest.mark.parametrize(
    ("chain", "timed"), [(Chain(), "msa_decode"), (Chain(("native",), is_exact=True), "native")]
)
def test_the_sparse_kernels_are_timed_under_one_name(monkeypatch, chain, timed):
    monkeypatch.setattr(
        tuning, "measure", lambda cell, case, names: ([Measurement(name, 1, 0.0) for name in names], {})
    )
    layer = LayerSpec(64, 4, 128, kind=LayerKind.SPARSE, sparsity=BlockSparsity(128, 128, 16))
    case = AttentionCase(layer, Phase.DECODE, 128, Dtype.BF16, describe_gpu(90))
    assert tuning.tune_case(case, BatchLimits(8, 512, 2048), chain).order == (timed,)


def test_a_soft_cap_makes_a_case_of_its_own():
    """Gemma 2 and Gemma 3 have layers of one shape, and only some libraries take the cap."""
    plain, capped = (
        AttentionCase(replace(LLAMA, soft_cap=cap), Phase.DECODE, 32, Dtype.BF16, describe_gpu(90))
        for cap in (None, 50.0)
    )
    assert CaseKey.of(plain) != CaseKey.of(capped)


@given(st.integers(1, 4096), st.integers(4, 10**5), st.integers(4, 10**6), st.sampled_from(Phase))
def test_cells_stay_within_the_limits(requests, tokens, seq_len, phase):
    query_len = 4 if phase is Phase.VERIFY else 1
    case = AttentionCase(LayerSpec(32, 32, 256), phase, 32, Dtype.BF16, describe_gpu(90), query_len)
    for cell in tuning.representative_cells(case, BatchLimits(requests, tokens, seq_len)):
        assert cell.case(case.kv_dtype, case.device) == case
        assert len(cell.requests) <= requests and max(map(sum, cell.requests)) <= seq_len
        assert sum(new for _, new in cell.requests) <= tokens


@pytest.mark.gpu
def test_a_profile_measured_on_this_gpu_is_used(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = write_checkpoint(tmp_path, hidden_size=576, num_attention_heads=9, num_key_value_heads=3)
    with monkeypatch.context() as patch:
        patch.setenv("TLLM_FMHA_LIBS", "-flashinfer")  # its kernels take minutes to compile
        outcome = run_cli(capsys, "tune", model, "--max_seq_len", 2048, "--max_batch_size", 8)
    assert outcome.status == 0, outcome.err
    routes = planned(model).routes
    prefill, decode = routes.to_json()["routes"]
    assert routes.warnings == ()
    assert "native" in prefill["profile_order"] and prefill["library"] == prefill["profile_order"][0]
    assert decode["profile_order"] == ["native"]
    # `check` has the card's name from the driver, and `tune` from torch.
    table = run_cli(capsys, "check", model, "--profile", "fmha-profile.json").out
    assert table.count("order from the profile") == 2 and "Warning" not in table
