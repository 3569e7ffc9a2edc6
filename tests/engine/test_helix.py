"""Helix in real processes, over gloo, against one rank. Pages hold 16 tokens, so the prompts of 15, 16 and 1
leave ranks empty, and their verify groups cross onto an empty one."""

# ruff: noqa: F811

from dataclasses import replace

import pytest

from tests.config.checkpoints import run_cli
from tests.engine.driving import PROMPTS, generate, greedy, start_engine
from tests.engine.oracle import NGRAM, PLATFORM, assert_matches, logits_by
from tests.engine.test_parallel import CHUNKED, MTP, PARAMS, assert_same, deepseek  # noqa: F401
from tests.engine.warm_ranks import padded_as_by_graphs, parallel_engine, preempting
from tests.models import deepseek_models
from tests.models.test_kimi import k3  # noqa: F401

# A draft is drawn with the target's noise. If that outweighs the logits, a random layer is often right.
NOISY = greedy(20, temperature=4.0, seed=0, logprobs=1)


@pytest.fixture(scope="module")
def drafted(deepseek):
    engine = start_engine(deepseek[0], **CHUNKED, **MTP)
    return generate(engine, PROMPTS[:2], NOISY), engine.stats.num_accepted_tokens


@pytest.mark.parametrize(("ranks", "plants"), [(2, [padded_as_by_graphs]), (4, [])], ids=["cp2", "cp4"])
def test_one_ranks_tokens_with_chunks_mtp_and_prefix_reuse(deepseek, drafted, ranks, plants):
    (folder, expected), (noisy, num_accepted) = deepseek, drafted
    with parallel_engine(folder, *plants, context_parallel_size=ranks, **CHUNKED, **MTP) as engine:
        assert_same(generate(engine, PROMPTS[:2], NOISY, salt="noisy"), noisy)
        assert engine.stats.num_accepted_tokens == num_accepted > 10
        assert_same(generate(engine, PROMPTS[3:5], PARAMS[3:5]), expected[3:5])
        [again] = generate(engine, [PROMPTS[3]], replace(PARAMS[3], prompt_logprobs=None))
    assert (again.tokens, again.last.num_cached_tokens) == (expected[3].tokens, 64)


def test_preemption_with_an_fp8_cache(deepseek):
    folder, cache, params = deepseek[0], {"dtype": "fp8"}, greedy(24, logprobs=1)
    expected = generate(start_engine(folder, cache), PROMPTS[2:4], params)
    keys = {"cache": cache | {"max_tokens": 128}, "context_parallel_size": 2} | CHUNKED
    with parallel_engine(folder, preempting, **keys) as engine:
        results = generate(engine, PROMPTS[2:4], params)
        assert engine.stats.num_preemptions
    assert [each.tokens for each in results] == [each.tokens for each in expected]


@pytest.mark.parametrize(("tp", "cp"), [(1, 4), (2, 2)])
def test_k3_mixes_split_contexts_with_split_states(k3, tp, cp):
    prompts, params = [PROMPTS[0], PROMPTS[3]], greedy(5, logprobs=1)
    keys = {"tensor_parallel_size": tp, "context_parallel_size": cp, "moe_expert_parallel_size": 4}
    with parallel_engine(k3[1], **keys, **CHUNKED) as engine:
        assert_same(generate(engine, prompts, params), generate(start_engine(k3[1]), prompts, params))


@pytest.mark.gpu
def test_two_ranks_on_gpus_match_transformers_under_graphs(tmp_path):
    """Where there is one GPU, they share it."""
    shape = deepseek_models.V3 | {"first_k_dense_replace": 2}
    model = deepseek_models.build(shape)
    keys = PLATFORM | CHUNKED | {"context_parallel_size": 2, "speculative_config": NGRAM, "max_batch_size": 4}
    keys["cuda_graph_config"] = {"batch_sizes": [1, 4]}
    with parallel_engine(deepseek_models.publish(model, shape, tmp_path), **keys) as engine:
        results = generate(engine, PROMPTS, greedy(40, logprobs=20, temperature=0.7, seed=0))
        assert all(row["calls"] and row["library"] == "native" for row in engine.routes()["routes"])
    assert_matches(logits_by(model), PROMPTS, results)


def test_check_gives_a_ranks_share_of_the_cache(deepseek, capsys):
    for ranks in (1, 4):
        printed = run_cli(capsys, "check", deepseek[0], "--sm", 90, "--cp_size", ranks).out
        assert f"KV cache: {2 * (256 + 64) * 2 // ranks:,} bytes per token per rank" in printed
        assert "Warning" not in printed
