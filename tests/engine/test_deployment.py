import os

import pytest

from fmha_serve.config.settings import Settings
from fmha_serve.core.device import CPU, describe_gpu
from fmha_serve.core.errors import ConfigError, SetupError
from fmha_serve.engine.cache_size import describe_costs
from fmha_serve.engine.deployment import plan_deployment
from tests.config.checkpoints import M3, M3_EAGLE3, write_checkpoint

H100 = describe_gpu(90)
NGRAM = {"decoding_type": "NGram", "max_draft_len": 2}


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))


def describe(model, device=H100, **keys):
    return plan_deployment(Settings.build(model=model, **keys), device, serving=False)


@pytest.mark.parametrize(
    ("keys", "heads"),
    [
        ({"tensor_parallel_size": 2}, (4, 1)),
        ({"tensor_parallel_size": 8}, (1, 1)),
        ({"tensor_parallel_size": 8, "enable_attention_dp": True}, (8, 2)),
    ],
)
def test_heads_per_rank(tmp_path, keys, heads):
    deployment = describe(write_checkpoint(tmp_path), **keys)
    assert {(layer.spec.num_heads, layer.spec.num_kv_heads) for layer in deployment.cache.layers} == {heads}
    assert deployment.bytes_per_token == 4 * 2 * heads[1] * 128 * 2


def test_the_kv_dtype_is_the_layers_then_the_caches_then_the_checkpoints_then_the_models(tmp_path):
    def kv_dtypes(**cache):
        return [layer.kv_dtype for layer in describe(model, kv_cache_config=cache).cache.layers]

    model = write_checkpoint(tmp_path, torch_dtype="float16")
    assert kv_dtypes() == ["fp16"] * 4
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"kv_cache_quant_algo": "FP8"}}')
    assert kv_dtypes() == ["fp8"] * 4
    assert kv_dtypes(dtype="nvfp4", layer_dtypes={"0, 2-3": "fp16", 3: "auto"}) == [
        "fp16",
        "nvfp4",
        "fp16",
        "fp8",
    ]


def test_an_fp32_checkpoint_stays_fp32_on_the_cpu_only(tmp_path):
    model = write_checkpoint(tmp_path, torch_dtype="float32")
    on_gpu = describe(model)
    assert (describe(model, CPU).dtype, on_gpu.dtype) == ("fp32", "bf16")
    assert "runs in bf16" in on_gpu.routes.warnings[0]


def test_limits_and_graph_sizes(tmp_path):
    model = write_checkpoint(tmp_path)
    deployment = describe(model, max_num_tokens=6)
    assert (deployment.limits.max_requests, deployment.limits.max_seq_len) == (6, 4096)
    assert deployment.graph_batch_sizes == (1, 2, 4, 6)
    assert describe(model, cuda_graph_config=None).graph_batch_sizes == ()
    assert describe(model, CPU).graph_batch_sizes == ()


@pytest.mark.parametrize(
    ("speculation", "shared", "own"),
    [
        ({"decoding_type": "Eagle3"}, 5, None),
        ({"decoding_type": "Eagle3", "eagle3_one_model": False}, 4, 1),
        ({"decoding_type": "Draft_Target"}, 4, 1),
    ],
)
def test_the_draft_has_its_own_shape_in_a_shared_or_a_separate_cache(tmp_path, speculation, shared, own):
    draft = {"speculative_model": write_checkpoint(tmp_path / "draft", M3_EAGLE3), "max_draft_len": 3}
    deployment = describe(write_checkpoint(tmp_path), speculative_config=speculation | draft)
    assert len(deployment.cache.layers) == shared
    assert (deployment.draft_cache and len(deployment.draft_cache.layers)) == own
    drafts = [route for route in deployment.routes.routes if route.case.layer.role == "draft"]
    assert [(route.layers, route.case.layer.num_heads, route.case.query_len) for route in drafts] == [
        ((4,), 64, query_len) for query_len in (1, 1, 4)
    ]
    assert deployment.bytes_per_token == (4 * 2 + 4) * 2 * 128 * 2


def test_max_attention_window_repeats_over_the_layers_and_widens_none(tmp_path):
    model = write_checkpoint(tmp_path, architectures=["MistralForCausalLM"], sliding_window=256)
    draft = write_checkpoint(tmp_path / "draft", num_hidden_layers=1)
    speculation = {"decoding_type": "Draft_Target", "max_draft_len": 1, "speculative_model": draft}
    cache = {"max_attention_window": [64, 512, 128]}
    deployment = describe(model, kv_cache_config=cache, speculative_config=speculation)
    windows = [layer.spec.window for cache in deployment.caches for layer in cache.layers]
    assert windows == [64, 256, 128, 64, 512]
    whole = describe(write_checkpoint(tmp_path, M3), kv_cache_config={"max_attention_window": [4096]})
    assert len(whole.cache.paging.groups) == 1


def test_check_gives_the_cost_of_a_window(published_configs):
    assert list(describe_costs(describe(str(published_configs / "models/gpt-oss-20b"))))[1:] == [
        "    whole contexts: 24,576 bytes per token, in layers 1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23",
        f"    windows of 128: 24,576 bytes per token, up to {160 * 24576:,} per sequence, "
        "in layers 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22",
        f"    a sequence of 131,072 tokens: {(131072 + 160) * 24576:,} bytes",
    ]


def test_states_are_counted_unquantized_and_refuse_reuse_and_drafts(published_configs):
    model = str(published_configs / "models/Kimi-K3")
    deployment = describe(model, kv_cache_config={"dtype": "fp8"})
    dtypes = {layer.spec.kind: layer.kv_dtype for layer in deployment.cache.layers}
    assert dtypes == {"mla": "fp8", "recurrent": "bf16"}
    assert round(deployment.cache.paging.page_bytes[1] / 2**20) == 429
    with pytest.raises(ConfigError, match=r"enable_block_reuse is true.* are recurrent"):
        describe(model, kv_cache_config={"enable_block_reuse": True})
    with pytest.raises(ConfigError, match=r"speculative_config is set.* are recurrent"):
        describe(model, speculative_config=NGRAM)


def test_the_faults_of_both_caches_come_in_one_error(tmp_path):
    model = write_checkpoint(tmp_path)
    speculation = {"decoding_type": "Draft_Target", "max_draft_len": 1, "speculative_model": model}
    with pytest.raises(SetupError, match=r"(?s)target layers 0-3.*draft layers 4-7.*env_overrides sets"):
        describe(model, CPU, speculative_config=speculation, env_overrides={"TLLM_FMHA_LIBS": "flashinfer"})


def test_one_fix_mends_the_faults_of_both_caches(tmp_path):
    model, draft = (write_checkpoint(tmp_path / str(size), head_dim=size) for size in (512, 80))
    speculation = {"decoding_type": "Draft_Target", "max_draft_len": 1, "speculative_model": draft}
    os.environ["TLLM_FMHA_LIBS"] = "flashinfer_fa3"
    with pytest.raises(SetupError, match=r"(?s)target layers.*draft layers") as error:
        describe(model, speculative_config=speculation)
    assert {fault.splitlines()[-1] for fault in error.value.faults} == {"Fix: unset TLLM_FMHA_LIBS"}
    del os.environ["TLLM_FMHA_LIBS"]
    assert describe(model, speculative_config=speculation).draft_cache


def test_env_overrides_can_set_the_chain(tmp_path):
    os.environ["TLLM_FMHA_LIBS"] = "native"
    deployment = describe(write_checkpoint(tmp_path), env_overrides={"TLLM_FMHA_LIBS": "sdpa"})
    assert {route.library for route in deployment.routes.routes} == {"sdpa"}


def test_ignored_keys_are_named_in_one_log_line(tmp_path, caplog):
    describe(write_checkpoint(tmp_path), print_iter_log=True, moe_config={"backend": "TRTLLM"})
    [line] = caplog.messages
    assert line.endswith("moe_config.backend, print_iter_log")


@pytest.mark.parametrize(
    ("config", "keys", "feature"),
    [
        ({}, {"pipeline_parallel_size": 5}, "pipeline_parallel_size must be at most"),
        (
            {},
            {"pipeline_parallel_size": 2, "tensor_parallel_size": 2, "enable_attention_dp": True},
            "together",
        ),
        ({}, {"speculative_config": NGRAM, "max_num_tokens": 2}, "max_num_tokens, 2, must be above"),
        ({}, {"speculative_config": NGRAM, "max_seq_len": 2}, "max_seq_len, 2, must be above"),
        ({"quantization_config": {"quant_method": "awq"}}, {}, "quantized weights (awq)"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, {}, "'dynamic'"),
        ({"hidden_act": "gelu"}, {}, "'gelu'"),
    ],
)
def test_check_describes_what_serving_refuses(tmp_path, config, keys, feature):
    model = write_checkpoint(tmp_path, **config)
    routes = describe(model, **keys).routes
    assert routes.routes and feature in routes.warnings[0]
    with pytest.raises(ConfigError, match="cannot serve") as error:
        plan_deployment(Settings.build(model=model, **keys), H100)
    assert feature in str(error.value)


@pytest.mark.parametrize(
    ("config", "keys", "message"),
    [
        ({}, {"tensor_parallel_size": 3}, "Use one of 1, 2, 4, 8"),
        ({}, {"tensor_parallel_size": 4, "moe_expert_parallel_size": 3}, "3, but .* which is 4"),
        ({}, {"cp_config": {"tokens_per_block": 128}}, "pages hold 32 tokens"),
        ({}, {"max_seq_len": 4097}, "context is 4096 tokens"),
        ({}, {"kv_cache_config": {"layer_dtypes": {"2-4": "fp8"}}}, "layers are 0-3"),
        ({}, {"speculative_config": {"decoding_type": "MTP"}}, "has no MTP layer"),
        ({}, {"sparse_attention_config": {"algorithm": "minimax_m3"}}, "is for MiniMax-M3"),
        ({"quantization_config": {"kv_cache_quant_algo": "INT8"}}, {}, "declares a KV cache in int8"),
        (M3, {"kv_cache_config": {"tokens_per_block": 32}}, "needs pages of 128"),
        (M3, {"kv_cache_config": {"max_attention_window": [64]}}, "window to the sparse layers 3-4"),
        ({}, {"kv_cache_config": {"max_attention_window": [64] * 5}}, "5 entries, but the model has 4"),
    ],
)
def test_settings_that_do_not_fit_the_model(tmp_path, config, keys, message):
    with pytest.raises(ConfigError, match=message):
        describe(write_checkpoint(tmp_path, **config), **keys)


@pytest.mark.parametrize(
    ("kind", "idle"),
    [
        ("NGram", {"speculative_model", "eagle3_one_model", "eagle3_layers_to_capture"}),
        ("Draft_Target", {"max_matching_ngram_size", "eagle3_one_model", "eagle3_layers_to_capture"}),
        ("Eagle3", {"max_matching_ngram_size"}),
    ],
)
def test_the_keys_of_another_drafter_are_named_as_having_no_effect(tmp_path, kind, idle):
    keys = {"speculative_model": tmp_path, "max_matching_ngram_size": 3, "is_public_pool": True}
    keys |= {"eagle3_one_model": False, "eagle3_layers_to_capture": {1}}
    settings = Settings.build(model="m", speculative_config=NGRAM | keys | {"decoding_type": kind})
    assert set(settings.ignored_keys) == {f"speculative_config.{key}" for key in {*idle, "is_public_pool"}}


@pytest.mark.parametrize(
    ("sm", "triton", "starts"),
    [
        (107, "3.6.0", False),
        (107, "3.8.1", False),
        (107, "3.9.0", True),
        (107, "3.10.0", True),
        (103, "3.6.0", True),
    ],
)
def test_a_triton_too_old_for_this_machine_is_a_setup_error(tmp_path, monkeypatch, sm, triton, starts):
    monkeypatch.setattr("fmha_serve.engine.deployment.detect_device", lambda: describe_gpu(sm))
    monkeypatch.setattr("fmha_serve.selector.rules.metadata.version", lambda name: triton)
    model = write_checkpoint(tmp_path)
    assert describe(model, describe_gpu(sm)).routes.routes  # another node has its own Triton
    if starts:
        assert describe(model, device=None).routes.routes
    else:
        with pytest.raises(SetupError, match=rf"Triton {triton} .* SM107.*\nFix: pip install 'triton>=3.9'"):
            describe(model, device=None)
