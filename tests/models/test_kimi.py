"""Kimi Linear against transformers and K3 against its mathematics, through the engine. On a GPU, if any."""

import copy

import pytest
import torch
import transformers

from fmha_serve.config.settings import Settings
from fmha_serve.core.case import LayerKind
from fmha_serve.core.errors import ConfigError
from fmha_serve.engine.deployment import plan_deployment
from fmha_serve.models.families.kimi import TOPOLOGY_VARIABLE
from fmha_serve.models.families.registry import read_model_config
from fmha_serve.models.model_config import WeightFormat
from tests.engine.driving import drain, generate, greedy, random_prompts, start_engine
from tests.engine.oracle import PLATFORM, assert_matches, assert_serves_like, logits_by
from tests.models.deepseek_models import PUBLISHED_WIDTHS
from tests.models.kimi_reference import K3
from tests.models.published import quantized, randomise, save, unfused
from tests.models.tiny_models import EOS, VOCAB_SIZE

KIMI_LINEAR = {
    "architectures": ["KimiLinearForCausalLM"],
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "kv_lora_rank": 128,
    "qk_nope_head_dim": 64,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "linear_attn_config": {
        "num_heads": 2,
        "head_dim": 32,
        "short_conv_kernel_size": 4,
        "kda_layers": [1, 3],
        "full_attn_layers": [2],
    },
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 64,
    "num_experts": 8,
    "num_experts_per_token": 3,
    "num_shared_experts": 1,
    "routed_scaling_factor": 2.446,
    "rms_norm_eps": 1e-5,
    "model_max_length": 1024,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": EOS,
}
K3_TEXT = KIMI_LINEAR | {
    "num_hidden_layers": 5,
    "attn_res_block_size": 2,  # the last layer takes a snapshot, just before tokens leave the stream
    "linear_attn_config": {
        "num_heads": 16,  # as with 96, `b_proj` joins the fused projection
        "head_dim": 32,
        "short_conv_kernel_size": 4,
        "kda_layers": [1, 2, 4],
        "gate_lower_bound": -5.0,
        "use_full_rank_gate": True,
    },
    # In BF16, a near tie between experts can go either way, and a state carries that to all later tokens.
    "first_k_dense_replace": 3,
    "q_lora_rank": 32,
    "mla_use_output_gate": True,
    "hidden_act": "situ",
    "activation_situ_beta": 1.0,  # so that both caps are reached
    "activation_situ_linear_beta": 2.0,
    "routed_expert_hidden_size": 128,
    "latent_moe_use_norm": True,
    "num_shared_experts": 2,
    "routed_scaling_factor": 1.0,
}
STATEFUL = {"speculative_config": None, "cache": {"enable_block_reuse": False}}


def save_kimi_linear(folder, keys=KIMI_LINEAR):
    torch.manual_seed(0)
    config = transformers.KimiLinearConfig(**copy.deepcopy(keys), attn_implementation="eager")
    model = transformers.KimiLinearForCausalLM(config)
    for name, tensor in model.state_dict().items():
        if name.endswith("A_log"):
            tensor.normal_(-2, 1)  # slow enough that a state which is lost between steps shows
    renames = [(r"\.forget_gate\.", "."), (r"\.mlp\.(?=experts|shared_experts|gate\.)", ".block_sparse_moe.")]
    tensors = unfused(randomise(model), ("w1", "w3", "w2"), renames)
    for name in [name for name in tensors if ".conv1d." in name]:
        names = (name.replace("conv1d", f"{part}_conv1d") for part in "qkv")
        tensors |= dict(zip(names, tensors.pop(name).chunk(3), strict=True))
    save(folder, keys, tensors)
    return model


@pytest.fixture(scope="module")
def k3(tmp_path_factory):
    """As published: nested, and with MXFP4 experts."""
    reference = K3(K3_TEXT)
    tensors = quantized(reference.tensors, {r"\.experts\.": "mxfp4"})
    config = {"architectures": ["KimiK3ForConditionalGeneration"], "text_config": K3_TEXT}
    stored = {f"language_model.{name}": tensor for name, tensor in tensors.items()}
    return reference, save(tmp_path_factory.mktemp("k3"), config, stored)


def planned(folder, **keys):
    return plan_deployment(Settings.build(model=str(folder), device="cpu", **keys))


def test_kimi_linear_matches_transformers(tmp_path):
    assert_serves_like(logits_by(save_kimi_linear(tmp_path)), tmp_path, **STATEFUL)


def test_kimi_linear_matches_transformers_at_the_published_widths(tmp_path):
    model = save_kimi_linear(tmp_path, KIMI_LINEAR | PUBLISHED_WIDTHS)
    assert_serves_like(logits_by(model), tmp_path, device="cpu", dtype="float32", **STATEFUL)


def test_k3_matches_its_mathematics(k3):
    assert_serves_like(*k3, **STATEFUL)


def test_k3_serves_more_requests_than_it_has_states_with_an_fp8_cache(k3):
    reference, folder = copy.copy(k3[0]), k3[1]
    every_expert = {"num_experts_per_token": K3_TEXT["num_experts"]}  # rounding then changes no choice
    reference.config = K3_TEXT | every_expert
    keys = PLATFORM | {"max_batch_size": 3, "max_num_tokens": 40, "model_kwargs": every_expert}
    engine = start_engine(folder, {"dtype": "fp8"}, **keys)
    prompts = random_prompts(1, 50, 2, 17, 3, 33)
    assert_matches(reference, prompts, generate(engine, prompts, greedy(8, logprobs=20)), rounded_error=0.06)


def test_an_aborted_request_leaves_nothing_in_the_state_that_the_next_one_gets(k3):
    reference, folder = k3
    engine = start_engine(folder, **PLATFORM, max_batch_size=1, max_num_tokens=16)
    aborted, prompt = random_prompts(24, 2)  # the second's convolution reaches back before its first token
    results = []
    for steps in (0, 1, 4):  # before its prompt, within it, and with a decode in flight
        engine.add(0, aborted, greedy(20), "")
        engine.add(1, prompt, greedy(8, logprobs=20), "")
        for _ in range(steps):
            engine.step()
        engine.abort(0)
        results.append(drain(engine)[1])
    assert_matches(reference, [prompt], results[:1])
    assert results[0].logprobs == results[1].logprobs == results[2].logprobs


@pytest.mark.parametrize(
    ("topology", "is_persistent"), [("1", True), ("split", True), ("persistent", True), ("per_token", False)]
)
def test_the_topology_is_taken_from_the_environment(k3, monkeypatch, topology, is_persistent):
    monkeypatch.setenv(TOPOLOGY_VARIABLE, topology)
    assert planned(k3[1]).model_config.attn_res_is_persistent is is_persistent


def test_a_wrong_topology_is_named(k3, monkeypatch):
    monkeypatch.setenv(TOPOLOGY_VARIABLE, "per-token")
    with pytest.raises(ConfigError, match=f"{TOPOLOGY_VARIABLE} is 'per-token'.*persistent"):
        planned(k3[1])


def test_more_snapshots_than_the_kernel_holds_are_refused(k3):
    config = read_model_config(str(k3[1]), overrides={"num_hidden_layers": 17})
    assert config.unserved() == ["attention residuals over more than 8 blocks of layers"]


@pytest.mark.parametrize(
    ("name", "latent", "recurrent"), [("Kimi-Linear-48B-A3B-Instruct", 7, 20), ("Kimi-K3", 24, 69)]
)
def test_the_published_models_are_served(published_configs, name, latent, recurrent):
    config = read_model_config(str(published_configs / "models" / name))
    kinds = [layer.kind for layer in config.layers()]
    assert (kinds.count(LayerKind.MLA), kinds.count(LayerKind.RECURRENT)) == (latent, recurrent)
    assert kinds[3] is kinds[-1] is LayerKind.MLA
    assert not config.unserved()


def test_k3_declares_only_its_routed_experts_quantized(published_configs):
    format_of = read_model_config(str(published_configs / "models" / "Kimi-K3")).quantization.format_of
    assert format_of("model.layers.1.block_sparse_moe.experts.5.w1") is WeightFormat.MXFP4
    for module in ("self_attn.f_b_proj", "block_sparse_moe.routed_expert_up_proj", "mlp.up_proj"):
        assert format_of(f"model.layers.1.{module}") is WeightFormat.PLAIN
