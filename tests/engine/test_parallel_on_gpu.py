"""Two ranks under CUDA graphs. Where there is one GPU, they share it."""

import pytest

from tests.engine.driving import generate, greedy, random_prompts, start_engine
from tests.engine.oracle import assert_matches, logits_by
from tests.engine.test_parallel import LAYOUTS, MTP
from tests.engine.warm_ranks import parallel_engine
from tests.models import deepseek_models
from tests.models.tiny_models import save_tiny_model

pytestmark = pytest.mark.gpu

ON_GPU = {
    "device": "cuda",
    "dtype": "bfloat16",
    "max_batch_size": 4,
    "max_num_tokens": 48,
    "max_seq_len": 256,
    "cuda_graph_config": {"batch_sizes": [1, 4]},
    "cache": {"tokens_per_block": 64},
}
PROMPTS, PARAMS = random_prompts(20, 130, 1, 47, 64), greedy(24, logprobs=5)
NEAR_TIE = 0.2
"""Ranks round their parts to BF16 before the sum, which can turn a choice between tokens this close."""


def run(engine):
    """In the last, a data-parallel rank has no work."""
    return generate(engine, PROMPTS, PARAMS) + generate(engine, PROMPTS[:1], PARAMS)


def assert_same_answers(model, results, expected):
    assert_matches(logits_by(model), PROMPTS + PROMPTS[:1], results)
    for ours, theirs in zip(results, expected, strict=True):
        for token, wanted, scores in zip(ours.tokens, theirs.tokens, theirs.logprobs, strict=True):
            if token != wanted:
                assert scores.logprob - dict(scores.top)[token] < NEAR_TIE
                break
    print(
        "Identical:",
        sum(a.tokens == b.tokens for a, b in zip(results, expected, strict=True)),
        "of",
        len(results),
    )


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen3")
    return folder, save_tiny_model("qwen3-yarn", folder), run(start_engine(folder, **ON_GPU))


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    folder, keys = tmp_path_factory.mktemp("v3"), deepseek_models.V3
    model = deepseek_models.build(keys)
    deepseek_models.publish(model, keys, folder, more=deepseek_models.Mtp(model, keys).tensors())
    return folder, model, run(start_engine(folder, **ON_GPU, **MTP))


@pytest.mark.parametrize("name", ["tp2", "tp1_pp2", "dep2"])
def test_a_dense_model_gives_one_ranks_answers(dense, name):
    folder, model, expected = dense
    with parallel_engine(folder, **LAYOUTS[name], **ON_GPU) as engine:
        assert_same_answers(model, run(engine), expected)


@pytest.mark.parametrize("name", ["dep2", "tp1_pp2", "tp2_ep2"])
def test_experts_with_mtp_give_one_ranks_answers(experts, name):
    folder, model, expected = experts
    with parallel_engine(folder, **LAYOUTS[name], **ON_GPU, **MTP) as engine:
        assert_same_answers(model, run(engine), expected)
        assert engine.stats.num_verify_steps > 0
