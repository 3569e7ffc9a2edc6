"""What a decoder's layer is made of, and what those parts see of the engine."""

from typing import Any, Protocol

import torch

from fmha_serve.core.case import LayerSpec
from fmha_serve.core.mapping import Share
from fmha_serve.kvcache.write import Destination
from fmha_serve.models.checkpoint.weights import Weights
from fmha_serve.models.model_config import ModelConfig
from fmha_serve.models.products.linear import Linear, Norm, load_linear
from fmha_serve.models.products.split_products import of_columns


class Attention(Protocol):
    """The cache and the routes of a planned step."""

    def destination(self, layer: int) -> Destination:
        """Where the step's keys and values go."""

    def read(self, layer: int, query: torch.Tensor, sinks: torch.Tensor | None = None) -> torch.Tensor:
        """Attends to the cache, once they are in it. The query and the result are [token, head, dim]."""

    def read_into(self, out: torch.Tensor, layer: int, query: Any) -> torch.Tensor:
        """The same, for a kind of layer that has its own class of queries."""


class Mixer(Protocol):
    """The half of a layer in which tokens meet. It is made from (config, weights, name, index, spec).

    The spec has all heads, and it takes those that the weights' mapping gives this rank.
    """

    @property
    def output(self) -> Linear:
        """Gives this rank's part of the result."""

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


def load_output(
    config: ModelConfig, weights: Weights, name: str, spec: LayerSpec, has_bias: bool = False
) -> Linear:
    """A mixer's `output`. Under Helix it heeds only the heads whose partitions are merged on this rank."""
    mapping, width = weights.ranks.mapping, spec.output_dim
    heads, merged = mapping.heads(spec), mapping.merged_heads(spec)
    linear = load_linear(weights, {f"{name}.o_proj": config.hidden_size}, merged * width, has_bias)
    return of_columns(
        linear, Share(len(heads), merged.start - heads.start, merged.stop - heads.start) * width
    )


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
