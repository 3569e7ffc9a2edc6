"""On a GPU these sample there."""

import math
from array import array
from collections import Counter

import pytest
import torch

from fmha_serve.core.errors import RequestError
from fmha_serve.engine.request import Request
from fmha_serve.engine.sampling.sampler import Sampler
from fmha_serve.engine.sampling_params import SamplingParams
from fmha_serve.engine.transfer import TokenTable
from fmha_serve.kvcache.allocator import PageLease

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
PROBS = [0.05, 0.4, 0.02, 0.25, 0.1, 0.15, 0.03]
DRAWS = 2000


def pick(all_params, output_indices=None):
    requests = [Request(0, array("i", [0]), each, 10**6, frozenset(), PageLease(b"")) for each in all_params]
    for request, index in zip(requests, output_indices or (), strict=False):
        request.tokens.extend([0] * index)
    logits = torch.tensor(PROBS, device=DEVICE).log().repeat(len(requests), 1)
    sampler = Sampler(torch.clone, TokenTable(len(PROBS), len(requests), 0, DEVICE))
    return [token for _, (token,), _, _ in sampler.pick(logits, requests).wait()]


def assert_drawn_from(tokens, weights):
    """Within six standard deviations, which a right sampler misses about once in 10^8 runs."""
    counts = Counter(tokens)
    assert set(counts) <= set(weights)
    for token, weight in weights.items():
        share = weight / sum(weights.values())
        assert abs(counts[token] - share * len(tokens)) <= 6 * math.sqrt(len(tokens) * share * (1 - share))


def among(*tokens, power=1):
    return {token: PROBS[token] ** power for token in tokens}


CASES = [
    ({}, among(*range(7))),
    ({"temperature": 0.5}, among(*range(7), power=2)),
    ({"temperature": 0}, among(1)),
    ({"temperature": 1e-30}, among(1)),
    ({"top_k": 3}, among(1, 3, 5)),
    ({"top_k": 1000}, among(*range(7))),
    ({"top_p": 0.7}, among(1, 3, 5)),
    ({"top_p": 1e-9}, among(1)),
    ({"top_k": 3, "top_p": 0.7}, among(1, 3)),  # 0.7 of what top_k leaves
    ({"top_p": 0.7, "temperature": 0.5}, among(1, 3, power=2)),
    ({"min_p": 0.2}, among(1, 3, 4, 5)),
    ({"min_p": 1.0}, among(1)),
    ({"logit_bias": {1: -100, 0: math.log(10)}}, among(2, 3, 4, 5, 6) | {0: 0.5}),
    ({"logit_bias": {2: 5}, "temperature": 0}, among(2)),
]


@pytest.mark.parametrize(("fields", "weights"), CASES)
def test_draws_follow_the_distribution(fields, weights):
    assert_drawn_from(pick([SamplingParams(**fields)] * DRAWS), weights)


def test_each_row_of_a_mixed_batch_follows_its_own_distribution():
    tokens = pick([SamplingParams(**fields) for fields, _ in CASES] * DRAWS)
    for row, (_, weights) in enumerate(CASES):
        assert_drawn_from(tokens[row :: len(CASES)], weights)


def test_seeded_draws_are_fair_across_seeds_choices_and_positions():
    everything, seeded = among(*range(7)), SamplingParams(seed=0)
    assert_drawn_from(pick([SamplingParams(seed=seed) for seed in range(DRAWS)]), everything)
    assert_drawn_from(pick([seeded.for_choice(index) for index in range(DRAWS)]), everything)
    assert_drawn_from(pick([seeded] * DRAWS, range(DRAWS)), everything)


@pytest.mark.parametrize("seed", [0, -1, 2**64 - 1])
def test_a_seed_repeats_whatever_shares_the_batch(seed):
    seeded, others = SamplingParams(seed=seed, top_k=5), [SamplingParams(**fields) for fields, _ in CASES]
    alone = pick([seeded] * 30, range(30))
    assert pick(others + [seeded] * 30, [0] * len(others) + list(range(30)))[-30:] == alone


BAD_VALUES = {
    "max_tokens": [0, 1.5, True, 2**31],
    "min_tokens": [-1, 11, None],
    "temperature": [-0.1, math.nan, math.inf, "1", None],
    "top_k": [-2, 2.0],
    "top_p": [-0.1, 1.1, math.nan],
    "min_p": [-0.1, 1.1],
    "seed": [2**64, -(2**63) - 1, 0.5],
    "repetition_penalty": [0, math.inf],
    "presence_penalty": [2.1, -math.inf],
    "frequency_penalty": [-2.1, math.nan],
    "logit_bias": [{-1: 0}, {"5": 1}, {5: 101}, {5: math.nan}, [5], dict.fromkeys(range(1025), 0)],
    "stop_token_ids": [[-1], [1.5], "a", 5, range(1025)],
    "logprobs": [-1, 21, True],
    "ignore_eos": ["no", None],
    "n": [0, 129],
    "stop": ["", [""], [5], ["a"] * 65, "a" * 1025, None],
}


@pytest.mark.parametrize("name", BAD_VALUES)
def test_a_bad_value_is_refused_by_name(name):
    for value in BAD_VALUES[name]:
        with pytest.raises(RequestError, match=name) as refusal:
            SamplingParams(**{"max_tokens": 10, name: value})
        assert refusal.value.param == name
