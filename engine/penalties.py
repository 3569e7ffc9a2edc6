"""Edits to single logits: penalties, `logit_bias` and `min_tokens`.

Each touches only the logits that it names, and keeps no state on the device. So it costs other
requests nothing, and a preemption has nothing to restore.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike

from fmha_serve.engine.request import Request
from fmha_serve.engine.transfer import to_device


def edits_logits(request: Request) -> bool:
    params = request.params
    return params.has_penalties or bool(params.logit_bias) or request.next_output_index < params.min_tokens


def edit_logits(logits: torch.Tensor, requests: Sequence[Request], newest_tokens: torch.Tensor) -> None:
    """Edits FP32 `logits` [requests, vocabulary] in place. `newest_tokens` is indexed by seat."""
    penalised = {row: request for row, request in enumerate(requests) if request.params.has_penalties}
    if penalised:
        _penalise(logits, penalised, newest_tokens)
    biases = {row: bias for row, request in enumerate(requests) if (bias := _biases(request))}
    if biases:
        places = _places(logits, {row: list(bias) for row, bias in biases.items()})
        amounts = [amount for bias in biases.values() for amount in bias.values()]
        logits.view(-1).index_add_(0, places, to_device(amounts, logits.device, torch.float32))


def _biases(request: Request) -> dict[int, float]:
    too_early = request.next_output_index < request.params.min_tokens
    return {**request.params.logit_bias, **dict.fromkeys(request.stop_tokens if too_early else (), -np.inf)}


def _penalise(logits: torch.Tensor, requests: dict[int, Request], newest_tokens: torch.Tensor) -> None:
    flat, (num_rows, vocab_size), device = logits.view(-1), logits.shape, logits.device
    strengths = np.zeros((3, num_rows), np.float32)
    for row, request in requests.items():
        params = request.params
        strengths[:, row] = params.repetition_penalty, params.presence_penalty, params.frequency_penalty
    repetition, presence, frequency = to_device(strengths, device, torch.float32)

    output = _places(logits, {row: each.tokens[each.prompt_len :] for row, each in requests.items()})
    ahead = {row: each.seat for row, each in requests.items() if each.num_computed > len(each.tokens)}
    if ahead:  # their newest tokens have not reached the host
        rows, seats = to_device([list(ahead), list(ahead.values())], device)
        output = torch.cat([output, rows * vocab_size + newest_tokens[seats]])
    prompts = {
        row: each.distinct_prompt_tokens if each.params.repetition_penalty != 1 else ()
        for row, each in requests.items()
    }
    seen = torch.cat([_places(logits, prompts), output])

    # A repeated place is assigned one value several times, so these two count a token once.
    values, factors = flat[seen], repetition[seen // vocab_size]
    flat[seen] = torch.where(values > 0, values / factors, values * factors)
    output_rows = output // vocab_size
    flat[output] = flat[output] - presence[output_rows]
    flat.index_add_(0, output, frequency[output_rows], alpha=-1)


def _places(logits: torch.Tensor, tokens_by_row: Mapping[int, ArrayLike]) -> torch.Tensor:
    """Where these tokens lie in the flattened logits."""
    places = [np.asarray(tokens, np.int64) + row * logits.shape[1] for row, tokens in tokens_by_row.items()]
    return to_device(np.concatenate(places), logits.device)
