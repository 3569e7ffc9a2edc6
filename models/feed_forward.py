"""The half of a layer that works on each token alone."""

import torch

from fmha_serve.models.linear import Norm, load_linear
from fmha_serve.models.model_config import ModelConfig
from fmha_serve.models.parts import FeedForward
from fmha_serve.models.weights import Weights


class Mlp:
    def __init__(self, config: ModelConfig, weights: Weights, name: str) -> None:
        outer, inner, has_bias = config.hidden_size, config.intermediate_size, config.mlp_bias
        sizes = {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}
        self._gate_up = load_linear(weights, sizes, outer, has_bias)
        self._down = load_linear(weights, {f"{name}.down_proj": outer}, inner, has_bias)

    def add_to(self, residual: torch.Tensor, values: torch.Tensor, norm: Norm | None) -> None:
        self._down.add_to(residual, self._gate_up.gated(values, norm))


def load_feed_forward(config: ModelConfig, weights: Weights, layer: str, number: int) -> FeedForward:
    """`layer` is the start of its tensors' names, and `number` its place in the checkpoint."""
    return Mlp(config, weights, f"{layer}.mlp")
