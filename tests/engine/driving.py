"""Starts engines and runs requests to their end."""

import random
from dataclasses import dataclass, field

from fmha_serve.config.settings import Settings
from fmha_serve.engine.deployment import plan_deployment
from fmha_serve.engine.engine import Engine
from fmha_serve.engine.sampling_params import SamplingParams


@dataclass
class Result:
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    last: object = None


def start_engine(model, cache=None, **keys):
    keys = {"device": "cpu", "dtype": "float32", "max_batch_size": 16} | keys
    cache = {"tokens_per_block": 16, "max_tokens": 2048} | (cache or {})
    return Engine(plan_deployment(Settings.build(model=str(model), kv_cache_config=cache, **keys)))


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
            result.last = output
    assert engine.stats.num_free_pages == engine.stats.num_pages
    return results
