"""Drawing and log-probabilities on the CPU. `draw_kernels` is the GPU's twin, with the same noise."""

import numpy as np
import torch
from numpy.typing import NDArray

NOISE_MULTIPLIERS = (0x85EBCA6B, 0xC2B2AE35)
"""Those of MurmurHash3's finaliser."""

LOGIT_LIMIT = 1e30
"""Logits are clamped to this size, and NaN to the bottom, so that no temperature makes them overflow."""


def draw(logits: torch.Tensor, rules: NDArray[np.void]) -> torch.Tensor:
    """`rules` has a record of `draw.RULE` for each row."""
    sharpness, top_k, top_p, min_p_gap = (
        torch.from_numpy(rules[name].copy())[:, None] for name in ("sharpness", "top_k", "top_p", "min_p_gap")
    )
    logits = logits.float().nan_to_num(-LOGIT_LIMIT).clamp_(-LOGIT_LIMIT, LOGIT_LIMIT)
    gaps = logits - logits.amax(dim=-1, keepdim=True)
    scaled = gaps * sharpness
    if top_k.any():
        kth = logits.topk(int(top_k.max())).values.gather(1, (top_k.long() - 1).clamp_min(0))
        scaled.masked_fill_((top_k > 0) & (logits < kth), -torch.inf)
    scores = (scaled + gumbel_noise(rules["key"], logits.shape[1])).masked_fill_(gaps < min_p_gap, -torch.inf)
    tokens = scores.argmax(dim=-1, keepdim=True)
    if (top_p < 1).any():
        weights = scaled.exp()
        enough = top_p * weights.sum(dim=-1, keepdim=True)
        while True:  # A winner outside top_p is dropped, with every token that is no likelier.
            is_likelier = logits > logits.gather(1, tokens)
            ahead = (weights * is_likelier).sum(dim=-1, keepdim=True)
            is_outside = (top_p < 1) & (ahead > 0) & (ahead >= enough)
            if not is_outside.any():
                break
            tokens = scores.masked_fill_(is_outside & ~is_likelier, -torch.inf).argmax(dim=-1, keepdim=True)
    return tokens[:, 0]


def gumbel_noise(keys: NDArray[np.uint32], vocab_size: int) -> torch.Tensor:
    """[rows, vocabulary] from `keys` [rows, 2]."""
    bits = np.arange(vocab_size, dtype=np.uint32)[None, :]
    for key in keys.T:
        bits = bits ^ key[:, None]
        for multiplier in NOISE_MULTIPLIERS:
            bits *= np.uint32(multiplier)
            bits ^= bits >> 15
    # An unlikely token wins on a small number. Floats keep all 32 bits there, and only 24 near 1.
    uniform = torch.from_numpy(bits.astype(np.float32)).add_(0.5).mul_(2**-32).clamp_max_(1 - 2**-24)
    return uniform.neg_().log1p_().neg_().log_().neg_()


def report_logprobs(
    logits: torch.Tensor, tokens: torch.Tensor, most: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    logprobs = logits.log_softmax(dim=-1, dtype=torch.float32)
    top = logprobs.topk(most)
    return logprobs.gather(1, tokens[:, None])[:, 0], top.indices, top.values
