"""Edits to logits: penalties, `logit_bias` and `min_tokens`.

Each touches only the logits that it names, and keeps no state on the device. So it costs other
requests nothing, and a preemption or a rejected draft has nothing to restore.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike

from fmha_serve.engine.request import Row
from fmha_serve.engine.transfer import to_device


def edit_logits(logits: torch.Tensor, rows: Sequence[Row]) -> None:
    """Edits FP32 `logits` [rows, vocabulary] in place."""
    if penalised := {number: row for number, row in enumerate(rows) if row.request.params.has_penalties}:
        _penalise(logits, penalised)
    if biases := {number: bias for number, row in enumerate(rows) if (bias := _biases(row))}:
        places = _places(logits, {number: list(bias) for number, bias in biases.items()})
        amounts = [amount for bias in biases.values() for amount in bias.values()]
        logits.view(-1).index_add_(0, places, to_device(amounts, logits.device, torch.float32))


def _biases(row: Row) -> dict[int, float]:
    params = row.request.params
    forbidden = row.request.stop_tokens if row.output_index < params.min_tokens else ()
    return {**params.logit_bias, **dict.fromkeys(forbidden, -np.inf)}


def _penalise(logits: torch.Tensor, rows: Mapping[int, Row]) -> None:
    flat, (num_rows, vocab_size) = logits.view(-1), logits.shape
    strengths = np.zeros((3, num_rows), np.float32)
    prompts, outputs = {}, {}
    for number, (request, _, drafted) in rows.items():
        params = request.params
        strengths[:, number] = params.repetition_penalty, params.presence_penalty, params.frequency_penalty
        prompts[number] = request.distinct_prompt_tokens if params.repetition_penalty != 1 else ()
        outputs[number] = request.tokens[request.prompt_len :]
        outputs[number].extend(drafted)
    repetition, presence, frequency = to_device(strengths, logits.device, torch.float32)
    output = _places(logits, outputs)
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
