"""The residual stream of one forward pass: what each half of a layer reads, and what it adds to."""

from collections.abc import Callable

import torch

from fmha_serve.models.checkpoint.weights import Weights
from fmha_serve.models.families.kimi import Kimi
from fmha_serve.models.model_config import ModelConfig
from fmha_serve.models.products.linear import Norm

Input = tuple[torch.Tensor, Norm | None]
"""Values, and the norm that is still to be applied to them."""


class Stream:
    def __init__(self, embedded: torch.Tensor) -> None:
        self.residual = embedded

    def before_attention(self, number: int, norm: Norm) -> Input:
        return self.residual, norm

    def before_feed_forward(self, number: int, norm: Norm) -> Input:
        return self.residual, norm

    def keep(self, rows: torch.Tensor) -> None:
        self.residual = self.residual[rows]

    def hand_over(self) -> torch.Tensor:
        """[token, `stream_width`], from which the next stage starts its own stream."""
        return self.residual

    def end(self, norm: Norm) -> torch.Tensor:
        return norm(self.residual)


def stream_width(config: ModelConfig, number: int) -> int:
    """What a token carries into the layer of that number: the residual, and any snapshots before it."""
    block = config.attn_res_block_size if isinstance(config, Kimi) else None
    return config.hidden_size * (1 + (-(-number // block) if block else 0))


def load_stream(config: ModelConfig, weights: Weights, model: str) -> Callable[[torch.Tensor], Stream]:
    """What starts a stream from embedded tokens or a hand-over. `model` starts tensors' names."""
    if isinstance(config, Kimi) and config.attn_res_block_size:
        from fmha_serve.models.attention_residuals import load_snapshot_stream  # no other model loads it

        return load_snapshot_stream(config, weights, model)
    return Stream
