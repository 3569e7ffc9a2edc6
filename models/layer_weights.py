"""Roughly how many weights a model's layers have, for the engine's estimates of what a step costs."""

from statistics import fmean
from typing import NamedTuple

from fmha_serve.models.feed_forward_spec import DenseSpec, FeedForwardSpec
from fmha_serve.models.model_config import ModelConfig


class LayerWeights(NamedTuple):
    active: float
    """Those that one token is multiplied by."""

    stored: float
    """Those that a large step reads. With experts, they are many times more."""


def mean_layer_weights(model: ModelConfig) -> LayerWeights:
    hidden = model.hidden_size
    attention = 2 * hidden * (model.num_attention_heads + model.num_key_value_heads) * model.head_dim
    layers = [_feed_forward(model.feed_forward(number), hidden) for number in range(model.num_hidden_layers)]
    return LayerWeights(*(attention + fmean(counts) for counts in zip(*layers, strict=True)))


def _feed_forward(spec: FeedForwardSpec, hidden: int) -> LayerWeights:
    if isinstance(spec, DenseSpec):
        return LayerWeights(3 * hidden * spec.width, 3 * hidden * spec.width)
    inputs = spec.latent.width if spec.latent else hidden
    expert = 3 * inputs * spec.width
    common = hidden * (3 * spec.shared_width + spec.num_experts + (2 * inputs if spec.latent else 0))
    return LayerWeights(common + spec.routing.top_k * expert, common + spec.num_experts * expert)
