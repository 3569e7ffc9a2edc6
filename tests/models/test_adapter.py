"""transformers' own models through the adapter and the real engine, and the refusal of those that cannot."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from fmha_serve.config.settings import Settings
from fmha_serve.core.errors import ConfigError, SetupError
from fmha_serve.engine.deployment import plan_deployment
from fmha_serve.models.build import build_model, is_capturable
from fmha_serve.models.checkpoint.hub import WEIGHT_INDEX, weight_files
from fmha_serve.models.checkpoint.weights import RandomWeights
from fmha_serve.models.families.registry import read_model_config
from tests.engine.driving import generate, greedy, random_prompts, start_engine
from tests.engine.oracle import PLATFORM, assert_matches, assert_serves_like, logits_by, logprob_errors
from tests.models.adapted_models import CONFIGS, save_adapted
from tests.models.tiny_models import save_tiny_model
from tests.server.process import environment


@pytest.mark.parametrize("model_type", CONFIGS)
def test_it_matches_transformers(model_type, tmp_path):
    model = save_adapted(model_type, tmp_path)
    assert_serves_like(logits_by(model), tmp_path, max_seq_len=112)


def needs(model_type):
    return pytest.mark.skipif(model_type not in transformers.CONFIG_MAPPING, reason="transformers is too old")


def assert_prompt_matches(model, folder):
    prompts = random_prompts(40)
    results = generate(start_engine(folder, **PLATFORM), prompts, greedy(8, logprobs=20))
    assert_matches(logits_by(model), prompts, results)


@needs("internlm3")
def test_a_type_that_borrows_its_modules_is_served_under_its_published_name(tmp_path):
    model = save_adapted("internlm3", tmp_path)
    rename = {"architectures": ["InternLM3ForCausalLM"]}
    write_config(tmp_path, json.loads((tmp_path / "config.json").read_text()) | rename)
    assert_prompt_matches(model, tmp_path)


@needs("gemma4_unified")
def test_attention_both_ways_within_images_is_no_obstacle(tmp_path):
    text = CONFIGS["gemma"] | {"use_bidirectional_attention": "vision", "global_head_dim": 64}
    model = save_adapted("gemma4_unified", tmp_path, text_config=text | {"sliding_window": 24})
    assert_prompt_matches(model, tmp_path)


def test_an_adapted_model_drafts_beyond_its_own_context(tmp_path):
    target = save_adapted("gemma2", tmp_path / "target")
    save_adapted("gpt2", tmp_path / "draft", n_positions=32)
    drafting = {"decoding_type": "Draft_Target", "speculative_model": str(tmp_path / "draft")}
    assert_serves_like(
        logits_by(target), tmp_path / "target", speculative_config=drafting | {"max_draft_len": 2}
    )


def test_it_drafts_for_a_family_of_ours(tmp_path):
    """The draft is the target under another name, so its layers are numbered rightly if it is believed."""
    save_tiny_model("mistral-window", tmp_path / "target")
    save_tiny_model("mistral-window", tmp_path / "draft")
    rename = {"model_type": "ministral", "architectures": ["MinistralForCausalLM"]}
    write_config(tmp_path / "draft", json.loads((tmp_path / "draft/config.json").read_text()) | rename)
    drafting = {"decoding_type": "Draft_Target", "speculative_model": str(tmp_path / "draft")}
    engine = start_engine(tmp_path / "target", speculative_config=drafting | {"max_draft_len": 3})
    generate(engine, random_prompts(40), greedy(13))
    assert engine.stats.num_verify_steps == 3


@pytest.mark.parametrize(("kv_dtype", "bound"), [("fp8", 0.06), ("nvfp4", 0.25)])
def test_a_quantized_cache_takes_outliers(kv_dtype, bound, tmp_path):
    """One key channel has a large constant part, and the values lie beyond FP8's range."""
    model = save_adapted("phi", tmp_path, hidden_size=128)
    for layer in model.model.layers:
        attention = layer.self_attn
        attention.k_proj.bias.data[31::32] = 16
        attention.v_proj.weight.data *= 2**11
        attention.dense.weight.data /= 2**11
    model.save_pretrained(tmp_path)
    [prompt] = random_prompts(60)
    engine = start_engine(tmp_path, {"dtype": kv_dtype}, **PLATFORM)
    [result] = generate(engine, [prompt], greedy(20, logprobs=20))
    assert 1e-3 < logprob_errors(logits_by(model), prompt, result).mean() < bound


def write_config(folder, keys):
    (folder / "config.json").write_text(json.dumps(keys))
    return str(folder)


def test_check_fills_in_the_defaults_of_transformers_without_torch(tmp_path):
    """As Gemma 3 4B does, it leaves the heads, their size and the pattern of windows to the defaults."""
    text = {"model_type": "gemma3_text", "num_hidden_layers": 34, "sliding_window": 1024}
    keys = {"architectures": ["Gemma3ForConditionalGeneration"], "model_type": "gemma3", "text_config": text}
    program = (
        "import sys; from fmha_serve.models.families.registry import read_model_config\n"
        "layers = read_model_config(sys.argv[1], None, {'num_hidden_layers': '7'}).layers()\n"
        "print([each.window for each in layers], layers[0].head_dim, 'torch' in sys.modules)"
    )
    command = [sys.executable, "-c", program, write_config(tmp_path, keys)]
    printed = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert printed.stdout == "[1024, 1024, 1024, 1024, 1024, None, 1024] 256 False\n", printed.stderr


@pytest.mark.parametrize(
    ("architecture", "model_type", "keys", "reason"),
    [
        ("BloomForCausalLM", "bloom", {}, "attention interface"),
        ("FalconForCausalLM", "falcon", {"alibi": True}, "ALiBi"),
        ("T5ForConditionalGeneration", "t5", {}, "has an encoder"),
        ("GPT2LMHeadModel", "gpt2", {"add_cross_attention": True}, "cross attention"),
        ("MambaForCausalLM", "mamba", {}, "recurrent layers"),
        ("Qwen3NextForCausalLM", "qwen3_next", {}, "layers of type linear_attention"),
        ("Gemma3ForCausalLM", "gemma3_text", {"use_bidirectional_attention": True}, "not causal"),
        ("GemmaForSequenceClassification", "gemma", {}, "causal language model"),
        ("OwnForCausalLM", "own", {"auto_map": {"AutoConfig": "own.Config"}}, "own code is never run"),
        ("GemmaForCausalLM", "gemma", {"hidden_size": "wide"}, "cannot be read.*hidden_size"),
    ],
)
def test_config_json_alone_refuses(architecture, model_type, keys, reason, tmp_path):
    folder = write_config(tmp_path, {"architectures": [architecture], "model_type": model_type, **keys})
    with pytest.raises(ConfigError, match=f"{architecture}.*{reason}"):
        read_model_config(folder)


@pytest.mark.parametrize(
    ("model_type", "settings", "message"),
    [
        ("phi3", {}, "LongRoPE.*--max_seq_len 128"),
        ("phi3", {"max_seq_len": 129}, "LongRoPE"),
        ("olmo", {"model_kwargs": {"num_hiden_layers": 1}}, "Did you mean 'num_hidden_layers'"),
        ("olmo", {"model_kwargs": {"quantization_config": {"quant_method": "fp8"}}}, "quantized weights"),
        (
            "olmo",
            {
                "speculative_config": {
                    "decoding_type": "Eagle3",
                    "speculative_model": "any",
                    "max_draft_len": 2,
                }
            },
            "NGram or Draft_Target",
        ),
    ],
)
def test_settings_that_cannot_be_served_are_refused(model_type, settings, message, tmp_path):
    save_adapted(model_type, tmp_path)
    with pytest.raises(ConfigError, match=message):
        plan_deployment(Settings.build(model=str(tmp_path), device="cpu", **settings))


@pytest.mark.parametrize("changes", [{"num_hidden_layers": 3}, {"intermediate_size": 32}])
def test_weights_are_never_made_up(changes, tmp_path):
    save_adapted("olmo", tmp_path)
    with pytest.raises(ConfigError, match=r"lack model\.layers"):
        start_engine(tmp_path, model_kwargs=changes)


@pytest.mark.parametrize(
    ("dtype", "message"),
    [(torch.int8, "stored as I8"), (torch.float8_e4m3fn, "stored as F8_E4M3"), (None, "is complete")],
)
def test_an_expert_that_is_quantized_undeclared_or_missing_is_refused(dtype, message, tmp_path):
    save_adapted("mixtral", tmp_path)
    tensors = {name: each.clone() for name, each in load_file(tmp_path / "model.safetensors").items()}
    weight = tensors.pop(name := "model.layers.0.block_sparse_moe.experts.2.w1.weight")
    save_file(tensors | ({name: weight.to(dtype)} if dtype else {}), tmp_path / "model.safetensors")
    with pytest.raises(ConfigError, match=message):
        start_engine(tmp_path)


@pytest.mark.parametrize("weight_map", [["model.safetensors"], {"lm_head.weight": None}])
def test_a_damaged_index_is_named(weight_map, tmp_path):
    (tmp_path / WEIGHT_INDEX).write_text(json.dumps({"weight_map": weight_map}))
    with pytest.raises(ConfigError, match="must name a file for each tensor"):
        weight_files(write_config(tmp_path, {}))


def with_random_weights(config, device="cpu"):
    return build_model(config, RandomWeights(torch.bfloat16, torch.device(device)))


@pytest.mark.parametrize(
    ("belief", "reason"),
    [
        ({"window": 23}, "layer 0 does not attend to the last 23 tokens"),
        ({"window": None}, "layer 0 does not attend to the last 256 tokens"),
        ({"soft_cap": None}, "layer 0 caps its logits at 1.5"),
        ({"num_kv_heads": 4}, "layer 0 has queries, keys and values of"),
    ],
)
def test_what_was_assumed_is_verified(belief, reason, tmp_path):
    save_adapted("gemma2", tmp_path)
    config = read_model_config(str(tmp_path))
    first, second = config.specs
    config = config.model_copy(update={"specs": (replace(first, **belief), second)})
    with pytest.raises(SetupError, match=f"Gemma2ForCausalLM.*{reason}"):
        with_random_weights(config)


def test_tokens_that_meet_outside_attention_are_found_out(tmp_path, monkeypatch):
    save_adapted("olmo", tmp_path)
    monkeypatch.setattr(transformers.models.olmo.modeling_olmo.OlmoMLP, "forward", lambda _, x: x.cumsum(1))
    with pytest.raises(SetupError, match="tokens meet outside attention"):
        with_random_weights(read_model_config(str(tmp_path)))


def test_a_head_that_cannot_run_apart_from_its_body_is_refused(tmp_path, monkeypatch):
    save_adapted("olmo", tmp_path)
    monkeypatch.setattr(transformers.OlmoForCausalLM, "base_model", property(lambda model: model.lm_head))
    with pytest.raises(SetupError, match=r"OlmoForCausalLM.*does not load and run"):
        with_random_weights(read_model_config(str(tmp_path)))


@pytest.mark.gpu
def test_a_pass_that_waits_for_the_gpu_is_not_captured(tmp_path, monkeypatch):
    save_adapted("phi3", tmp_path)
    config = read_model_config(str(tmp_path))
    assert is_capturable(with_random_weights(config, "cuda"))
    mlp = transformers.models.phi3.modeling_phi3.Phi3MLP
    monkeypatch.setattr(mlp, "forward", lambda _, x: x if x.isfinite().all() else -x)
    assert not is_capturable(with_random_weights(config, "cuda"))
