"""Ranks in real processes, over gloo, against one rank."""

from dataclasses import replace
from types import MappingProxyType

import numpy as np
import pytest

from fmha_serve.engine.sampling_params import SamplingParams
from tests.engine.chat_models import EOS, write_tokenizer
from tests.engine.drafting import speculation
from tests.engine.driving import MIXED_PARAMS, PROMPTS, drain, generate, greedy, start_engine
from tests.engine.warm_ranks import (
    grammars_failing_at_x,
    less_memory_on_rank_1,
    padded_as_by_graphs,
    parallel_engine,
    preempting,
    refusing_pickles,
)
from tests.models import deepseek_models
from tests.models.tiny_models import assert_greedy, save_tiny_model

LAYOUTS = {
    "tp2": {"tensor_parallel_size": 2},
    "tp4": {"tensor_parallel_size": 4},
    "tp2_ep2": {"tensor_parallel_size": 2, "moe_expert_parallel_size": 2},
    "tp4_moetp2_ep2": {"tensor_parallel_size": 4, "moe_tensor_parallel_size": 2},
    "dep2": {"tensor_parallel_size": 2, "enable_attention_dp": True},
    "dep4": {"tensor_parallel_size": 4, "enable_attention_dp": True},
    "tp1_pp2": {"pipeline_parallel_size": 2},
    "tp2_pp2": {"tensor_parallel_size": 2, "pipeline_parallel_size": 2},
}
CHUNKED = {"max_num_tokens": 24, "max_seq_len": 112}
MTP = {"speculative_config": {"decoding_type": "MTP", "max_draft_len": 3}}
PARAMS = [replace(each, max_tokens=8 + at, min_tokens=0) for at, each in enumerate(MIXED_PARAMS)]
PARAMS[3] = replace(PARAMS[3], prompt_logprobs=1)


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    """With experts, and an MTP layer that has some too."""
    keys, folder = (
        deepseek_models.V3 | {"num_attention_heads": 4, "num_key_value_heads": 4},
        tmp_path_factory.mktemp("v3"),
    )
    model = deepseek_models.build(keys)
    deepseek_models.publish(model, keys, folder, more=deepseek_models.Mtp(model, keys).tensors())
    return folder, generate(start_engine(folder), PROMPTS, PARAMS)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """Only its first layer keeps whole contexts, so stages have unlike caches."""
    folder = tmp_path_factory.mktemp("qwen")
    save_tiny_model("qwen3-tied-window", folder, {"num_hidden_layers": 3})
    return folder, generate(start_engine(folder), PROMPTS, MIXED_PARAMS)


def assert_same(results, expected):
    for ours, theirs in zip(results, expected, strict=True):
        assert ours.tokens == theirs.tokens
        for scores in (lambda each: each.logprobs, lambda each: each.first.prompt_logprobs or ()):
            assert [each.logprob for each in scores(ours)] == pytest.approx(
                [each.logprob for each in scores(theirs)], abs=1e-3
            )


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_gives_one_ranks_tokens_with_chunks_and_mtp(deepseek, name):
    folder, expected = deepseek
    with parallel_engine(folder, padded_as_by_graphs, **LAYOUTS[name], **CHUNKED, **MTP) as engine:
        assert_same(generate(engine, PROMPTS, PARAMS), expected)
        assert engine.stats.num_verify_steps > 0
        assert engine.stats.num_output_tokens == sum(len(each.tokens) for each in expected)
        # Under attention DP, all other ranks now have no work.
        assert_same(generate(engine, PROMPTS[3:4], PARAMS[3]), expected[3:4])
        table = engine.routes()
    assert table["layout"] == name
    assert all(row["calls"] > 0 for row in table["routes"] if row["phase"] != "decode")


@pytest.mark.parametrize(
    "keys",
    [
        {"pipeline_parallel_size": 3},
        LAYOUTS["tp1_pp2"] | {"disable_overlap_scheduler": True},
        LAYOUTS["tp1_pp2"] | {"speculative_config": {"decoding_type": "NGram", "max_draft_len": 2}},
        LAYOUTS["tp2"],
    ],
    ids=["pp3", "pp2 with no overlap", "pp2 with NGram", "tp2"],
)
def test_ranks_preempt_alike_in_the_least_of_their_caches(qwen, keys):
    folder, expected = qwen
    with parallel_engine(folder, preempting, less_memory_on_rank_1, **keys, **CHUNKED) as engine:
        assert_same(generate(engine, PROMPTS, MIXED_PARAMS), expected)
        assert engine.stats.num_preemptions > 0


def test_a_pipeline_counts_each_layers_calls_once(qwen):
    folder, _ = qwen
    alone = start_engine(folder)
    with parallel_engine(folder, **LAYOUTS["tp2_pp2"]) as engine:
        for each in (alone, engine):
            generate(each, [[5, 6, 7]], greedy(4))
        assert engine.routes()["routes"] == [
            row | {"passed_over": ours["passed_over"]}
            for row, ours in zip(alone.routes()["routes"], engine.routes()["routes"], strict=True)
        ]


def test_any_valid_request_crosses_to_the_ranks_and_back_with_no_pickle(qwen):
    class OurParams(SamplingParams):
        """No rank can import it."""

    folder, lone_surrogate = qwen[0], "\ud800"
    biases = {np.int64(token): np.float32(token / 256) for token in range(256)}
    params = [
        OurParams(max_tokens=3, seed=np.uint64(2**64 - 1), stop=lone_surrogate, logit_bias=biases),
        # Its answer outgrows the head of a message, as the step's question does.
        greedy(3, prompt_logprobs=20, logit_bias=biases, response_format=MappingProxyType({"type": "text"})),
    ]
    prompts = [PROMPTS[0], PROMPTS[3]]
    with parallel_engine(folder, refusing_pickles, **LAYOUTS["dep2"]) as engine:
        results = generate(engine, prompts, params, salt=lone_surrogate)
    assert_same(results, generate(start_engine(folder), prompts, params))
    assert [len(each.top) for each in results[1].first.prompt_logprobs] == [20] * 69


def test_ranks_agree_on_unseeded_draws_and_on_aborts(deepseek):
    folder, expected = deepseek
    with parallel_engine(folder, **LAYOUTS["tp2"], **CHUNKED, **MTP) as engine:
        for index in range(3):
            engine.add(index, PROMPTS[0], greedy(12, temperature=1.0))
        engine.add(3, PROMPTS[1], PARAMS[1])
        early = [output for _ in range(4) for output in engine.step() if output.request_id == 3]
        engine.abort(2)
        results = drain(engine)
    assert results.keys() == {0, 1, 3}
    assert results[0].tokens != results[1].tokens
    assert [token for output in early for token in output.token_ids] + results[3].tokens == expected[1].tokens


@pytest.mark.parametrize(("kind", "name"), [("Eagle3", "tp2"), ("Eagle3", "dep2"), ("Draft_Target", "tp2")])
def test_a_draft_checkpoint_changes_nothing(tmp_path, kind, name):
    target = save_tiny_model("llama", tmp_path / "target", {"head_dim": 16})
    config, _ = speculation(kind, target, tmp_path)
    with parallel_engine(
        tmp_path / "target", **LAYOUTS[name], **CHUNKED, speculative_config=config
    ) as engine:
        for prompt, result in zip(PROMPTS, generate(engine, PROMPTS[:3], greedy(10)), strict=False):
            assert_greedy(target, prompt, result.tokens)
        assert engine.stats.num_drafted_tokens > 0


@pytest.mark.parametrize("name", ["tp2_pp2", "dep2"])
def test_grammars_hold_and_one_that_fails_ends_its_request_alone(tmp_path, name):
    tokenizer = write_tokenizer(tmp_path)
    save_tiny_model("llama", tmp_path, {"vocab_size": 320, "eos_token_id": tokenizer.token_to_id(EOS)})
    grammars = ["start: /(ab|cd){6}[0-9]{3}/", "start: missing", "start: /x{30}/"]
    params = [*(SamplingParams(grammar=each, seed=1) for each in grammars), greedy(20)]
    expected = generate(start_engine(tmp_path), PROMPTS[:4], params)
    with parallel_engine(tmp_path, grammars_failing_at_x, **LAYOUTS[name]) as engine:
        results = generate(engine, PROMPTS[:4], params)
    assert [each.last.finish_reason for each in results] == ["stop", "error", "error", "length"]
    assert_same(results[::3], expected[::3])
