"""Which deployments get their family's target, through `check` on the published configs."""

import json
import subprocess
import sys

import pytest

from tests.config.checkpoints import M3, M3_EAGLE3, run_cli, write_checkpoint

GPT_OSS, R1, K3 = "gpt-oss-120b", "DeepSeek-R1", "Kimi-K3"
DP, FP8 = "--enable_attention_dp", "--kv_cache_dtype=fp8"
MTP = "--set=speculative_config={decoding_type: MTP, max_draft_len: 3}"
NGRAM = "--set=speculative_config={decoding_type: NGram, max_draft_len: 3}"

BOTH = {
    "tp2": ["--tp_size=2"],
    "tp2_ep2": ["--tp_size=2", "--ep_size=2"],
    "tp4": ["--tp_size=4"],
    "tp4_ep4": ["--tp_size=4", "--ep_size=4"],
    "tp4_moetp2_ep2": ["--tp_size=4", "--ep_size=2"],
    "tp8": ["--tp_size=8"],
    "tp8_ep8": ["--tp_size=8", "--ep_size=8"],
    "dep2": ["--tp_size=2", DP],
    "dep4": ["--tp_size=4", DP],
    "dep4_moetp2_ep2": ["--tp_size=4", DP, "--ep_size=2"],
    "dep8": ["--tp_size=8", DP],
}
R1_ONLY = {
    "tp8_moetp4_ep2": ["--tp_size=8", "--ep_size=2"],
    "tp8_moetp2_ep4": ["--tp_size=8", "--ep_size=4"],
    "dep4_moetp4": ["--tp_size=4", DP, "--ep_size=1"],
    "dep8_moetp8": ["--tp_size=8", DP, "--set=moe_tensor_parallel_size=8"],
    "dep8_moetp2_ep4": ["--tp_size=8", DP, "--ep_size=4"],
    "dep16": ["--tp_size=16", DP],
}
LAYOUTS = {"tp1": [], **BOTH, **R1_ONLY}
WITH_MTP = ("dep4", "dep4_moetp4", "tp4", "tp4_ep4", "tp8_moetp2_ep4", "dep8")


@pytest.fixture
def check(published_configs, capsys):
    return lambda model, *words: run_cli(capsys, "check", published_configs / "models" / model, *words)


@pytest.fixture
def decide(check):
    def decision(model, *words):
        outcome = check(model, "--json", *words)
        assert outcome.status == 0, outcome.err
        report = json.loads(outcome.out)
        return report["modeling_v2"] | {"layout": report["layout"]}

    return decision


@pytest.mark.parametrize("sm", [100, 103])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_listed_layouts_route_and_no_others(decide, layout, sm):
    for model, words, target, fits in [
        (GPT_OSS, [], "gpt_oss_120b", layout not in R1_ONLY),
        (R1, [FP8], "deepseek_r1", layout != "tp1"),
        (R1, [FP8, MTP], "deepseek_r1", layout in WITH_MTP),
    ]:
        decision = decide(model, "--sm", sm, *LAYOUTS[layout], *words)
        assert (decision["layout"], decision["target"]) == (layout, target if fits else None)
        assert [reason.endswith(f"not {layout}") for reason in decision["no_target"]] == [True] * (not fits)


@pytest.mark.parametrize(
    ("model", "words", "reason"),
    [
        (GPT_OSS, [FP8], "KV cache in bf16, not fp8"),
        (GPT_OSS, ["--set=kv_cache_config.layer_dtypes={35: fp8}"], "not bf16+fp8"),
        (GPT_OSS, ["--sm=90"], "SM100 and SM103, not SM90"),
        (GPT_OSS, ["--sm=107"], "not SM107"),
        (GPT_OSS, [NGRAM], "not with ngram"),
        (GPT_OSS, ["--pp_size=2"], "not tp4_pp2"),
        (GPT_OSS, ["--tp_size=16"], "not tp16"),
        (GPT_OSS, ["--set=model_kwargs.num_hidden_layers=35"], "num_hidden_layers to be 36, not 35"),
        (GPT_OSS, ["--set=model_kwargs.num_local_experts=64"], "num_local_experts to be 128, not 64"),
        (GPT_OSS, ["--set=model_kwargs.hidden_size=2560"], "hidden_size to be 2880, not 2560"),
        (R1, [], "KV cache in fp8, not bf16"),
        (R1, [FP8, "--cp_size=2", "--set=cp_config.cp_type=HELIX"], "not tp4_cp2"),
        (R1, [FP8, NGRAM], "not by ngram"),
        (R1, [FP8, MTP, "--set=speculative_config.eagle3_one_model=false"], "not by two-model mtp"),
        (R1, [FP8, "--set=model_kwargs.q_lora_rank=1024"], "q_lora_rank to be 1536, not 1024"),
        (R1, [FP8, "--set=model_kwargs.n_routed_experts=128"], "n_routed_experts to be 256, not 128"),
        ("Kimi-Linear-48B-A3B-Instruct", [], "needs attention residuals"),
        ("DeepSeek-V2-Lite-Chat", [], "DeepseekV2ForCausalLM has no target"),
        ("Llama-3.1-8B", [], "LlamaForCausalLM has no target"),
    ],
)
def test_a_near_miss_is_named_under_auto_and_fails_under_require(check, decide, model, words, reason):
    words = ["--sm=100", "--tp_size=4", *words]
    decision = decide(model, *words)
    [why] = decision["no_target"]
    assert decision["target"] is None and reason in why
    required = check(model, *words, "--set=modeling_v2=require")
    assert (required.status, required.out) == (2, "")
    assert all(text in required.err for text in ("NoTarget", why, *decision["facts"].values()))


def test_the_effective_kv_dtype_counts(decide):
    declared = "--set=model_kwargs.quantization_config.kv_cache_quant_algo=FP8"
    assert decide(R1, "--sm=100", "--tp_size=4", declared)["target"] == "deepseek_r1"
    assert decide(GPT_OSS, "--sm=107", "--kv_cache_dtype=nvfp4")["facts"]["kv_dtype"] == "fp8"


def test_tuning_knobs_have_no_say(decide, monkeypatch):
    plain = decide(GPT_OSS, "--sm=100")
    monkeypatch.setenv("TLLM_FMHA_LIBS", "native")
    knobs = ["--max_batch_size=3", "--max_num_tokens=77", "--set=kv_cache_config.tokens_per_block=64"]
    assert decide(GPT_OSS, "--sm=100", *knobs, "--set=cuda_graph_config=null") == plain
    assert plain["mode"] == "auto"


def test_off_asks_no_router_and_leaves_the_routes(check):
    auto, off = (
        json.loads(check("MiniMax-M3", "--sm=90", "--json", f"--set=modeling_v2={mode}").out)
        for mode in ("auto", "off")
    )
    assert (auto["modeling_v2"]["target"], off["modeling_v2"]["target"]) == ("minimax_m3", None)
    assert off["routes"] == auto["routes"] and not off["modeling_v2"]["no_target"]


@pytest.mark.parametrize(
    "words", [[], ["--tp_size=16", "--ep_size=4"], ["--tp_size=16", DP], ["--pp_size=3"]]
)
def test_k3_routes_in_any_layout(decide, words):
    assert decide(K3, "--sm=100", FP8, "--set=modeling_v2=require", *words)["target"] == "kimi_k3"


def test_cut_down_models_keep_their_fused_kernels(decide, tmp_path):
    assert decide(K3, "--sm=80", "--set=model_kwargs.num_hidden_layers=4")["target"] == "kimi_k3"
    assert decide(write_checkpoint(tmp_path, M3), "--sm=120")["target"] == "minimax_m3"


@pytest.mark.parametrize("model", [K3, "MiniMax-M3"])
def test_kernels_that_are_not_for_the_device_are_no_target(decide, model):
    [why] = decide(model, "--device=cpu")["no_target"]
    assert why.endswith("has kernels for SM80 and later, not CPU")


def test_m3_with_layers_that_its_kernels_refuse_is_no_target(decide, monkeypatch):
    monkeypatch.setenv("TLLM_FMHA_LIBS", "sdpa")
    wide = "--set=sparse_attention_config={algorithm: minimax_m3, sparse_index_dim: 256}"
    assert decide("MiniMax-M3", "--sm=90", wide)["no_target"] == [
        "minimax_m3 takes index heads of size 128, not 256"
    ]


def test_a_config_cannot_claim_to_be_a_target(check):
    assert "is_target is not a key" in check(K3, "--set=model_kwargs.is_target=true").err


def test_the_table_shows_the_layout_and_the_decision(check):
    fitting, missing = (
        check(GPT_OSS, "--sm=100", *BOTH["tp4_moetp2_ep2"], *more).out for more in ([], [FP8])
    )
    assert "Layout tp4_moetp2_ep2. modeling_v2 is auto: the target gpt_oss_120b" in fitting
    assert "the general path. NoTarget for" in missing and "needs its KV cache in bf16" in missing
    assert "the general path, since LlamaForCausalLM has no target\n" in check("Llama-3.1-8B").out


def test_m3s_published_file_routes_with_no_torch_and_no_kernel(published_configs, tmp_path):
    words = [
        *("check", str(published_configs / "models" / "MiniMax-M3-NVFP4"), "--sm=107", "--json"),
        f"--config={published_configs / 'trtllm' / 'minimax-m3-rubin-tp2-eagle3.yaml'}",
        f"--set=speculative_config.speculative_model={write_checkpoint(tmp_path, M3_EAGLE3)}",
    ]
    program = f"""if True:
        import sys
        from fmha_serve.server.cli import main
        assert main({words!r}) == 0
        assert not {{"torch", "triton", "fmha_serve.models.fused"}} & set(sys.modules)
    """
    report = json.loads(subprocess.check_output([sys.executable, "-c", program]))
    decision = report["modeling_v2"]
    assert (report["layout"], decision["mode"], decision["target"]) == ("tp2", "require", "minimax_m3")
