"""Each test runs plain torch, and the kernels: on a GPU if there is one, else under Triton's interpreter."""

import math

import numpy as np
import pytest
import torch

from fmha_serve.engine.sampling import draw as drawing
from fmha_serve.engine.sampling import draw_kernels
from fmha_serve.engine.sampling.draw import draw, report_logprobs
from fmha_serve.engine.sampling.draw_torch import gumbel_noise
from fmha_serve.engine.sampling_params import SamplingParams

HAS_GPU = torch.cuda.is_available()
RULES = [
    SamplingParams(**fields)
    for fields in (
        {},
        {"temperature": 1e-5},
        {"temperature": 100, "top_k": 2},
        {"top_k": 5},
        {"top_k": 50, "top_p": 0.6, "temperature": 3},
        {"top_k": 3000},
        {"top_k": 2**31 - 1, "top_p": 0.9},
        {"top_p": 0.05},
        {"top_p": 1e-60},
        {"min_p": 0.3, "temperature": 0.7},
        {"min_p": 1.0},
        {"top_k": 200, "top_p": 0.8, "min_p": 0.1, "temperature": 2},
    )
]


@pytest.fixture(params=["torch", "kernels"])
def device(request, monkeypatch):
    if request.param == "kernels":
        monkeypatch.setattr(drawing, "_twin", lambda logits: draw_kernels)
    return "cuda" if request.param == "kernels" and HAS_GPU else "cpu"


def kept_by_sorting(row, params):
    """The table in docs/engine.md, line by line, in FP64."""
    probs = (row.double() / params.temperature).softmax(0)
    ordered = probs.sort(descending=True).values
    if 0 < params.top_k < len(row):
        ordered = ordered[ordered >= ordered[params.top_k - 1]]
    if params.top_p < 1:
        ordered = ordered[: int((ordered.cumsum(0) < params.top_p * ordered.sum()).sum()) + 1]
    return (probs >= ordered[-1]) & (probs >= params.min_p * ordered[0]) & (probs > 0)


def noise_of(seeds, indices, vocab_size):
    keys = b"".join(map(drawing._noise_key, seeds, indices))
    return gumbel_noise(np.frombuffer(keys, np.uint32).reshape(-1, 2), vocab_size)


def logits_of(shape, num_rows, vocab_size):
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(num_rows, vocab_size, generator=generator)
    if shape == "flat":  # as random weights give, with many ties
        return (logits * 0.05).bfloat16()
    if shape == "peaked":  # the likeliest tokens are neighbours
        return (logits * 2 + 12 * torch.exp(-torch.arange(vocab_size) / 100)).half()
    allowed = torch.rand(num_rows, vocab_size, generator=generator) < 40 / vocab_size
    return (logits - 50).masked_fill(~allowed, -math.inf)


@pytest.mark.parametrize("shape", ["flat", "peaked", "masked"])
def test_a_draw_is_the_best_score_in_the_set_that_sorting_keeps(device, shape):
    # Two rows for the interpreter are long enough to need several tiles of each kind.
    sizes = (
        [(151_936, RULES * 8), (50_257, RULES)]
        if device == "cuda"
        else [(4_001, RULES), (17_000, RULES[5:7])]
    )
    for vocab_size, params in sizes:
        logits = logits_of(shape, len(params), vocab_size)
        seeds, indices = range(len(params)), range(5, 5 + len(params))
        expected = [
            int(
                (row.double() / each.temperature + noise)
                .masked_fill(~kept_by_sorting(row, each), -math.inf)
                .argmax()
            )
            for row, each, noise in zip(logits, params, noise_of(seeds, indices, vocab_size), strict=True)
        ]
        given = logits.to(device, copy=True)
        assert draw(given, params, seeds, indices).tolist() == expected
        assert torch.equal(given.cpu(), logits)
        assert draw(given[1:2], params[1:2], seeds[1:2], indices[1:2]).tolist() == expected[1:2]


@pytest.mark.parametrize(
    ("fields", "kept"),
    [
        ({"top_k": 2}, {0, 130, 299}),  # a tie with the last one stays
        ({"top_k": 4}, {0, 130, 299, 131}),
        ({"top_p": 0.85}, {0, 130, 299, 131}),
        ({"top_k": 2, "top_p": 0.45}, {0, 130, 299}),  # and counts in the total: 0.3 < 0.45 * 0.72
        ({"min_p": 0.55}, {0, 130, 299, 131}),
    ],
)
def test_the_last_token_kept_is_drawn_and_the_next_is_not(device, fields, kept):
    logits = torch.full((300,), -math.inf)
    logits[[0, 130, 299, 131, 7]] = torch.tensor([0.3, 0.21, 0.21, 0.17, 0.11]).log()
    # One seed for each token, under which it would win if all were kept.
    winners = (logits + noise_of(range(100), [0] * 100, 300)).argmax(1).tolist()
    seeds = [winners.index(token) for token in (0, 130, 299, 131, 7)]
    tokens = draw(logits.repeat(5, 1).to(device), [SamplingParams(**fields)] * 5, seeds, [0] * 5)
    assert set(tokens.tolist()) == kept


def test_broken_rows_give_valid_tokens(device):
    logits = logits_of("flat", 5, 300).float()
    logits[0], logits[1], logits[2], logits[3, ::2], logits[4, 9] = (
        math.nan,
        -math.inf,
        math.inf,
        math.nan,
        math.inf,
    )
    for params in (RULES[1], RULES[-1]):
        tokens = draw(logits.to(device), [params] * 5, range(5), range(5))
        assert all(0 <= token < 300 for token in tokens.tolist())
    _, top_tokens, _ = report_logprobs(logits.to(device), tokens, 3)
    assert all(0 <= token < 300 for token in top_tokens.flatten().tolist())


@pytest.mark.parametrize("varied", ["seed", "index"])
def test_draws_fit_the_distribution(varied):
    """Chi-squared within six standard deviations. The first test ties the kernels to the same draws."""
    num_draws, params = 20_000, SamplingParams(temperature=1.5, top_k=150, top_p=0.95)
    row = logits_of("flat", 1, 200)[0] * 20
    seeds, indices = (range(num_draws), [0] * num_draws)[:: 1 if varied == "seed" else -1]
    tokens = draw(
        row.to("cuda" if HAS_GPU else "cpu").repeat(num_draws, 1), [params] * num_draws, seeds, indices
    )
    counts, kept = tokens.cpu().bincount(minlength=200), kept_by_sorting(row, params)
    expected = num_draws * (row[kept].double() / params.temperature).softmax(0)
    freedom = len(expected) - 1
    assert counts[~kept].sum() == 0
    assert ((counts[kept] - expected) ** 2 / expected).sum() < freedom + 6 * math.sqrt(2 * freedom)


def test_the_noise_has_its_tail_over_a_whole_vocabulary():
    """A row's largest noise is what its unlikely tokens win with, and is Gumbel around ln(vocabulary)."""
    excess = noise_of(range(100), [0] * 100, 151_936).amax(1) - math.log(151_936)
    quantiles = torch.exp(-torch.exp(-excess)).sort().values
    assert (quantiles - torch.linspace(0.005, 0.995, 100)).abs().max() < 0.19  # Kolmogorov, at 0.001


@pytest.mark.parametrize(("shape", "most"), [("flat", 20), ("peaked", 20), ("masked", 0), ("masked", 45)])
def test_logprobs_match_a_full_softmax(device, shape, most):
    logits = logits_of(shape, 2, 151_936 if device == "cuda" else 2_100)
    tokens = logits.float().topk(3).indices[:, 2]
    own, top_tokens, top_values = (
        each.cpu() for each in report_logprobs(logits.to(device), tokens.to(device), most)
    )
    expected = logits.double().log_softmax(1).float()
    torch.testing.assert_close(own, expected.gather(1, tokens[:, None])[:, 0])
    torch.testing.assert_close(top_values, expected.topk(most).values)
    torch.testing.assert_close(top_values, expected.gather(1, top_tokens))
    assert all(len(set(row)) == most for row in top_tokens.tolist())
