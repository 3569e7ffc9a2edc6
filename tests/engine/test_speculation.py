"""Whatever the drafter, the output is that of plain decoding."""

import math
from bisect import bisect
from collections import Counter

import pytest
import torch

from fmha_serve.core.batch import BatchLimits
from fmha_serve.core.errors import ConfigError
from fmha_serve.engine.sampling import sampler
from fmha_serve.engine.speculation import model_drafters
from fmha_serve.engine.warmup import WarmUp
from fmha_serve.models.products.linear import PlainLinear
from tests.engine.drafting import DRAFT_LEN, KINDS, save_blurred_copy, speculation, watch_drafts
from tests.engine.driving import (
    MIXED_PARAMS,
    PROMPTS,
    admit_until_full,
    generate,
    greedy,
    pretend_graphs,
    random_prompts,
    start_engine,
)
from tests.models.tiny_models import assert_greedy, save_tiny_model

WITH_MODELS = KINDS[1:]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("target")


@pytest.fixture(scope="module", autouse=True)
def model(folder):
    return save_tiny_model("llama", folder)


@pytest.fixture(scope="module")
def drafters(model, tmp_path_factory):
    return {kind: speculation(kind, model, tmp_path_factory.mktemp("draft")) for kind in KINDS}


@pytest.fixture(scope="module")
def plain(folder):
    return start_engine(folder)


@pytest.fixture(scope="module")
def plain_results(plain):
    return generate(plain, PROMPTS, MIXED_PARAMS)


@pytest.fixture(scope="module")
def perfect(folder):
    """The target drafts for itself."""
    config = {"decoding_type": "Draft_Target", "max_draft_len": DRAFT_LEN, "speculative_model": str(folder)}
    return start_engine(folder, speculative_config=config)


def assert_same_results(results, expected):
    assert [each.tokens for each in results] == [each.tokens for each in expected]
    for ours, theirs in zip(results, expected, strict=True):
        assert ours.last.finish_reason == theirs.last.finish_reason
        for (logprob, top), (plain_logprob, plain_top) in zip(ours.logprobs, theirs.logprobs, strict=True):
            assert logprob == pytest.approx(plain_logprob, abs=1e-4)
            assert dict(top) == pytest.approx(dict(plain_top), abs=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_chunks_graphs_and_reuse_change_no_output(folder, drafters, plain_results, kind, monkeypatch):
    for module in (sampler, model_drafters):
        monkeypatch.setattr(module, "ROWS_PER_PICK", 5)
    engine = start_engine(folder, speculative_config=drafters[kind][0], max_num_tokens=32)
    assert_same_results(generate(engine, PROMPTS, MIXED_PARAMS), plain_results)
    replayed_sizes = pretend_graphs(engine, [2, 5], [24, 32])
    results = generate(engine, PROMPTS, MIXED_PARAMS)
    assert_same_results(results, plain_results)
    assert [each.last.num_cached_tokens for each in results] == [0, 0, 16, 64, 0, 32]
    assert {5 * (1 + DRAFT_LEN), 32} <= replayed_sizes
    assert 0 < engine.stats.num_accepted_tokens < engine.stats.num_drafted_tokens
    calls = {(row["role"], row["phase"]): row["calls"] for row in engine.routes()["routes"]}
    assert calls["target", "verify"]
    if kind != "NGram":
        assert all(calls["draft", phase] for phase in ("prefill", "decode", "verify"))


@pytest.mark.parametrize("kind", KINDS)
def test_preemption_changes_no_output(folder, drafters, plain_results, kind, monkeypatch):
    admit_until_full(monkeypatch)
    keys = {"speculative_config": drafters[kind][0], "max_num_tokens": 32}
    engine = start_engine(folder, {"max_tokens": 160}, disable_overlap_scheduler=kind == "Eagle3", **keys)
    assert_same_results(generate(engine, PROMPTS, MIXED_PARAMS), plain_results)
    assert engine.stats.num_preemptions and engine.stats.num_verify_steps


@pytest.mark.parametrize("kind", WITH_MODELS)
def test_a_drafters_cache_is_right_after_chunks_reuse_and_preemption(folder, drafters, kind, monkeypatch):
    admit_until_full(monkeypatch)
    config, expected_draft = drafters[kind]
    engine = start_engine(folder, {"max_tokens": 96}, speculative_config=config, max_num_tokens=20)
    seen = watch_drafts(engine)
    # The first two share two pages but not the token after them. The third shares that too.
    shared, tail, other_tail = random_prompts(32, 9, 14)
    prompts = [shared + tail, shared + other_tail, shared + tail[:1] + other_tail[:6]]
    results = generate(engine, prompts, greedy(20))
    generate(engine, [prompts[0] + results[0].tokens], greedy(4))  # on pages that verify steps wrote
    assert engine.stats.num_preemptions and engine.stats.num_cached_tokens >= 80
    assert len(seen) > 15
    for history, draft in seen:
        assert draft == expected_draft(history)


@pytest.mark.parametrize("kind", WITH_MODELS[:2])
def test_above_max_concurrency_a_drafter_only_keeps_up(folder, drafters, kind):
    config, expected_draft = drafters[kind]
    engine = start_engine(folder, speculative_config=config | {"max_concurrency": 1})
    seen = watch_drafts(engine)
    generate(engine, PROMPTS[:2], [greedy(12), greedy(6)])
    assert len(seen[0][0]) == len(PROMPTS[0]) + 6
    assert all(draft == expected_draft(history) for history, draft in seen)


def test_a_drafter_with_the_targets_logits_is_always_accepted_even_when_sampling(perfect, plain):
    before = perfect.stats
    params = [greedy(13), greedy(13, temperature=1.5, top_p=0.9, seed=4), greedy(13, temperature=1.0)]
    results = generate(perfect, PROMPTS[:3], params)
    assert_same_results(results[:2], generate(plain, PROMPTS[:2], params))
    assert perfect.stats.num_steps - before.num_steps == 1 + 12 // (1 + DRAFT_LEN)
    verified = perfect.stats.num_verify_steps - before.num_verify_steps  # other tests share the engine
    assert perfect.stats.num_accepted_tokens - before.num_accepted_tokens == verified * DRAFT_LEN > 0


def test_stops_and_lengths_fall_anywhere_in_an_accepted_draft(perfect, plain):
    unstopped = generate(plain, PROMPTS[3:4], greedy(9))[0].tokens
    params = [
        greedy(max_tokens, stop_token_ids=[stop], min_tokens=min(min_tokens, max_tokens), logprobs=1)
        for max_tokens in range(1, 10)
        for stop in unstopped[1:5]
        for min_tokens in (0, 4)
    ]
    prompts = PROMPTS[3:4] * len(params)
    assert_same_results(generate(perfect, prompts, params), generate(plain, prompts, params))


@pytest.mark.parametrize("kind", KINDS[:3])
@pytest.mark.parametrize("limit", [{"cache": {"max_tokens": 48}}, {"max_seq_len": 48}])
def test_requests_run_to_the_end_of_the_context_and_the_pool(folder, model, drafters, kind, limit):
    engine = start_engine(folder, speculative_config=drafters[kind][0], **limit)
    prompts = random_prompts(30, 43, 46, 47)
    for prompt, result in zip(prompts, generate(engine, prompts, greedy(None)), strict=True):
        assert len(prompt + result.tokens) == 48
        assert_greedy(model, prompt, result.tokens)


@pytest.mark.parametrize("vocab_size", [200, 320])
def test_the_vocabularies_may_be_padded_differently(folder, model, plain_results, tmp_path, vocab_size):
    save_blurred_copy(model, tmp_path, vocab_size)
    config = {"decoding_type": "Draft_Target", "max_draft_len": 2, "speculative_model": str(tmp_path)}
    engine = start_engine(folder, speculative_config=config)
    assert_same_results(generate(engine, PROMPTS, MIXED_PARAMS), plain_results)
    assert engine.stats.num_accepted_tokens


@pytest.mark.parametrize("kind", KINDS[:2])
def test_sampled_sequences_follow_the_targets_distribution(folder, model, drafters, kind):
    """Against transformers' probability of each sequence, by a chi-squared test that fails once in 10^6."""
    prompt, count, length = [5, 9, 7, 5, 7, 9, 9], 700, 3
    bias = dict.fromkeys((5, 7, 9), 20.0 if kind == "NGram" else 0.0)  # so that its drafts are often right
    expected = {(): 1.0}
    for _ in range(length):
        logits = model(torch.tensor([prompt + list(each) for each in expected])).logits[:, -1].detach()
        logits[:, list(bias)] += torch.tensor(list(bias.values()))
        top = (logits / 2).topk(3)
        expected = {
            (*before, token): chance * share
            for (before, chance), tokens, shares in zip(
                expected.items(), top.indices.tolist(), top.values.softmax(-1).tolist(), strict=True
            )
            for token, share in zip(tokens, shares, strict=True)
        }
    engine = start_engine(folder, speculative_config=drafters[kind][0], max_batch_size=128)
    params = [greedy(length, temperature=2.0, top_k=3, logit_bias=bias, seed=seed) for seed in range(count)]
    seen = Counter(tuple(each.tokens) for each in generate(engine, [prompt] * count, params))
    assert seen.keys() <= expected.keys()
    statistic = sum((seen[each] - count * p) ** 2 / (count * p) for each, p in expected.items())
    assert torch.special.gammaincc(torch.tensor((len(expected) - 1) / 2), torch.tensor(statistic / 2)) > 1e-6
    assert 1.2 < engine.stats.acceptance_length < DRAFT_LEN + 0.8


@pytest.mark.parametrize("kind", WITH_MODELS)
@pytest.mark.parametrize("kv_dtype", ["fp8", "nvfp4"])
def test_drafters_run_on_random_weights_and_quantized_caches(folder, drafters, kind, kv_dtype):
    keys = {"cache": {"dtype": kv_dtype}, "load_format": "dummy"}
    engine = start_engine(folder, speculative_config=drafters[kind][0], **keys)
    [result] = generate(engine, PROMPTS[:1], greedy(6, logprobs=0))
    assert len(result.tokens) == 6 and all(math.isfinite(each.logprob) for each in result.logprobs)
    assert {row["kv_dtype"] for row in engine.routes()["routes"] if row["role"] == "draft"} == {kv_dtype}


@pytest.mark.parametrize(
    ("kind", "keys", "message"),
    [
        ("Eagle3", {"decoding_type": "Draft_Target"}, "its decoding_type is Eagle3"),
        ("Draft_Target", {"decoding_type": "Eagle3"}, "its decoding_type is Draft_Target"),
        ("Eagle3", {"eagle3_layers_to_capture": [0, 2]}, r"layers \[0, 2\] from a model of 2"),
        ("Eagle3", {"eagle3_layers_to_capture": [-1, 0, 0]}, "fc.weight .* has the shape"),
    ],
)
def test_a_drafter_that_does_not_suit_the_target_is_refused(folder, drafters, kind, keys, message):
    with pytest.raises(ConfigError, match=message):
        start_engine(folder, speculative_config=drafters[kind][0] | keys)


@pytest.mark.parametrize(
    ("kind", "draft_len", "max_requests", "max_tokens"),
    [("NGram", 1, 4, 33), ("Draft_Target", 7, 16, 128), ("Eagle3", 7, 16, 128), ("Eagle3", 2, 40, 70)],
)
def test_the_warm_up_reaches_each_size_of_each_product(
    folder, drafters, monkeypatch, kind, draft_len, max_requests, max_tokens
):
    """On a GPU, each range of rows has a kernel of its own, which must not be built after ready."""
    config = drafters[kind][0] | {"max_draft_len": draft_len}
    keys = {"max_batch_size": max_requests, "max_num_tokens": max_tokens}
    engine, reached = start_engine(folder, speculative_config=config, **keys), set()

    def noting(product):
        def run(linear, *tensors):
            reached.add((linear, bisect([2, 33, 65], len(tensors[0]))))
            return product(linear, *tensors)

        return run

    for name in ("__call__", "add_to"):
        monkeypatch.setattr(PlainLinear, name, noting(getattr(PlainLinear, name)))
    for step in WarmUp(BatchLimits(max_requests, max_tokens, 512), 16, draft_len).steps_of_every_size():
        list(engine._runner.sample(engine._runner.forward(step)).wait())
    warmed = reached.copy()
    generate(engine, random_prompts(*[2] * max_requests), [greedy(2 + n) for n in range(max_requests)])
    for prompt in random_prompts(1, 20, 50, 100):
        generate(engine, [prompt], greedy(2, prompt_logprobs=0))
    assert reached == warmed
