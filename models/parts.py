"""What a decoder's layer is made of, and what those parts see of the engine."""

from typing import Any, Protocol

import torch

from fmha_serve.kvcache.write import Destination
from fmha_serve.models.linear import Linear, Norm
from fmha_serve.models.model_config import ModelConfig
from fmha_serve.models.weights import Weights


class Attention(Protocol):
    """The cache and the routes of a planned step."""

    def destination(self, layer: int) -> Destination:
        """Where the step's keys and values go."""

    def read(self, layer: int, query: torch.Tensor, sinks: torch.Tensor | None = None) -> torch.Tensor:
        """Attends to the cache, once they are in it. The query and the result are [token, head, dim]."""

    def read_into(self, out: torch.Tensor, layer: int, query: Any) -> torch.Tensor:
        """The same, for a kind of layer that has its own class of queries."""


class Mixer(Protocol):
    """The half of a layer in which tokens meet. It is made from (config, weights, name, index, spec)."""

    @property
    def output(self) -> Linear: ...

    @property
    def kv_scales(self) -> tuple[float, float] | None:
        """The checkpoint's scales for a quantized cache."""

    def __call__(
        self, values: torch.Tensor, norm: Norm | None, turns: torch.Tensor, attention: Attention
    ) -> torch.Tensor:
        """From the layer's input, still to be normed if `norm` is given, to the input of `output`."""


class FeedForward(Protocol):
    def add_to(self, residual: torch.Tensor, values: torch.Tensor, norm: Norm | None) -> None:
        """`values` is still to be normed if `norm` is given. It may be `residual` itself."""


def read_norm_weight(config: ModelConfig, weights: Weights, name: str, width: int) -> torch.Tensor:
    """What the named norm multiplies by. With an offset it is FP32: 1 + w in 16 bits would lose most of w."""
    if config.norm_offset:
        return weights.read(f"{name}.weight", width, dtype=torch.float32).add_(config.norm_offset)
    return weights.read(f"{name}.weight", width)


def load_norm(
    config: ModelConfig, weights: Weights, name: str, width: int | None = None, eps: float | None = None
) -> Norm:
    weight = read_norm_weight(config, weights, name, width or config.hidden_size)
    return Norm(weight, eps or config.rms_norm_eps)
