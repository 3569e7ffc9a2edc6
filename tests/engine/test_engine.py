import logging
import math

import pytest
import torch
from safetensors.torch import load_file, save_file

from fmha_serve.core.batch import BatchLimits
from fmha_serve.core.errors import RequestError, SetupError
from fmha_serve.engine.sampling import sampler
from fmha_serve.engine.sampling_params import SamplingParams
from fmha_serve.engine.warmup import WarmUp
from tests.engine.driving import (
    MIXED_PARAMS,
    PROMPTS,
    admit_until_full,
    drain,
    generate,
    greedy,
    pretend_graphs,
    random_prompts,
    start_engine,
)
from tests.models.tiny_models import EOS, assert_greedy, reference_logits, save_tiny_model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("llama")


@pytest.fixture(scope="module", autouse=True)
def model(folder):
    return save_tiny_model("llama", folder)


@pytest.fixture(scope="module")
def engine(folder):
    return start_engine(folder)


@pytest.fixture(scope="module")
def plain_outputs(folder, model):
    """Each request alone, with every optimisation off."""
    plain = start_engine(folder, {"enable_block_reuse": False}, disable_overlap_scheduler=True)
    outputs = [
        generate(plain, [prompt], params)[0].tokens
        for prompt, params in zip(PROMPTS, MIXED_PARAMS, strict=True)
    ]
    assert_greedy(model, PROMPTS[0], outputs[0])
    return outputs


def mixed_outputs(engine):
    return [result.tokens for result in generate(engine, PROMPTS, MIXED_PARAMS)]


@pytest.mark.parametrize("overlap", [True, False])
def test_batching_changes_no_output(folder, plain_outputs, overlap, monkeypatch):
    monkeypatch.setattr(sampler, "ROWS_PER_PICK", 4)
    engine = start_engine(folder, disable_overlap_scheduler=not overlap)
    assert mixed_outputs(engine) == plain_outputs
    assert engine.stats.num_steps == 40


@pytest.mark.parametrize("max_num_tokens", [7, 32])
def test_chunking_changes_no_output(folder, plain_outputs, max_num_tokens):
    engine = start_engine(folder, max_num_tokens=max_num_tokens)
    assert mixed_outputs(engine) == plain_outputs
    assert engine.stats.num_mixed_steps >= len(PROMPTS[3]) // max_num_tokens


def test_prefix_reuse_changes_no_output(engine, plain_outputs):
    mixed_outputs(engine)
    results = generate(engine, PROMPTS, MIXED_PARAMS)
    assert [result.tokens for result in results] == plain_outputs
    assert [result.last.num_cached_tokens for result in results] == [0, 0, 16, 64, 0, 32]


@pytest.mark.parametrize(("overlap", "reuse"), [(True, True), (True, False), (False, True)])
def test_preemption_changes_no_output(folder, plain_outputs, monkeypatch, overlap, reuse):
    admit_until_full(monkeypatch)
    cache = {"max_tokens": 160, "enable_block_reuse": reuse}
    engine = start_engine(folder, cache, disable_overlap_scheduler=not overlap, max_num_tokens=32)
    assert mixed_outputs(engine) == plain_outputs
    assert engine.stats.num_preemptions >= 2


def test_padding_to_graph_sizes_changes_no_output(folder, plain_outputs):
    engine = start_engine(folder, max_num_tokens=48)
    replayed_sizes = pretend_graphs(engine, [2, 5], [16, 40])
    assert mixed_outputs(engine) == plain_outputs  # full steps and 6 decodes run eagerly
    assert generate(engine, PROMPTS[:1], MIXED_PARAMS)[0].tokens == plain_outputs[0]
    assert replayed_sizes == {2, 5, 16, 40}


def test_the_next_step_is_launched_before_a_token_is_given(engine):
    steps_before = engine.stats.num_steps
    engine.add(0, PROMPTS[0], greedy(5))
    assert engine.step() == []
    assert len(engine.step()) == 1
    assert engine.stats.num_steps - steps_before == 2
    drain(engine)


@pytest.mark.parametrize("max_num_tokens", [40, 512])
def test_requests_that_arrive_together_compute_their_prefix_once(folder, model, max_num_tokens):
    engine = start_engine(folder, max_num_tokens=max_num_tokens)
    shared, *tails = random_prompts(96, 5, 6, 7)
    results = generate(engine, [shared + tail for tail in tails], greedy(4))
    for tail, result in zip(tails, results, strict=True):
        assert_greedy(model, shared + tail, result.tokens)
    assert engine.stats.num_computed_tokens == 96 + 5 + 6 + 7 + 3 * 3


def test_a_later_turn_reuses_the_output_of_an_earlier_one(engine, model):
    [prompt] = random_prompts(10, seed=1)
    conversation = prompt + generate(engine, [prompt], greedy(30))[0].tokens + [5]
    [result] = generate(engine, [conversation], greedy(4))
    assert result.last.num_cached_tokens == 32
    assert_greedy(model, conversation, result.tokens)


def test_pages_are_shared_within_a_salt_and_not_across(engine):
    hits = [generate(engine, [PROMPTS[3]], greedy(1), salt)[0].last.num_cached_tokens for salt in "aba"]
    assert hits == [0, 0, 64]


@pytest.mark.parametrize(
    ("fields", "length", "reason"),
    [
        ({"logit_bias": {EOS: 100}}, 1, "stop"),
        ({"logit_bias": {EOS: 100}, "min_tokens": 3}, 4, "stop"),
        ({"logit_bias": {EOS: 100}, "min_tokens": 6}, 6, "length"),
        ({"logit_bias": {EOS: 100}, "min_tokens": 5}, 6, "stop"),
        ({"logit_bias": {EOS: 100}, "ignore_eos": True}, 6, "length"),
        ({"logit_bias": {9: 100}, "stop_token_ids": [9], "ignore_eos": True}, 1, "stop"),
    ],
)
def test_each_way_of_ending(engine, fields, length, reason):
    [result] = generate(engine, PROMPTS[:1], SamplingParams(max_tokens=6, temperature=0, **fields))
    assert (len(result.tokens), result.last.finish_reason) == (length, reason)


def test_penalties_follow_their_definitions(engine, model):
    params = greedy(60, repetition_penalty=1.1, presence_penalty=0.3, frequency_penalty=-0.4)
    prompt = PROMPTS[3]
    output = generate(engine, [prompt], params)[0].tokens
    assert len(set(output)) < len(output) - 2  # some tokens count more than once
    for index, logits in enumerate(reference_logits(model, prompt, output).tolist()):
        for token in {*prompt, *output[:index]}:
            count = output[:index].count(token)
            logits[token] = logits[token] / 1.1 if logits[token] > 0 else logits[token] * 1.1
            logits[token] -= 0.3 * bool(count) - 0.4 * count
        assert output[index] == logits.index(max(logits))


def test_logprobs_describe_the_model_and_not_the_sampler(engine, model):
    params = [greedy(6, temperature=2.0, logit_bias={9: 4}, logprobs=count) for count in (3, None, 0, 20)]
    for each, result in zip(params, generate(engine, PROMPTS[:1] * 4, params), strict=True):
        assert len(result.logprobs) == (0 if each.logprobs is None else 6)
        expected = reference_logits(model, PROMPTS[0], result.tokens).log_softmax(-1)
        for token, reported, row in zip(result.tokens, result.logprobs, expected, strict=False):
            top = row.topk(each.logprobs)
            assert reported.logprob == pytest.approx(row[token].item(), abs=1e-4)
            assert [token for token, _ in reported.top] == top.indices.tolist()
            assert [value for _, value in reported.top] == pytest.approx(top.values.tolist(), abs=1e-4)


@pytest.mark.parametrize("max_num_tokens", [11, 512])
def test_a_prompt_is_scored_whole_whatever_is_cached_cut_or_preempted(
    folder, model, monkeypatch, max_num_tokens
):
    admit_until_full(monkeypatch)
    monkeypatch.setattr(sampler, "ROWS_PER_PICK", 7)
    engine = start_engine(folder, {"max_tokens": 112}, max_num_tokens=max_num_tokens)
    pretend_graphs(engine, [2], [8])
    prompts, counts = [PROMPTS[0], PROMPTS[3], PROMPTS[3], PROMPTS[4], PROMPTS[2]], [None, 2, 0, 1, 20]
    results = generate(engine, prompts, [greedy(30, prompt_logprobs=count) for count in counts])
    assert engine.stats.num_preemptions
    assert results[0].first.prompt_logprobs is None
    for prompt, count, result in list(zip(prompts, counts, results, strict=True))[1:]:
        assert_greedy(model, prompt, result.tokens)
        assert result.last.prompt_logprobs is None
        expected = reference_logits(model, prompt[:1], prompt[1:]).log_softmax(-1)[: len(prompt) - 1]
        for token, reported, row in zip(prompt[1:], result.first.prompt_logprobs, expected, strict=True):
            assert reported.logprob == pytest.approx(row[token].item(), abs=1e-4)
            assert [token for token, _ in reported.top] == row.topk(count).indices.tolist()


def test_without_a_seed_output_varies_across_restarts(folder):
    outputs = []
    for _ in range(2):
        torch.manual_seed(0)
        outputs += generate(start_engine(folder), PROMPTS[:1] * 2, greedy(12, temperature=1.5))
    assert len({tuple(result.tokens) for result in outputs}) == 4


@pytest.mark.parametrize("steps_before", range(7))
def test_an_abort_at_any_moment_frees_its_pages_and_spares_the_rest(folder, model, steps_before):
    engine = start_engine(folder, max_num_tokens=24)
    engine.add(1, PROMPTS[3], greedy(20))
    for _ in range(steps_before):
        engine.step()
    engine.abort(1)
    engine.abort(1)
    engine.add(1, PROMPTS[3][:40], greedy(5))
    output = drain(engine)[1].tokens
    assert len(output) == 5
    assert_greedy(model, PROMPTS[3][:40], output)


@pytest.mark.parametrize("params", [greedy(5), greedy(5, temperature=1.0, top_p=0.5, logprobs=2)])
def test_logits_that_are_not_finite_fail_their_request_alone(tmp_path, params):
    model = save_tiny_model("llama", tmp_path)
    tensors = {name: each.clone() for name, each in load_file(tmp_path / "model.safetensors").items()}
    tensors["model.embed_tokens.weight"][1] = math.nan
    save_file(tensors, tmp_path / "broken")
    (tmp_path / "broken").replace(tmp_path / "model.safetensors")
    engine = start_engine(tmp_path)
    failed, spared = generate(engine, [[5, 1] * 14, PROMPTS[0]], [params, greedy(5)])
    assert (failed.tokens, failed.last.finish_reason) == ([], "error")
    assert "not finite" in failed.last.error
    assert_greedy(model, PROMPTS[0], spared.tokens)
    for prompt, later in zip(PROMPTS, generate(engine, PROMPTS, greedy(3)), strict=True):
        assert_greedy(model, prompt, later.tokens)  # these took over the failed request's pages


@pytest.mark.parametrize(
    ("prompt", "fields", "param"),
    [
        ([], {}, "prompt"),
        ([256], {}, "prompt"),
        ([-1], {}, "prompt"),
        ([2**40], {}, "prompt"),
        ([1.0], {}, "prompt"),
        ([5] * 512, {}, "prompt"),
        ([5] * 500, {"min_tokens": 13}, "prompt"),
        ([5], {"logit_bias": {256: 1}}, "logit_bias"),
        ([5], {"stop_token_ids": [256]}, "stop_token_ids"),
    ],
)
def test_a_bad_request_is_refused_at_the_door(engine, prompt, fields, param):
    with pytest.raises(RequestError) as refusal:
        engine.add(0, prompt, SamplingParams(**fields))
    assert refusal.value.param == param
    assert not engine.has_work


def test_a_small_cache_lowers_the_context_and_serves_up_to_it(folder, caplog):
    with caplog.at_level(logging.WARNING):
        engine = start_engine(folder, {"max_tokens": 70})
    assert "limited to 64 tokens" in caplog.text
    results = generate(engine, random_prompts(63, 40, 1), [greedy(100), greedy(None), greedy(None)])
    assert [len(result.tokens) for result in results] == [1, 24, 63]
    assert {result.last.finish_reason for result in results} == {"length"}
    with pytest.raises(RequestError, match="maximum context length is 64"):
        engine.admission.validate([5] * 64, greedy(1))


def test_a_cache_smaller_than_the_context_that_was_asked_for_stops_the_start(folder):
    with pytest.raises(SetupError, match="--max_seq_len 64"):
        start_engine(folder, {"max_tokens": 64}, max_seq_len=100)


def test_the_cache_takes_the_smallest_limit(folder):
    bytes_per_token = 2 * 2 * 2 * 64 * 4
    assert start_engine(folder, {"max_gpu_total_bytes": 640 * bytes_per_token}).stats.num_pages == 40


@pytest.mark.parametrize("limits", [BatchLimits(4, 64, 512), BatchLimits(3, 100, 40), BatchLimits(1, 1, 2)])
def test_the_measured_steps_reach_the_limits_and_leave_no_trace(folder, model, limits):
    engine = start_engine(
        folder,
        max_batch_size=limits.max_requests,
        max_num_tokens=limits.max_tokens,
        max_seq_len=limits.max_seq_len,
    )
    assert not any(route["calls"] for route in engine.routes()["routes"])
    steps = list(WarmUp(limits, 16).largest_steps())
    assert max(sum(chunk.end - chunk.start for chunk in step.chunks) for step in steps) == limits.max_tokens
    runner = engine._runner
    assert max(len(list(runner.sample(runner.forward(step)).wait())) for step in steps) == limits.max_requests
    assert_greedy(model, [9], generate(engine, [[9]], greedy(3))[0].tokens)
