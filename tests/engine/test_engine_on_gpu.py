import pytest
import torch

from fmha_serve.backends.native import Native
from tests.engine.drafting import KINDS, speculation, watch_drafts
from tests.engine.driving import drain, generate, greedy, random_prompts, start_engine
from tests.models.tiny_models import reference_logits, save_tiny_model

pytestmark = pytest.mark.gpu

ON_GPU = {"device": "cuda", "dtype": "bfloat16", "max_num_tokens": 96}
CACHE = {"tokens_per_block": 32, "max_tokens": 8192}
# BF16 holds three digits, and these logits reach about 4. A wrong position or token is off by about 1.
LOGPROB_TOLERANCE = 0.2
EVERY_KIND = [
    greedy(12),
    greedy(12, temperature=1.0, top_p=0.9, min_p=0.01, logprobs=5),
    greedy(12, temperature=0.7, top_k=8, seed=0),
    greedy(
        12, repetition_penalty=1.2, frequency_penalty=0.5, logit_bias={9: 1}, min_tokens=9, stop_token_ids=[1]
    ),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("qwen3")


@pytest.fixture(scope="module")
def model(folder):
    return save_tiny_model("qwen3-yarn", folder)


@pytest.fixture(scope="module")
def engine(folder, model):
    return start_engine(folder, CACHE, cuda_graph_config={"batch_sizes": [1, 4, 8]}, **ON_GPU)


def assert_logprobs_match(engine, model, count):
    prompts = random_prompts(*range(20, 20 + 13 * count, 13), seed=count)
    for prompt, result in zip(prompts, generate(engine, prompts, greedy(24, logprobs=0)), strict=True):
        expected = reference_logits(model, prompt, result.tokens).log_softmax(-1)[range(24), result.tokens]
        actual = torch.tensor([each.logprob for each in result.logprobs])
        torch.testing.assert_close(actual, expected, atol=LOGPROB_TOLERANCE, rtol=0)


def test_nothing_compiles_after_ready(engine, monkeypatch):
    import triton

    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **what: compiled.append(what["repr"]))
    for count in (1, 3, 16):
        prompts = random_prompts(*[1, 300, 16, 33, 97, 2, 64, 7] * 2, seed=count)[:count]
        generate(engine, prompts, EVERY_KIND * 4)
    for prompt in random_prompts(2, 3, 18, 34, 50, 66, 96, 110):
        generate(engine, [prompt], greedy(2, prompt_logprobs=3))
    assert compiled == []


@pytest.mark.parametrize("count", [1, 3, 6, 11])
def test_graphed_padded_and_eager_steps_match_transformers(engine, model, count, monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(graph) or replay(graph))
    steps_before = engine.stats.num_steps
    assert_logprobs_match(engine, model, count)
    assert replays
    if count == 1:  # the prompt has a graph too
        assert len(replays) == engine.stats.num_steps - steps_before


def test_graph_replay_matches_eager_between_captured_sizes(engine, folder):
    eager = start_engine(folder, CACHE, cuda_graph_config=None, **ON_GPU)
    # The bias keeps both on one sequence, whichever way a near tie rounds.
    params = [greedy(16, logprobs=0, logit_bias={token: 100}) for token in range(10, 16)]
    for count in (3, 6):
        prompts = random_prompts(*range(25, 25 + count), seed=100 + count)
        graphed, plain = (
            torch.tensor(
                [[token.logprob for token in result.logprobs] for result in generate(each, prompts, params)]
            )
            for each in (engine, eager)
        )
        torch.testing.assert_close(graphed, plain, atol=LOGPROB_TOLERANCE / 2, rtol=0)


@pytest.mark.parametrize("library", ["sdpa", "native"])
def test_graphs_are_split_around_the_calls_that_they_cannot_hold(model, folder, library, monkeypatch):
    monkeypatch.setenv("TLLM_FMHA_LIBS", library)
    monkeypatch.setattr(Native, "pads_steps", False)
    speculation = {"decoding_type": "NGram", "max_draft_len": 2, "max_matching_ngram_size": 1}
    keys = {"speculative_config": speculation, "cuda_graph_config": {"batch_sizes": [1, 4]}}
    engine = start_engine(folder, CACHE, **keys | ON_GPU)
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(graph) or replay(graph))
    generate(engine, random_prompts(20), greedy(1))
    assert len(replays) == 3  # before, between and after the two layers' calls
    generate(engine, [[5]], greedy(2))
    assert len(replays) == 6 + (3 if library == "sdpa" else 1)
    for count in (1, 3, 6):
        assert_logprobs_match(engine, model, count)
    assert engine.stats.num_verify_steps


def test_a_decode_step_never_synchronises(engine):
    for request_id, prompt in enumerate(random_prompts(5, 6, 7, 30)):
        engine.add(request_id, prompt, EVERY_KIND[request_id])
    engine.step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        outputs = [engine.step() for _ in range(8)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
        drain(engine)
    assert [len(each) for each in outputs] == [4] * 8


@pytest.mark.parametrize(("kind", "kv_dtype"), [*((kind, "auto") for kind in KINDS[:3]), (KINDS[3], "fp8")])
def test_each_drafter_runs_under_graphs_and_compiles_nothing(
    model, folder, tmp_path, kind, kv_dtype, monkeypatch
):
    import triton

    config, expected_draft = speculation(kind, model, tmp_path)
    keys = {"speculative_config": config, "cuda_graph_config": {"batch_sizes": [1, 4]}} | ON_GPU
    engine = start_engine(
        folder, CACHE | {"layer_dtypes": {"2": kv_dtype}} if kv_dtype != "auto" else CACHE, **keys
    )
    compiled, replays, replay = [], [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **what: compiled.append(what["repr"]))
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(graph) or replay(graph))
    generate(engine, random_prompts(5, 40, 130, 7), EVERY_KIND)
    seen = watch_drafts(engine)
    for count in (1, 3, 6):
        assert_logprobs_match(engine, model, count)
    assert replays and engine.stats.num_verify_steps and compiled == []
    if expected_draft:  # rounding turns some near ties, but a wrong input would spoil nearly all
        agreeing = [draft[:2] == expected_draft(history)[:2] for history, draft in seen[::4]]
        assert sum(agreeing) > 0.6 * len(agreeing)
