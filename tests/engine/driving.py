"""Starts engines and runs requests to their end."""

import random
from dataclasses import dataclass, field

from fmha_serve.config.settings import Settings
from fmha_serve.engine import headroom
from fmha_serve.engine.deployment import plan_deployment
from fmha_serve.engine.engine import Engine
from fmha_serve.engine.sampling_params import SamplingParams


@dataclass
class Result:
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    first: object = None
    last: object = None


def start_engine(model, cache=None, **keys):
    keys = {"device": "cpu", "dtype": "float32", "max_batch_size": 16} | keys
    cache = {"tokens_per_block": 16, "max_tokens": 2048} | (cache or {})
    return Engine(plan_deployment(Settings.build(model=str(model), kv_cache_config=cache, **keys)))


def pretend_graphs(engine, batch_sizes, token_counts):
    """Pads steps as graphs do, and runs each again in place of its replay. Gives the sizes replayed."""
    replayed_sizes = set()

    def record(launch, is_warm):
        def replay():
            hidden = launch(lambda call, *arguments: call(*arguments))
            replayed_sizes.add(len(hidden))
            return hidden

        launch()
        return replay

    engine._runner.capture_graphs(batch_sizes, token_counts, record)
    return replayed_sizes


def admit_until_full(monkeypatch):
    """So that a small cache preempts."""
    monkeypatch.setattr(headroom, "LOOKAHEAD_TOKENS", 0)
    monkeypatch.setattr(headroom, "LOOKAHEAD_SHARE", 0)


def greedy(max_tokens, **fields):
    return SamplingParams(**{"max_tokens": max_tokens, "temperature": 0, "ignore_eos": True} | fields)


def random_prompts(*lengths, seed=0):
    rng = random.Random(seed)
    return [[rng.randrange(3, 256) for _ in range(length)] for length in lengths]


def generate(engine, prompts, params, salt=""):
    """`params` is one for all prompts, or a list with one for each."""
    for index, prompt in enumerate(prompts):
        engine.add(index, prompt, params[index] if isinstance(params, list) else params, salt)
    results = drain(engine)
    return [results[index] for index in range(len(prompts))]


def drain(engine):
    results = {}
    while engine.has_work:
        for output in engine.step():
            result = results.setdefault(output.request_id, Result())
            assert result.last is None or result.last.finish_reason is None
            result.tokens += output.token_ids
            result.logprobs += output.logprobs or ()
            result.first, result.last = result.first or output, output
    assert engine.stats.num_free_pages == engine.stats.num_pages
    return results


PROMPTS = random_prompts(15, 16, 17, 70, 1, 48)
MIXED_PARAMS = [
    greedy(40, logprobs=2),
    greedy(40, temperature=1.0, seed=0),
    greedy(40, temperature=0.8, top_p=0.9, top_k=40, seed=1, presence_penalty=1.0),
    greedy(33, repetition_penalty=1.5, frequency_penalty=0.5),
    greedy(40, temperature=1.2, min_p=0.05, seed=2, logit_bias={7: 3.0}),
    greedy(40, temperature=1.0, seed=3, min_tokens=30, stop_token_ids=range(100)),
]
