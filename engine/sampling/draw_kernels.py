"""The functions of `draw_torch` on a GPU, as two kernels each and with no sort.

The first kernel spreads a row over the whole GPU, and sums up each group of 128 tokens. The second has one
program for each row. It works on those summaries, and reads again only the groups that can still matter.

Scores are probability / exponential noise, which ranks tokens as logit + Gumbel noise does. top_k is found
by bisection. top_p needs no threshold: if the winner lies outside it, that token and all that are no likelier
are dropped and the best of the rest is tried, which takes 1 - ln(top_p) rounds on average.

Only the dtype and the size of the vocabulary are compiled in. There are no atomics, so results repeat.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray

from fmha_serve.core.tensors import upload
from fmha_serve.engine.sampling.draw_torch import LOGIT_LIMIT, NOISE_MULTIPLIERS

_GROUP = tl.constexpr(128)
_LOWEST = tl.constexpr(-LOGIT_LIMIT)
_INFINITY = tl.constexpr(float("inf"))
_MULTIPLIER_1, _MULTIPLIER_2 = map(tl.constexpr, NOISE_MULTIPLIERS)

# The words of `draw.RULE`, after the two of the key.
_TOP_K, _SHARPNESS, _TOP_P, _MIN_P_GAP, _RULE_WORDS = map(tl.constexpr, range(2, 7))
# A group's summary: its largest logit, its weight relative to that, its best score, and that token's logit.
_PEAK, _MASS, _SCORE, _LEADER, _SUMMARY_FIELDS = map(tl.constexpr, range(5))

# How many groups a program takes at a time.
_SURVEY_TILE = tl.constexpr(16)
_SCAN_TILE = tl.constexpr(128)
_SCORE_TILE = tl.constexpr(32)


@triton.jit
def _load_groups(values, groups, LENGTH: tl.constexpr):
    """The places [groups, 128] and their values, clamped. NaN and what is past the end count as lowest."""
    places = groups[:, None] * _GROUP + tl.arange(0, _GROUP)[None, :]
    x = tl.load(values + places, places < LENGTH, -_INFINITY).to(tl.float32)
    return places, tl.where(x > _LOWEST, tl.minimum(x, -_LOWEST), _LOWEST)


@triton.jit
def _load_listed(row, listed, start, count, VOCAB: tl.constexpr, TILE: tl.constexpr):
    slots = start + tl.arange(0, TILE)
    return _load_groups(row, tl.load(listed + slots, slots < count, VOCAB // _GROUP + 1), VOCAB)


@triton.jit
def _list_groups(listed, is_wanted):
    """Writes the numbers of the wanted groups to `listed`, and gives how many there are."""
    ones = is_wanted.to(tl.int32)
    tl.debug_barrier()  # other threads may still be reading the last list
    tl.store(listed + tl.cumsum(ones, 0) - 1, tl.arange(0, ones.shape[0]), is_wanted)
    tl.debug_barrier()
    return tl.sum(ones)


@triton.jit
def _load_summary(summary, FIELD: tl.constexpr, other, VOCAB: tl.constexpr, GROUPS: tl.constexpr):
    groups = tl.arange(0, GROUPS)
    return tl.load(summary + FIELD * GROUPS + groups, groups * _GROUP < VOCAB, other)


@triton.jit
def _load_float(rule, WORD: tl.constexpr):
    return tl.load(rule + WORD).to(tl.float32, bitcast=True)


@triton.jit
def _exponential_noise(rule, tokens):
    bits = tokens.to(tl.uint32)
    for word in tl.static_range(2):
        bits = (bits ^ tl.load(rule + word).to(tl.uint32, bitcast=True)) * _MULTIPLIER_1
        bits = (bits ^ (bits >> 15)) * _MULTIPLIER_2
        bits ^= bits >> 15
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # 1 - u would round away the small numbers, on which unlikely tokens win.
    return tl.where(u < 0.01, u * (1 + u * (0.5 + u * (1 / 3))), -tl.log(1 - u))


@triton.jit
def survey_groups(logits, rules, summaries, VOCAB: tl.constexpr, GROUPS: tl.constexpr):
    """Without `rules`, gives only the peak and the mass at temperature 1."""
    row = tl.program_id(0).to(tl.int64)
    groups = tl.program_id(1) * _SURVEY_TILE + tl.arange(0, _SURVEY_TILE)
    summary, live = summaries + row * (_SUMMARY_FIELDS * GROUPS) + groups, groups < GROUPS
    tokens, x = _load_groups(logits + row * VOCAB, groups, VOCAB)
    peaks = tl.max(x, 1)
    if rules is None:
        weights = tl.exp(x - peaks[:, None])
    else:
        rule = rules + row * _RULE_WORDS
        weights = tl.exp((x - peaks[:, None]) * _load_float(rule, _SHARPNESS))
        scores = weights / _exponential_noise(rule, tokens)
        best = tl.max(scores, 1)
        tl.store(summary + _SCORE * GROUPS, best, live)
        tl.store(summary + _LEADER * GROUPS, tl.max(tl.where(scores == best[:, None], x, _LOWEST), 1), live)
    tl.store(summary + _PEAK * GROUPS, peaks, live)
    tl.store(summary + _MASS * GROUPS, tl.sum(weights, 1), live)


@triton.jit
def _pivot(low, high):
    """From `low` up to but not including `high`, even if they are neighbours."""
    middle = 0.5 * low + 0.5 * high
    return tl.where((low < middle) & (middle < high), middle, low)


@triton.jit
def _split(x, pivot, low, high):
    """How many values are above `pivot`, and the nearest value on each side, within `low` and `high`."""
    is_above = x > pivot
    below = tl.maximum(tl.max(tl.where(is_above, low, x)), low)
    return tl.sum(is_above.to(tl.int32)), below, tl.min(tl.where(is_above, x, high))


@triton.jit
def _kth_logit(row, listed, peaks, top, k, VOCAB: tl.constexpr):
    # The k-th largest peak is a lower bound, and a close one. It rules out all but about k groups.
    low, high = tl.full((), _LOWEST, tl.float32), top
    while low < high:
        num_above, below, above = _split(peaks, _pivot(low, high), low, high)
        low, high = tl.where(num_above >= k, above, low), tl.where(num_above >= k, high, below)
    count = _list_groups(listed, peaks > low)
    high = top
    while low < high:
        pivot = _pivot(low, high)
        num_above, below, above = 0, low, high
        for start in range(0, count, _SCAN_TILE):
            _, x = _load_listed(row, listed, start, count, VOCAB, _SCAN_TILE)
            more, below, above = _split(x, pivot, below, above)
            num_above += more
        low, high = tl.where(num_above >= k, above, low), tl.where(num_above >= k, high, below)
    return low


@triton.jit
def _is_kept(x, least, beaten):
    return (x >= least) & (x > beaten)


@triton.jit
def _mass(row, listed, peaks, top, sharpness, least, beaten, VOCAB: tl.constexpr):
    """The weight of the tokens from `least` up and above `beaten`. The top token weighs 1."""
    count = _list_groups(listed, _is_kept(peaks, least, beaten))
    masses = tl.zeros((_SCAN_TILE,), tl.float32)
    for start in range(0, count, _SCAN_TILE):
        _, x = _load_listed(row, listed, start, count, VOCAB, _SCAN_TILE)
        masses += tl.sum(tl.where(_is_kept(x, least, beaten), tl.exp((x - top) * sharpness), 0.0), 1)
    return tl.sum(masses)


@triton.jit
def _winner(row, rule, listed, count, top, least, beaten, VOCAB: tl.constexpr):
    """The kept token with the best score in the listed groups, and its logit."""
    best, token, logit = tl.full((), -1, tl.float32), 0, top
    for start in range(0, count, _SCORE_TILE):
        tokens, x = _load_listed(row, listed, start, count, VOCAB, _SCORE_TILE)
        scores = tl.exp((x - top) * _load_float(rule, _SHARPNESS)) / _exponential_noise(rule, tokens)
        scores = tl.where(_is_kept(x, least, beaten) & (tokens < VOCAB), scores, -1.0)
        best_here = tl.max(scores)
        if best_here > best:
            best = best_here
            token = tl.min(tl.where(scores == best, tokens, VOCAB))
            logit = tl.max(tl.where(tokens == token, x, _LOWEST))
    return token, logit


@triton.jit
def choose_token(logits, rules, summaries, lists, out, VOCAB: tl.constexpr, GROUPS: tl.constexpr):
    number = tl.program_id(0).to(tl.int64)
    row, rule, listed = logits + number * VOCAB, rules + number * _RULE_WORDS, lists + number * GROUPS
    summary = summaries + number * (_SUMMARY_FIELDS * GROUPS)
    top_k, top_p, sharpness = tl.load(rule + _TOP_K), _load_float(rule, _TOP_P), _load_float(rule, _SHARPNESS)
    peaks = _load_summary(summary, _PEAK, _LOWEST, VOCAB, GROUPS)
    top = tl.max(peaks)
    peak_weights = tl.exp((peaks - top) * sharpness)
    scores = _load_summary(summary, _SCORE, 0.0, VOCAB, GROUPS) * peak_weights
    leaders = _load_summary(summary, _LEADER, _LOWEST, VOCAB, GROUPS)
    total = tl.sum(_load_summary(summary, _MASS, 0.0, VOCAB, GROUPS) * peak_weights)

    least = tl.full((), _LOWEST, tl.float32)
    beaten = least
    if top_k > 0:
        least = _kth_logit(row, listed, peaks, top, top_k, VOCAB)
        if top_p < 1:
            total = _mass(row, listed, peaks, top, sharpness, least, beaten, VOCAB)
    least = tl.maximum(least, top + _load_float(rule, _MIN_P_GAP))

    token, is_open = 0, top > _LOWEST
    while is_open:  # each round raises `beaten`, and the top token is never refused
        # A group whose leader was dropped may hide a kept token that beats every leader left.
        to_beat = tl.max(tl.where(_is_kept(leaders, least, beaten), scores, 0.0))
        count = _list_groups(listed, _is_kept(peaks, least, beaten) & (scores >= to_beat))
        token, beaten = _winner(row, rule, listed, count, top, least, beaten, VOCAB)
        is_open = (top_p < 1) & (beaten < top)
        if is_open:
            is_open = _mass(row, listed, peaks, top, sharpness, least, beaten, VOCAB) >= top_p * total
    tl.store(out + number, token)


@triton.jit(do_not_specialize=["most"])
def rank_tokens(
    logits, summaries, tokens, own, top_tokens, top_values, most, VOCAB: tl.constexpr, GROUPS: tl.constexpr
):
    number = tl.program_id(0).to(tl.int64)
    row, summary = logits + number * VOCAB, summaries + number * (_SUMMARY_FIELDS * GROUPS)
    peaks = _load_summary(summary, _PEAK, -_INFINITY, VOCAB, GROUPS)
    top = tl.max(peaks)
    log_total = tl.log(tl.sum(_load_summary(summary, _MASS, 0.0, VOCAB, GROUPS) * tl.exp(peaks - top)))
    tl.store(own + number, tl.load(row + tl.load(tokens + number)).to(tl.float32) - top - log_total)
    last_logit, last_token = tl.full((), _INFINITY, tl.float32), 0
    for rank in range(most):  # by falling logit, then by rising id
        logit, group = tl.max(peaks, 0, return_indices=True)
        places, x = _load_groups(row, group + tl.arange(0, 1), VOCAB)
        is_unranked = (logit < last_logit) | (places > last_token)
        last_logit, last_token = logit, tl.min(tl.where((x == logit) & is_unranked, places, VOCAB - 1))
        is_left = (places < VOCAB) & ((x < logit) | ((x == logit) & (places > last_token)))
        peaks = tl.where(tl.arange(0, GROUPS) == group, tl.max(tl.where(is_left, x, -_INFINITY)), peaks)
        tl.store(top_tokens + number * most + rank, last_token)
        logprob = tl.where(logit > _LOWEST, logit - top - log_total, -_INFINITY)
        tl.store(top_values + number * most + rank, logprob)


def draw(logits: torch.Tensor, rules: NDArray[np.void]) -> torch.Tensor:
    logits, words = _aligned(logits), rules.view(np.int32)
    on_device = upload(words, logits.new_empty(words.size, dtype=torch.int32))
    summaries = _survey(logits, on_device)
    (num_rows, vocab_size), groups = logits.shape, summaries.shape[2]
    lists = on_device.new_empty(num_rows, groups)
    tokens = logits.new_empty(num_rows, dtype=torch.int64)
    choose_token[(num_rows,)](logits, on_device, summaries, lists, tokens, vocab_size, groups, num_warps=16)
    return tokens


def report_logprobs(
    logits: torch.Tensor, tokens: torch.Tensor, most: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    logits = _aligned(logits)
    summaries = _survey(logits, None)
    (num_rows, vocab_size), groups = logits.shape, summaries.shape[2]
    results = (
        summaries.new_empty(num_rows),
        tokens.new_empty(num_rows, most),
        summaries.new_empty(num_rows, most),
    )
    rank_tokens[(num_rows,)](logits, summaries, _aligned(tokens), *results, most, vocab_size, groups)
    return results


def _survey(logits: torch.Tensor, rules: torch.Tensor | None) -> torch.Tensor:
    """[rows, fields, groups], where the number of groups is padded to a power of two."""
    num_rows, vocab_size = logits.shape
    groups = triton.cdiv(vocab_size, _GROUP.value)
    padded = triton.next_power_of_2(groups)
    summaries = logits.new_empty(num_rows, _SUMMARY_FIELDS.value, padded, dtype=torch.float32)
    survey_groups[num_rows, triton.cdiv(groups, _SURVEY_TILE.value)](
        logits, rules, summaries, vocab_size, padded
    )
    return summaries


def _aligned(tensor: torch.Tensor) -> torch.Tensor:
    """Triton would compile again, while requests wait, for a slice that starts at an odd address."""
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
