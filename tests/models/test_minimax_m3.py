"""What MiniMax-M3's config.json and the settings make of its layers."""

import copy
import json

import pytest
import transformers

from fmha_serve.config.settings import Settings
from fmha_serve.core.case import BlockSparsity, Dtype
from fmha_serve.core.device import CPU, describe_gpu
from fmha_serve.core.errors import ConfigError
from fmha_serve.engine.deployment import plan_deployment
from fmha_serve.models.families.registry import read_model_config
from fmha_serve.models.layer_weights import mean_layer_weights
from tests.config.checkpoints import EAGLE3, M3, M3_EAGLE3, write_checkpoint

PUBLISHED = ["MiniMax-M3", "MiniMax-M3-MXFP8", "MiniMax-M3-NVFP4"]


def plan(model, device=CPU, sparse=None, **keys):
    sparse = sparse and {"algorithm": "minimax_m3"} | sparse
    return plan_deployment(Settings.build(model=str(model), sparse_attention_config=sparse, **keys), device)


@pytest.mark.parametrize("kv_heads", [64, 4])
@pytest.mark.parametrize("name", PUBLISHED)
def test_each_published_config_is_served_with_either_drafter(published_configs, tmp_path, name, kv_heads):
    draft = write_checkpoint(tmp_path, M3_EAGLE3, num_key_value_heads=kv_heads)
    speculation = {"decoding_type": "Eagle3", "max_draft_len": 3, "speculative_model": draft}
    deployment = plan(published_configs / "models" / name, describe_gpu(90), speculative_config=speculation)
    model = deployment.model_config
    assert (model.rotary_dim, model.layers()[3].sparsity) == (64, BlockSparsity(128, 128, 16, 0, 1))
    assert [model.feed_forward(number).width for number in (2, 3)] == [12288, 3072]
    assert deployment.draft_config.taps(60) == (2, 30, 57)


def test_a_config_that_transformers_saved_describes_the_same_model(published_configs, tmp_path):
    folder = published_configs / "models" / "MiniMax-M3"
    keys = json.loads((folder / "config.json").read_text())["text_config"]
    keys["sparse_attention_config"] |= {"sparse_topk_blocks": 5, "sparse_local_block": 2}
    transformers.MiniMaxM3VLTextConfig(**copy.deepcopy(keys)).save_pretrained(tmp_path)
    saved, published = read_model_config(str(tmp_path)), read_model_config(str(folder), None, keys)
    assert (saved.layers(), saved.rotary_dim, saved.unserved()) == (published.layers(), 64, [])
    assert all(saved.feed_forward(number) == published.feed_forward(number) for number in range(60))


@pytest.mark.parametrize(
    ("device", "dense_library"),
    [
        (CPU, "sdpa"),
        *((describe_gpu(sm), "sdpa" if sm in (100, 103) else "native") for sm in (80, 90, 100, 103, 120)),
    ],
    ids=str,
)
def test_the_cache_is_hybrid_everywhere_and_dense_layers_keep_to_sdpa_on_blackwell(
    tmp_path, device, dense_library
):
    draft = write_checkpoint(tmp_path / "draft", EAGLE3)
    speculation = {"decoding_type": "Eagle3", "max_draft_len": 3, "speculative_model": draft}
    keys = {"kv_cache_config": {"dtype": "nvfp4"}, "speculative_config": speculation}
    routes = plan(write_checkpoint(tmp_path, M3), device, **keys).routes
    assert {route.layers: route.case.kv_dtype for route in routes.routes} == {
        (0, 1, 2): "fp8",
        (3, 4): "nvfp4",
        (5,): "fp8",
    }
    assert {route.library for route in routes.routes if 0 in route.layers} == {dense_library}
    assert not any("nvfp4" in warning for warning in routes.warnings)


def test_only_the_settings_that_are_given_overrule_the_checkpoint(tmp_path):
    model = write_checkpoint(tmp_path, M3)
    stated = {"model_kwargs": {"sparse_attention_config": {"sparse_topk_blocks": 8, "sparse_init_block": 1}}}
    layer = plan(model, sparse={"sparse_local_blocks": 2, "indexer_kv_dtype": "fp8"}, **stated).cache.layers[
        3
    ]
    assert layer.spec.sparsity == BlockSparsity(128, 128, 8, 1, 2, Dtype.FP8)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"sparse": {"sparse_num_index_heads": 8}}, "sparse_num_index_heads is 8. Set it to 4"),
        ({"sparse": {"sparse_index_dim": 32}}, "sparse_index_dim is 32"),
        ({"sparse": {"sparse_init_blocks": 16}}, "sparse_topk_blocks is 16. It must hold the 17"),
        ({"model_kwargs": {"attention_output_gate": True}}, "attention_output_gate"),
        ({"model_kwargs": {"partial_rotary_factor": 0.2}}, "cannot turn 25"),
        ({"model_kwargs": {"moe_layer_freq": [0, 1]}}, "moe_layer_freq covers only 2"),
        ({"model_kwargs": {"num_local_experts": 2}}, "gives each token 4 experts"),
        (
            {"model_kwargs": {"sparse_attention_config": {"sparse_disable_index_value": [0] * 5}}},
            "values in the index",
        ),
    ],
)
def test_what_it_cannot_run_is_refused_before_a_weight_is_read(tmp_path, keys, message):
    with pytest.raises(ConfigError, match=message):
        plan(write_checkpoint(tmp_path, M3), **keys)


@pytest.mark.parametrize(
    ("name", "active", "stored"), [("Qwen3-8B", 6.95e9, 6.95e9), ("Qwen3-30B-A3B", 2.7e9, 29.9e9)]
)
def test_layer_weights_add_up_to_the_published_counts(published_configs, name, active, stored):
    model = read_model_config(str(published_configs / "models" / name))
    totals = [count * model.num_hidden_layers for count in mean_layer_weights(model)]
    assert totals == pytest.approx([active, stored], rel=0.02)  # without the embedding and the head
