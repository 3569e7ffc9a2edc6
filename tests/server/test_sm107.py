"""The SM107 truth table, through `check` and through KV cache managers set up for a described device.

The checkpoints hold config.json alone, so no outcome can depend on a weight having been read.
"""

import json
import os
import re
import shlex

import pytest
import yaml

from fmha_serve.config.settings import Settings
from fmha_serve.config.tree import merged
from fmha_serve.core.device import describe_gpu
from fmha_serve.core.errors import SetupError
from fmha_serve.engine.deployment import plan_deployment
from tests.config.checkpoints import EAGLE3, M3, M3_EAGLE3, run_cli, write_checkpoint

VARIABLE = "TLLM_FMHA_LIBS"
TRTLLM_GEN = "flashinfer_trtllm_gen"
MSA = {"algorithm": "minimax_m3", "implementation": "msa"}
DRAFTS = [
    ("shared", "bf16"),
    ("shared", "fp8"),
    ("shared", "nvfp4"),
    ("separate", "bf16"),
    ("separate", "fp8"),
]


@pytest.fixture(params=["check", "manager"])
def set_up(request, tmp_path, capsys):
    """Gives the route report, or raises `SetupError`, by either way in."""

    def through_check(model, flashinfer=True, **keys):
        (tmp_path / "config.yaml").write_text(json.dumps(keys))
        node = ["--sm", 107, "--flashinfer", "present" if flashinfer else "absent"]
        outcome = run_cli(capsys, "check", model, *node, "--config", tmp_path / "config.yaml", "--json")
        if outcome.status == 2:
            raise SetupError([outcome.err])
        return json.loads(outcome.out)

    def through_manager(model, flashinfer=True, **keys):
        device = describe_gpu(107, flashinfer=flashinfer)
        return plan_deployment(Settings.build(model=model, **keys), device, serving=False).routes.to_json()

    return through_check if request.param == "check" else through_manager


@pytest.fixture(params=["small", "published"])
def m3(request, tmp_path):
    """The keys of a MiniMax-M3 deployment on two ranks. The published files may be absent."""
    if request.param == "published":
        configs, drafter = request.getfixturevalue("published_configs"), M3_EAGLE3
        stated = yaml.safe_load((configs / "trtllm" / "minimax-m3-rubin-tp2-eagle3.yaml").read_text())
        stated["model"] = str(configs / "models" / "MiniMax-M3-NVFP4")
    else:
        drafter = EAGLE3
        stated = {
            "model": write_checkpoint(tmp_path / "m3", M3),
            "tensor_parallel_size": 2,
            "sparse_attention_config": MSA,
            "speculative_config": {"decoding_type": "Eagle3", "max_draft_len": 3},
        }

    def keys(draft, kv_dtype):
        speculation = draft and {
            "speculative_model": write_checkpoint(tmp_path / "draft", drafter),
            "eagle3_one_model": draft == "shared",
        }
        return merged(stated, {"kv_cache_config": {"dtype": kv_dtype}, "speculative_config": speculation})

    return keys


def assert_the_whole_table(report, kv_dtype, phases=("prefill", "decode", "verify"), sparse_dtype=None):
    """Dense layers, sparse ones from layer 3 on, and with a verify phase the draft."""
    dense_dtype = "fp8" if kv_dtype == "nvfp4" else kv_dtype
    # Our sparse kernels also answer to the name of all our kernels.
    is_native = re.search("fallback|native", os.environ.get(VARIABLE, ""))
    sparse = dict.fromkeys(phases, "native" if is_native else "msa_decode")
    sparse["prefill"] = "native" if is_native else "msa_prefill"
    assert [
        (route["role"], route["layers"] == [0, 1, 2], route["phase"], route["kv_dtype"], route["library"])
        for route in report["routes"]
    ] == [
        *(("target", True, phase, dense_dtype, "sdpa") for phase in phases),
        *(("target", False, phase, sparse_dtype or kv_dtype, sparse[phase]) for phase in phases),
        *(("draft", False, phase, dense_dtype, TRTLLM_GEN) for phase in phases if "verify" in phases),
    ]
    assert {route["page_size"] for route in report["routes"]} == {128}


def apply_fixes(error, monkeypatch):
    """Does what the error's `Fix:` lines say. Returns whether they install FlashInfer."""
    commands = [shlex.split(line) for line in re.findall(r"^Fix: (.*)$", str(error), re.MULTILINE)]
    assert commands
    installs = False
    for command in commands:
        match command:
            case ["export", assignment]:
                monkeypatch.setenv(*assignment.split("=", 1))
            case ["unset", name]:
                monkeypatch.delenv(name, raising=False)
            case ["pip", "install", package] if package.startswith("flashinfer-python"):
                installs = True
            case _:
                pytest.fail(f"not a fix that can be pasted: {command}")
    return installs


@pytest.mark.parametrize("flashinfer", [True, False])
@pytest.mark.parametrize("page_size", [16, 32, 64])
@pytest.mark.parametrize("kv_dtype", ["bf16", "fp8"])
def test_trtllm_gen_declines_ordinary_pages(set_up, tmp_path, kv_dtype, page_size, flashinfer):
    cache = {"dtype": kv_dtype, "tokens_per_block": page_size}
    speculation = {"decoding_type": "NGram", "max_draft_len": 3}
    report = set_up(
        write_checkpoint(tmp_path), flashinfer, kv_cache_config=cache, speculative_config=speculation
    )
    assert [route["library"] for route in report["routes"]] == ["native"] * 3
    for route in report["routes"]:
        assert "serves only page size 128" in " ".join(route["passed_over"][TRTLLM_GEN])


@pytest.mark.parametrize("flashinfer", [True, False])
@pytest.mark.parametrize("chain", ["", "fallback", f"-{TRTLLM_GEN}", f"fallback,{TRTLLM_GEN}"])
@pytest.mark.parametrize("kv_dtype", ["bf16", "fp8", "nvfp4"])
def test_m3_without_a_draft_starts_on_sdpa(set_up, m3, monkeypatch, kv_dtype, chain, flashinfer):
    monkeypatch.setenv(VARIABLE, chain)
    report = set_up(flashinfer=flashinfer, **m3(None, kv_dtype))
    assert_the_whole_table(report, kv_dtype, phases=("prefill", "decode"))


@pytest.mark.parametrize("chain", ["", f"{TRTLLM_GEN},fallback", f"+{TRTLLM_GEN}"])
@pytest.mark.parametrize(("draft", "kv_dtype"), DRAFTS)
def test_trtllm_gen_serves_every_draft_step(set_up, m3, monkeypatch, draft, kv_dtype, chain):
    monkeypatch.setenv(VARIABLE, chain)
    assert_the_whole_table(set_up(**m3(draft, kv_dtype)), kv_dtype)


@pytest.mark.parametrize(
    ("chain", "flashinfer", "cause"),
    [
        (f"-{TRTLLM_GEN}", True, "leaves it out"),
        ("fallback", True, "leaves it out"),
        ("fallback", False, "leaves it out"),
        (f"fallback,{TRTLLM_GEN}", True, "lists it after native"),
        ("+fallback", True, "lists it after native"),
        (f"fallback,{TRTLLM_GEN}", False, "flashinfer is not installed"),
        (f"{TRTLLM_GEN},fallback", False, "flashinfer is not installed"),
        ("", False, "flashinfer is not installed"),
    ],
)
@pytest.mark.parametrize(("draft", "kv_dtype"), DRAFTS)
def test_an_error_names_a_fix_that_works(set_up, m3, monkeypatch, draft, kv_dtype, chain, flashinfer, cause):
    monkeypatch.setenv(VARIABLE, chain)
    with pytest.raises(SetupError) as error:
        set_up(flashinfer=flashinfer, **m3(draft, kv_dtype))
    for fact in ("draft layer", "SM107", "page size 128", TRTLLM_GEN, cause):
        assert fact in str(error.value)
    assert "target layer" not in str(error.value)

    installs = apply_fixes(error.value, monkeypatch)
    assert_the_whole_table(set_up(flashinfer=flashinfer or installs, **m3(draft, kv_dtype)), kv_dtype)


def test_one_fix_mends_a_target_and_a_separate_draft(set_up, tmp_path, monkeypatch):
    monkeypatch.setenv(VARIABLE, "fallback")
    model = write_checkpoint(tmp_path)
    speculation = {"decoding_type": "Draft_Target", "max_draft_len": 2, "speculative_model": model}
    keys = {"kv_cache_config": {"tokens_per_block": 128}, "speculative_config": speculation}
    with pytest.raises(SetupError, match=r"(?s)target layers 0-3.*draft layers 4-7") as error:
        set_up(model, **keys)
    apply_fixes(error.value, monkeypatch)
    assert {route["library"] for route in set_up(model, **keys)["routes"]} == {TRTLLM_GEN}


@pytest.mark.parametrize(
    ("config", "cache"),
    [
        ({}, {"dtype": "nvfp4"}),
        ({}, {"dtype": "fp8", "layer_dtypes": {"1": "nvfp4"}}),
        ({"quantization_config": {"kv_cache_quant_algo": "NVFP4"}}, {"dtype": "auto"}),
    ],
)
def test_nvfp4_becomes_fp8_with_a_warning(set_up, tmp_path, config, cache):
    report = set_up(write_checkpoint(tmp_path, **config), kv_cache_config=cache)
    assert {route["kv_dtype"] for route in report["routes"]} == {"fp8"}
    [warning] = report["warnings"]
    assert "nvfp4" in warning and "fp8" in warning


@pytest.mark.parametrize(("implementation", "warned"), [("msa", False), ("triton", True)])
def test_only_msa_exempts_m3_from_the_nvfp4_warning(set_up, m3, implementation, warned):
    sparse = {"sparse_attention_config": {**MSA, "implementation": implementation}}
    report = set_up(**m3("shared", "nvfp4") | sparse)
    assert any("nvfp4" in warning for warning in report["warnings"]) == warned
    assert_the_whole_table(report, "nvfp4", sparse_dtype="fp8" if warned else "nvfp4")
