"""Draws tokens from logits, and reports log-probabilities. On a GPU, nothing here waits for the device.

A draw is the largest of logit / temperature + Gumbel noise among the tokens that top_k, top_p and min_p
keep. The noise is a function of the seed, the place in the output and the token alone. So the rest of the
batch changes nothing, and a drafter whose logits are close to the target's draws the same token.
"""

import math
from collections.abc import Sequence
from hashlib import blake2b
from types import ModuleType

import numpy as np
import torch

from fmha_serve.engine.sampling import draw_torch
from fmha_serve.engine.sampling_params import SamplingParams

RULE = np.dtype(
    [
        ("key", np.uint32, 2),  # of the noise
        ("top_k", np.int32),  # 0 keeps all
        ("sharpness", np.float32),  # 1 / temperature
        ("top_p", np.float32),
        ("min_p_gap", np.float32),  # how far below the best logit min_p reaches, as a negative number
    ]
)
"""How one row is drawn. The kernels read these fields by position."""


def draw(
    logits: torch.Tensor, params: Sequence[SamplingParams], seeds: Sequence[int], indices: Sequence[int]
) -> torch.Tensor:
    """An int64 token for each row of `logits` [rows, vocabulary], which are left unchanged.

    No row may be greedy. `indices` are the places of the tokens in their outputs. A token whose logit is
    -inf is never drawn. A row with no finite logit gives some valid token.
    """
    rules = np.empty(len(params), RULE)
    keys = b"".join(_noise_key(seed, index) for seed, index in zip(seeds, indices, strict=True))
    rules["key"] = np.frombuffer(keys, np.uint32).reshape(-1, 2)
    vocab_size = logits.shape[1]
    rules["top_k"] = [each.top_k if 0 < each.top_k < vocab_size else 0 for each in params]
    rules["sharpness"] = [1 / each.temperature for each in params]
    rules["top_p"] = [each.top_p for each in params]
    rules["min_p_gap"] = [
        each.temperature * math.log(each.min_p) if each.min_p else -math.inf for each in params
    ]
    tokens: torch.Tensor = _twin(logits).draw(logits, rules)
    return tokens


def report_logprobs(
    logits: torch.Tensor, tokens: torch.Tensor, most: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The FP32 log-probabilities of `tokens` [rows], then each row's `most` likeliest tokens and theirs."""
    own, top_tokens, top_values = _twin(logits).report_logprobs(logits, tokens, min(most, logits.shape[1]))
    return own, top_tokens, top_values


def _twin(logits: torch.Tensor) -> ModuleType:
    if not logits.is_cuda:
        return draw_torch
    from fmha_serve.engine.sampling import draw_kernels  # a CPU install has no Triton

    return draw_kernels


def _noise_key(seed: int, index: int) -> bytes:
    return blake2b(b"%d %d" % (seed % 2**64, index), digest_size=8).digest()
