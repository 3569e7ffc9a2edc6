"""Reading a profile, and what it does to the routes."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from fmha_serve.config.settings import Settings
from fmha_serve.core.case import AttentionCase, BlockSparsity, Dtype, LatentHeads, LayerKind, LayerSpec, Phase
from fmha_serve.core.device import describe_gpu
from fmha_serve.core.errors import ConfigError, SetupError
from fmha_serve.engine.deployment import plan_deployment
from fmha_serve.selector.node import Node
from fmha_serve.selector.profile import CaseKey, Profile, TunedCase, read_profile, write_profile
from tests.config.checkpoints import run_cli, write_checkpoint
from tests.selector.routing import FA2, FA3, TRTLLM_GEN, XQA, served_by

# Users have files like this one. Never edit it: a new format gets a new file.
FORMAT_1 = Path(__file__).with_name("profile_format_1.json")
TEXT = FORMAT_1.read_text()
H100 = describe_gpu(90)


@pytest.fixture
def plan(tmp_path):
    def plan(content=TEXT, device=H100, card=None, **keys):
        path = tmp_path / "profile.json"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        settings = Settings.build(model=write_checkpoint(tmp_path), profile=path, **keys)
        return plan_deployment(settings, device, card=card)

    return plan


@pytest.mark.parametrize(
    "content",
    [TEXT, "\ufeff" + TEXT.replace("\n", "\r\n"), TEXT.encode("utf-16")],
    ids=["as is", "BOM", "16"],
)
def test_format_1_opens(plan, content):
    assert served_by(plan(content)) == [FA3, FA2]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"format": 2, "anything": []}', "has format 2, and this fmha-serve reads up to format 1"),
        (TEXT[:400], "is damaged"),
        ("", "is damaged"),
        (b"\x80\xff\x00\x01garbage", "is damaged"),
        ("[" * 100_000, "is damaged"),
        ("[]", 'no "format" number'),
        (TEXT.replace('"format": 1', '"format": true'), 'no "format" number'),
        (TEXT.replace('"decode"', '"decod"'), "cases.1.case.phase is 'decod'"),
        ('{"format": 1}', "node: field required"),
    ],
    ids=range(9),
)
def test_a_file_that_cannot_be_read_is_one_message(plan, content, message):
    with pytest.raises(ConfigError, match=message) as error:
        plan(content)
    assert "profile.json" in str(error.value) and len(str(error.value).splitlines()) <= 2


def test_a_missing_profile_is_an_error(tmp_path, capsys):
    outcome = run_cli(capsys, "check", write_checkpoint(tmp_path), "--profile", tmp_path / "absent.json")
    assert outcome.status == 2 and "Cannot read the profile" in outcome.err


def test_a_write_that_fails_leaves_the_old_file(tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError("No space left on device")

    path = tmp_path / "profile.json"
    path.write_text("old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(ConfigError, match="No space left"):
        write_profile(read_profile(FORMAT_1), path)
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")


@pytest.mark.parametrize(
    ("chain", "libraries", "is_tuned"),
    [
        (f"-{FA2}", [FA3, XQA], True),
        (f"+{XQA}", [FA3, XQA], True),
        ("+native", ["native", "native"], True),
        (f"{XQA},native", ["native", XQA], False),
    ],
)
def test_changes_apply_on_top_and_an_exact_list_wins(plan, monkeypatch, chain, libraries, is_tuned):
    monkeypatch.setenv("TLLM_FMHA_LIBS", chain)
    deployment = plan()
    assert served_by(deployment) == libraries
    assert ["profile_order" in route for route in deployment.routes.to_json()["routes"]] == [is_tuned] * 2
    assert any("exact list" in warning for warning in deployment.routes.warnings) != is_tuned


def test_the_fix_for_an_emptied_order_works_with_the_profile(plan, monkeypatch):
    monkeypatch.setenv("TLLM_FMHA_LIBS", f"-{FA2},-{FA3}")
    with pytest.raises(SetupError, match="leaves in the profile's order") as error:
        plan()
    monkeypatch.setenv("TLLM_FMHA_LIBS", str(error.value).partition("Fix: export TLLM_FMHA_LIBS=")[2])
    assert served_by(plan()) == ["native", "native"]


def test_other_cases_keep_the_default_order_and_are_named(plan):
    deployment = plan(kv_cache_config={"layer_dtypes": {3: "nvfp4"}})
    assert served_by(deployment) == [FA3, FA2, "native", "native"]
    assert sum("does not cover target layer 3" in warning for warning in deployment.routes.warnings) == 2


MLA = LayerSpec(16, 1, 576, kind=LayerKind.MLA, latent=LatentHeads(512, 128, 128))
SPARSE = LayerSpec(16, 1, 128, kind=LayerKind.SPARSE, sparsity=BlockSparsity(128, 128, 16))


@pytest.mark.parametrize(
    ("layer", "other"),
    [
        (MLA, {"latent": LatentHeads(512, 192, 256)}),
        (SPARSE, {"sparsity": replace(SPARSE.sparsity, top_blocks=32)}),
        (SPARSE, {"sparsity": replace(SPARSE.sparsity, index_dtype=Dtype.FP8)}),
    ],
)
def test_an_order_is_for_one_size_of_latent_or_index(tmp_path, layer, other):
    case, path = AttentionCase(layer, Phase.PREFILL, 128, Dtype.BF16, H100), tmp_path / "profile.json"
    tuned = TunedCase(case=CaseKey.of(case), order=("native",))
    write_profile(Profile(node=Node.here(H100, "Example GPU"), cases=(tuned,)), path)
    profile = read_profile(path)
    assert profile.find(case) == tuned
    assert profile.find(replace(case, layer=replace(layer, **other))) is None


def test_no_profile_moves_the_route_that_sm107_requires(plan, monkeypatch):
    text = TEXT.replace("SM90", "SM107").replace('"page_size": 32', '"page_size": 128').replace(FA3, "sdpa")
    node = {"device": describe_gpu(107), "kv_cache_config": {"tokens_per_block": 128}}
    assert served_by(plan(text, **node)) == [TRTLLM_GEN] * 2
    monkeypatch.setenv("TLLM_FMHA_LIBS", f"-{TRTLLM_GEN}")
    with pytest.raises(SetupError, match=f"needs {TRTLLM_GEN}"):
        plan(text, **node)


@pytest.mark.parametrize(
    ("change", "difference"),
    [
        (lambda node: None, None),
        (lambda node: node.update(card="Other GPU"), "card Other GPU, not Example GPU"),
        (lambda node: node.update(architecture="SM89"), "architecture SM89, not SM90"),
        (lambda node: node["versions"].update(torch="1.0"), "torch 1.0, not 2."),
        (lambda node: node["versions"].update(extra="3"), "extra 3, not absent"),
    ],
)
def test_a_profile_of_another_node_is_reported_and_not_used(plan, change, difference):
    node = Node.here(H100, "Example GPU").model_dump()
    change(node)
    routes = plan(json.dumps(json.loads(TEXT) | {"node": node}), card="Example GPU").routes
    assert ["profile_order" in route for route in routes.to_json()["routes"]] == [not difference] * 2
    assert [difference in warning for warning in routes.warnings] == ([True] if difference else [])


@pytest.mark.parametrize(
    ("text", "device", "difference"),
    [
        (TEXT, describe_gpu(89), "architecture SM90, not SM89"),
        (TEXT, describe_gpu(90, flashinfer=False), "flashinfer-python 0.7.8.post1, not absent"),
        (TEXT.replace(XQA, "gone"), H100, "the library gone"),
    ],
    ids=["architecture", "package", "library"],
)
def test_what_is_known_of_a_described_node_is_compared(plan, text, device, difference):
    [warning] = plan(text, device).routes.warnings
    assert "is not used" in warning and difference in warning


def test_check_says_what_it_cannot_know_and_imports_no_torch(tmp_path):
    words = ["check", write_checkpoint(tmp_path), "--profile", str(FORMAT_1)]
    program = f"""
import sys
from fmha_serve.server.cli import main
assert main({words!r}) == main({words!r} + ["--sm", "90"]) == 0
assert not {{"torch", "triton", "flashinfer"}} & set(sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "is not used" in result.stdout
    assert result.stdout.count(f"order from the profile: {FA2}, {XQA}") == 1
    assert "cannot be checked" in result.stdout and "only on Example GPU with" in result.stdout
