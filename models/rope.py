"""Rotary position embeddings, with the published ways of stretching their context."""

import math

import torch

from fmha_serve.models.model_config import Rope


class Rotary:
    def __init__(self, rope: Rope, width: int, device: torch.device) -> None:
        """`width` is the number of a head's channels that turn. It may be 0."""
        natural = 1 / rope.rope_theta ** (torch.arange(0, width, 2, dtype=torch.float32) / width)
        slowed = _share_slowed(rope, natural)
        self._frequencies = (natural * (1 - slowed) + natural / rope.factor * slowed).to(device)
        self._gain = torch.tensor(_yarn_gain(rope) if rope.rope_type == "yarn" else 1.0, device=device)

    def turns(self, positions: torch.Tensor) -> torch.Tensor:
        """cos + i sin as [tokens, width / 2]. Made once a step, so no table grows with the context."""
        return torch.polar(self._gain, positions[:, None] * self._frequencies)


def _share_slowed(rope: Rope, frequencies: torch.Tensor) -> torch.Tensor | float:
    """For each channel pair, from 0 (turns as it was trained) to 1 (turns `factor` times slower)."""
    trained_len, num_pairs = rope.original_max_position_embeddings, len(frequencies)
    if rope.rope_type == "llama3":
        turns = frequencies * trained_len / (2 * math.pi)
        return 1 - _ramp(turns, rope.low_freq_factor, rope.high_freq_factor)
    if rope.rope_type == "yarn":
        first, last = (
            num_pairs * math.log(trained_len / (2 * math.pi * turns), rope.rope_theta)
            for turns in (rope.beta_fast, rope.beta_slow)
        )
        if rope.truncate:
            first, last = math.floor(first), math.ceil(last)
        return _ramp(torch.arange(num_pairs), max(first, 0), min(last, 2 * num_pairs - 1))
    return {"default": 0.0, "linear": 1.0}[rope.rope_type]


def _ramp(values: torch.Tensor, low: float, high: float) -> torch.Tensor:
    return ((values - low) / (high - low or 1e-3)).clamp(0, 1)


def _yarn_gain(rope: Rope) -> float:
    if rope.attention_factor is not None:
        return rope.attention_factor
    if rope.mscale and rope.mscale_all_dim:
        return rope.yarn_gain(rope.mscale) / rope.yarn_gain(rope.mscale_all_dim)
    return rope.yarn_gain(1)
