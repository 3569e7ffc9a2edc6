"""Layers that give back the pages behind their windows, against transformers. On a GPU, if there is one."""

import logging

import pytest

from tests.engine.drafting import watch_drafts
from tests.engine.driving import generate, greedy, pretend_graphs, random_prompts, start_engine
from tests.engine.oracle import HAS_GPU, NGRAM, PLATFORM, assert_matches, logits_by
from tests.models.tiny_models import save_tiny_model

WINDOW = 24
PARAMS = greedy(40, logprobs=20)
GRAPHS = {"cuda_graph_config": {"batch_sizes": [1, 4]}} if HAS_GPU else {}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    def save(variant, **sizes):
        folder = tmp_path_factory.mktemp(variant)
        return save_tiny_model(variant, folder, sizes), folder

    return {
        "all": save("mistral-window"),
        "half": save("qwen2-window"),
        "most": save("qwen2-window", num_hidden_layers=3),
        "none": save("qwen2-window", use_sliding_window=False),
    }


def start(folder, cache, **keys):
    return start_engine(folder, cache, **PLATFORM | GRAPHS | {"max_batch_size": 4} | keys)


def served(engine, model, prompts):
    results = generate(engine, prompts, PARAMS)
    assert_matches(logits_by(model), prompts, results)
    return results


@pytest.mark.parametrize("speculation", [None, NGRAM])
def test_a_model_of_windows_alone_serves_a_context_longer_than_its_pool(saved, speculation):
    model, folder = saved["all"]
    engine = start(folder, {"max_tokens": 96}, max_seq_len=512, speculative_config=speculation)
    prompts = random_prompts(5, 300)
    results = served(engine, model, prompts)
    [again] = served(engine, model, [prompts[1] + results[1].tokens])
    assert again.last.num_cached_tokens == 336
    assert engine.stats.num_verify_steps or not speculation


def test_half_of_the_layers_in_windows_make_room_for_nearly_twice_the_context(saved, caplog):
    memory = {"max_tokens": None, "max_gpu_total_bytes": 256 * 2 * 2 * 2 * 64 * (2 if HAS_GPU else 4)}
    assert start(saved["none"][1], memory).max_seq_len == 256
    with caplog.at_level(logging.INFO):
        engine = start(saved["half"][1], memory)
    assert "512 tokens (0.00 GiB) for whole contexts and windows of 24" in caplog.text
    assert engine.max_seq_len == 512 - 48
    served(engine, saved["half"][0], random_prompts(engine.max_seq_len - 40))


@pytest.mark.parametrize("windows", ["half", "most"])
def test_requests_share_a_prefix_that_is_longer_than_the_window(saved, windows):
    model, folder = saved[windows]
    engine = start(folder, {"max_tokens": 1024}, max_num_tokens=64)
    if not HAS_GPU:
        pretend_graphs(engine, [4], [32])
    shared, *tails = random_prompts(160, 70, 3, 40)
    results = served(engine, model, [shared + tail for tail in tails])
    assert [result.last.num_cached_tokens for result in results] == [0, 160, 160]


@pytest.mark.parametrize(("target", "draft"), [("all", "none"), ("none", "half")])
def test_a_draft_model_with_other_windows_drafts_what_it_would_alone(saved, target, draft):
    config = {"decoding_type": "Draft_Target", "max_draft_len": 3, "speculative_model": str(saved[draft][1])}
    engine = start(saved[target][1], {"max_tokens": 256}, max_num_tokens=40, speculative_config=config)
    seen = watch_drafts(engine)
    served(engine, saved[target][0], random_prompts(90, 20))
    drafter = logits_by(saved[draft][0])
    right = [
        drafter([*history, *tokens[:-1]])[-3:].argmax(-1).tolist() == tokens for history, tokens in seen[::6]
    ]
    assert sum(right) >= len(right) * (0.6 if HAS_GPU else 1) > 0


def test_max_attention_window_gives_windows_to_a_model_without(saved):
    engine = start(saved["none"][1], {"max_attention_window": [512, WINDOW]}, max_num_tokens=64)
    served(engine, saved["half"][0], random_prompts(100))  # it has the same weights
