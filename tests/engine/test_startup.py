"""Start-up with each kind of layer, on random weights."""

import copy
import logging

import pytest
import torch

from fmha_serve.core.batch import BatchLimits
from fmha_serve.engine.warmup import WarmUp
from tests.config.checkpoints import write_checkpoint
from tests.engine.driving import generate, greedy, random_prompts, start_engine
from tests.engine.oracle import NGRAM
from tests.models.deepseek_models import V3
from tests.models.expert_models import GPT_OSS, M3
from tests.models.test_kimi import K3_TEXT

MILLION = 2**20
CONFIGS = {
    "gpt-oss": GPT_OSS | {"architectures": ["GptOssForCausalLM"]},
    "m3": M3 | {"architectures": ["MiniMaxM3SparseForCausalLM"]},
    "deepseek": V3,
    "k3": K3_TEXT | {"model_max_length": MILLION},
}


def start(family, folder, cache, **keys):
    model = write_checkpoint(folder, copy.deepcopy(CONFIGS[family]), max_position_embeddings=MILLION)
    return start_engine(model, {"tokens_per_block": 128} | cache, load_format="dummy", **keys)


def test_memory_bounds_the_requests_that_hold_a_state(tmp_path, caplog):
    state, page = 3 * 16 * 32 * (32 + 3 * 3) * 4, 2 * 128 * (128 + 64) * 4
    cache = {"max_tokens": None, "max_gpu_total_bytes": 3 * (state + page)}
    with caplog.at_level(logging.INFO):
        engine = start("k3", tmp_path, cache, max_seq_len=128)
    assert "states of 3 sequences" in caplog.text and "Prefix reuse is off" in caplog.text
    results = generate(engine, random_prompts(20) * 7, greedy(5))
    assert engine.stats.num_steps == 3 * 5
    assert [result.tokens for result in results] == [results[0].tokens] * 7


def test_the_largest_step_attends_once_for_each_route(tmp_path, monkeypatch):
    engine = start("k3", tmp_path, {}, max_seq_len=128)
    [attention], runner, attended = engine._attentions, engine._runner, []
    run = attention._run
    monkeypatch.setattr(attention, "_run", lambda layer, *rest: attended.append(layer) or run(layer, *rest))
    prefill, decode = WarmUp(BatchLimits(4, 16, 128), 128, num_groups=2).largest_steps()
    assert [request.num_computed for request in decode.decodes] == [128, 1, 1, 1]
    with attention.last_layers_only():
        runner.forward(prefill)
    runner.forward(prefill)
    assert attended == [3, 4, *range(5)]


@pytest.mark.gpu
@pytest.mark.parametrize("family", CONFIGS)
def test_with_a_context_of_a_million_tokens_nothing_compiles_after_ready(tmp_path, family, monkeypatch):
    import triton

    keys = {"device": "cuda", "dtype": "bfloat16", "max_num_tokens": 3000, "max_seq_len": MILLION}
    keys |= {"cuda_graph_config": {"batch_sizes": [1, 4]}, "max_batch_size": 40}
    if family == "m3":
        keys |= {"speculative_config": NGRAM}
    engine = start(family, tmp_path, {"max_tokens": MILLION}, **keys)
    compiled, replays, replay = [], [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **what: compiled.append(what["repr"]))
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(graph) or replay(graph))
    for lengths in ([1], [100], [700, 3], [2500], [20_000, 9, 300], [5, 33, 64, 200] * 10):
        results = generate(engine, random_prompts(*lengths, seed=len(lengths)), greedy(6))
        assert {result.last.finish_reason for result in results} == {"length"}
    assert replays and compiled == []
