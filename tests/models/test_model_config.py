import json
from collections import Counter

import pytest
import transformers

from fmha_serve.core.errors import ConfigError
from fmha_serve.models.checkpoint import hub
from fmha_serve.models.families.registry import read_model_config
from tests.config.checkpoints import LLAMA, M3, write_checkpoint

LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 2.0, "high_freq_factor": 5.0}
WINDOWS = {"use_sliding_window": True, "sliding_window": 16, "max_window_layers": 3}


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        (
            "Llama",
            {"num_key_value_heads": None, "rope_scaling": None, "attention_bias": True, "mlp_bias": True},
        ),
        (
            "Llama",
            {"rope_theta": 5e5, "rope_scaling": {**LLAMA3_ROPE, "original_max_position_embeddings": 64}},
        ),
        ("Mistral", {"sliding_window": None, "head_dim": 32, "tie_word_embeddings": True}),
        ("Mistral", {}),
        ("Mistral", {"head_dim": 32, "layer_types": ["full_attention", "sliding_attention"] * 2}),
        ("Qwen2", {"sliding_window": 16, "max_window_layers": 0}),
        ("Qwen2", {**WINDOWS, "rope_scaling": {"type": "yarn", "factor": 4.0}}),
        ("Qwen2", {"rope_scaling": {"type": "yarn", "factor": 4.0}, "original_max_position_embeddings": 64}),
        ("Qwen3", {**WINDOWS, "layer_types": ["sliding_attention", "full_attention"] * 2, "hidden_size": 64}),
    ],
)
def test_old_and_new_spellings_read_as_transformers_reads_them(tmp_path, family, keys):
    names = {"architectures": [f"{family}ForCausalLM"], "model_type": family.lower(), "eos_token_id": 2}
    old = write_checkpoint(tmp_path / "old", **{"hidden_size": 64, **names, **keys})
    reference = transformers.AutoConfig.from_pretrained(old)
    reference.save_pretrained(tmp_path / "new")
    blocks = transformers.AutoModelForCausalLM.from_config(reference).model.layers
    attention = blocks[0].self_attn
    windows = [
        getattr(each.self_attn, "sliding_window", getattr(reference, "sliding_window", None))
        for each in blocks
    ]

    for config in map(read_model_config, (old, str(tmp_path / "new"))):
        assert (config.head_dim, config.num_key_value_heads) == (
            attention.head_dim,
            reference.num_key_value_heads,
        )
        assert config.qkv_bias == (attention.q_proj.bias is not None)
        assert config.output_bias == (attention.o_proj.bias is not None)
        assert config.mlp_bias == (blocks[0].mlp.up_proj.bias is not None)
        assert config.qk_norm == hasattr(attention, "q_norm")
        assert config.tie_word_embeddings == reference.tie_word_embeddings
        assert config.rms_norm_eps == reference.rms_norm_eps
        assert [layer.window for layer in config.layers()] == windows
        rope = {key: value for key, value in reference.rope_parameters.items() if key != "type"}
        assert rope.items() <= config.rope.model_dump().items()
        assert (config.dtype, config.unserved()) == ("bf16", [])


LATENT = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
EXPERTS = {"moe_intermediate_size": 64, "num_experts_per_tok": 2}
DEEPSEEK = LATENT | EXPERTS | {"n_routed_experts": 16}
KDA = {"num_heads": 2, "head_dim": 32, "kda_layers": [1, 2, 3], "full_attn_layers": [4]}
KIMI = LATENT | {"moe_intermediate_size": 64, "num_experts": 8, "num_experts_per_token": 2}
GPT_OSS = EXPERTS | {"num_local_experts": 4, "sliding_window": 8, "layer_types": ["full_attention"] * 4}


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("Qwen3Moe", EXPERTS | {"num_experts": 4, "hidden_size": 64}),
        ("GptOss", GPT_OSS | {"rope_scaling": {"rope_type": "yarn", "factor": 32.0}}),
        ("DeepseekV2", DEEPSEEK),
        ("DeepseekV3", DEEPSEEK),
        ("KimiLinear", KIMI | {"linear_attn_config": KDA}),
        ("MiniMaxM3VL", M3["text_config"]),
    ],
)
def test_a_key_that_is_left_out_has_the_default_of_transformers(tmp_path, family, keys):
    keys = LLAMA | keys | {"architectures": [f"{family}ForCausalLM"]}
    ours = read_model_config(write_checkpoint(tmp_path / "terse", keys))
    filled = getattr(transformers, f"{family}ForCausalLM").config_class(**keys)
    filled.save_pretrained(tmp_path / "filled")
    theirs = read_model_config(str(tmp_path / "filled"))
    assert (ours.rms_norm_eps, ours.rope, ours.layers()) == (
        theirs.rms_norm_eps,
        theirs.rope,
        theirs.layers(),
    )
    assert list(map(ours.feed_forward, range(4))) == list(map(theirs.feed_forward, range(4)))
    if family == "Qwen3Moe":  # its head size is not saved
        assert ours.head_dim == 8


def test_kimi_takes_the_names_of_transformers_and_no_scale_from_rope(tmp_path):
    keys = KIMI | {"architectures": ["KimiLinearForCausalLM"], "linear_attn_config": KDA}
    keys |= {"n_group": 2, "norm_topk_prob": False, "n_shared_experts": 3}
    yarn = {"type": "yarn", "factor": 4.0, "mscale_all_dim": 1.0}
    config = read_model_config(write_checkpoint(tmp_path, **keys, rope_scaling=yarn))
    experts = config.feed_forward(1)
    assert (experts.routing.groups.count, experts.routing.renormalises, experts.shared_width) == (
        2,
        False,
        192,
    )
    assert config.layers()[3].softmax_scale == 192**-0.5


def test_gpt_oss_takes_the_slope_of_its_activation(tmp_path):
    keys = GPT_OSS | {"architectures": ["GptOssForCausalLM"], "swiglu_alpha": 0.5}
    model = write_checkpoint(tmp_path, **keys, rope_scaling={"rope_type": "default"})
    assert read_model_config(model).feed_forward(0).activation.alpha == 0.5


@pytest.mark.parametrize(
    ("keys", "feature"),
    [
        ({"is_causal": False}, "attention that is not causal"),
        (
            DEEPSEEK | {"architectures": ["DeepseekV2ForCausalLM"], "mlp_bias": True},
            "biases in shared experts",
        ),
    ],
)
def test_a_switch_that_the_decoder_lacks_is_named(tmp_path, keys, feature):
    assert read_model_config(write_checkpoint(tmp_path, **keys)).unserved() == [feature]


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("Llama-3.1-8B", {("gqa", 32, 8, 128, None): 32}),
        ("Qwen3-0.6B", {("gqa", 16, 8, 128, None): 28}),
        ("Qwen3-8B-Eagle3", {("gqa", 32, 8, 128, None): 1}),
        ("Qwen3-30B-A3B", {("gqa", 32, 4, 128, None): 48}),
        ("gpt-oss-20b", {("gqa", 64, 8, 64, 128): 12, ("gqa", 64, 8, 64, None): 12}),
        ("DeepSeek-V2-Lite-Chat", {("mla", 16, 1, 576, None): 27}),
        ("DeepSeek-R1", {("mla", 128, 1, 576, None): 61}),
        ("MiniMax-M3", {("gqa", 64, 4, 128, None): 3, ("sparse", 64, 4, 128, None): 57}),
        ("MiniMax-M3-MXFP8", {("gqa", 64, 4, 128, None): 3, ("sparse", 64, 4, 128, None): 57}),
        (
            "Kimi-Linear-48B-A3B-Instruct",
            {("recurrent", 32, 32, 128, None): 20, ("mla", 32, 1, 576, None): 7},
        ),
        ("Kimi-K3", {("recurrent", 96, 96, 128, None): 69, ("mla", 96, 1, 576, None): 24}),
    ],
)
def test_published_layer_patterns(published_configs, name, pattern):
    layers = read_model_config(str(published_configs / "models" / name)).layers()
    shapes = [(each.kind, each.num_heads, each.num_kv_heads, each.head_dim, each.window) for each in layers]
    assert Counter(shapes) == pattern


def test_kimi_counts_its_layers_from_one(published_configs):
    layers = read_model_config(str(published_configs / "models" / "Kimi-Linear-48B-A3B-Instruct")).layers()
    assert [index for index, layer in enumerate(layers) if layer.kind == "mla"] == [3, 7, 11, 15, 19, 23, 26]


def test_eos_ids_come_from_both_files(tmp_path):
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [7, 8]}')
    assert read_model_config(write_checkpoint(tmp_path, eos_token_id=0)).eos_token_ids == {0, 7, 8}


def test_model_kwargs_win_whichever_spelling_either_side_uses(tmp_path):
    model = write_checkpoint(
        tmp_path, rope_parameters={"rope_type": "default", "rope_theta": 5.0}, dtype="float16"
    )
    yarn = {"type": "yarn", "factor": "4"}
    config = read_model_config(
        model, overrides={"num_hidden_layers": "2", "rope_scaling": yarn, "torch_dtype": "float32"}
    )
    assert (len(config.layers()), config.dtype, config.context_length) == (2, "fp32", 4 * 4096)
    assert (config.rope.rope_type, config.rope.rope_theta) == ("yarn", 5.0)
    assert read_model_config(model, overrides={"rope_theta": 7}).rope.rope_theta == 7
    with pytest.raises(ConfigError, match="Did you mean 'num_hidden_layers'"):
        read_model_config(model, overrides={"num_hiden_layers": 2})


def test_model_kwargs_can_turn_rope_scaling_off_and_keep_theta(tmp_path):
    model = write_checkpoint(tmp_path, rope_theta=5e5, rope_scaling=LLAMA3_ROPE)
    rope = read_model_config(model, overrides={"rope_scaling": None}).rope
    assert (rope.rope_type, rope.rope_theta) == ("default", 5e5)


@pytest.mark.parametrize(
    ("declared", "weights", "kv_cache"),
    [
        ({"quant_method": "awq"}, "awq", None),
        ({"quant_method": "fp8", "weight_block_size": ["128", 128]}, "fp8", None),
        ({"quant_method": "fp8", "weight_block_size": [1, 32]}, "fp8 in blocks of 1x32", None),
        ({"quant_method": "modelopt", "quant_algo": "FP8", "kv_cache_quant_algo": "NVFP4"}, "fp8", "nvfp4"),
        (
            {"quant_method": "compressed-tensors", "kv_cache_scheme": {"type": "float", "num_bits": 8}},
            None,
            "fp8",
        ),
        (
            {"quant_method": "compressed-tensors", "config_groups": {"group_0": {}}},
            "compressed-tensors",
            None,
        ),
    ],
)
def test_declared_quantization(tmp_path, declared, weights, kv_cache):
    quantization = read_model_config(write_checkpoint(tmp_path, quantization_config=declared)).quantization
    assert (quantization.weights, quantization.kv_cache) == (weights, kv_cache)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            json.dumps({**LLAMA, "architectures": ["GPT2LMHeadModel"]}),
            "GPT2LMHeadModel, which fmha-serve does not support",
        ),
        (json.dumps({**LLAMA, "vocab_size": None}), "vocab_size: field required"),
        (json.dumps({**LLAMA, "num_attention_heads": 0}), "num_attention_heads is 0"),
        (json.dumps({**LLAMA, "num_key_value_heads": 3}), r"\nnum_attention_heads \(8\) is not a multiple"),
        (json.dumps({**LLAMA, "head_dim": 15}), r"head size \(15\) is odd"),
        (json.dumps({**LLAMA, "rope_scaling": "yarn"}), "wrong shape"),
        (json.dumps({**LLAMA, "rope_scaling": {"type": "yarn", "factor": None}}), "'yarn' needs a factor"),
        (json.dumps({**LLAMA, "rope_parameters": {"full_attention": {}}}), "not one for full_attention"),
        (
            json.dumps({**LLAMA, **GPT_OSS, "architectures": ["GptOssForCausalLM"]}),
            "rope_type: field required",
        ),
        ("{}", "names no architecture"),
        ("[]", "must hold a JSON object"),
        ('{\n"a": 1,,', "line 2"),
    ],
)
def test_a_bad_config_gives_one_clear_message(tmp_path, text, message):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(ConfigError, match=message):
        read_model_config(str(tmp_path))


def test_a_wrong_path_says_what_is_wrong_with_it(tmp_path):
    (tmp_path / "model.gguf").touch()
    for path, message in [
        ("", "has no config.json"),
        ("absent", "neither a folder"),
        ("model.gguf", "is a file"),
    ]:
        with pytest.raises(ConfigError, match=message):
            hub.config_folder(str(tmp_path / path))


def test_a_name_that_cannot_be_fetched_gives_a_config_error(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(ConfigError, match="owner/absent is not a folder, and cannot be fetched"):
        hub.config_folder("owner/absent")


def test_weight_files_follow_the_index_and_name_a_missing_shard(tmp_path):
    model = write_checkpoint(tmp_path)
    index = {"weight_map": {"x": "a.safetensors", "y": "b.safetensors", "z": "a.safetensors"}}
    (tmp_path / hub.WEIGHT_INDEX).write_text(json.dumps(index))
    for name in ("a", "consolidated"):
        (tmp_path / f"{name}.safetensors").touch()
    with pytest.raises(ConfigError, match=r"lacks b\.safetensors"):
        hub.weight_files(model)
    (tmp_path / "b.safetensors").touch()
    assert [path.stem for path in hub.weight_files(model)] == ["a", "b"]
