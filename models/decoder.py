"""The decoder of every family. What differs between them is in their `ModelConfig`."""

from collections.abc import Callable
from typing import Protocol

import torch
import torch.nn.functional as F

from fmha_serve.kvcache.write import Destination
from fmha_serve.models.head_transform import HeadTransform
from fmha_serve.models.linear import Norm, load_linear, ops_for, plain_linear
from fmha_serve.models.model_config import ModelConfig
from fmha_serve.models.rope import Rotary
from fmha_serve.models.weights import Weights

Tap = Callable[[int, torch.Tensor], object]
"""Is shown the residual stream before each layer, which overwrites it, and after the last."""


class Attention(Protocol):
    """The cache and the routes of a planned step."""

    def destination(self, layer: int) -> Destination:
        """Where the step's keys and values go."""

    def read(self, layer: int, query: torch.Tensor) -> torch.Tensor:
        """Attends to the cache, once they are in it. Both tensors are [token, head, dim]."""


class SelfAttention:
    def __init__(
        self, config: ModelConfig, weights: Weights, name: str, index: int, inputs: int | None = None
    ) -> None:
        """`index` is the layer's number in the cache. `inputs` is the hidden size unless it is given."""
        heads, kv_heads, dim = config.num_attention_heads, config.num_key_value_heads, config.head_dim
        self._index, self._ops, self._eps = index, ops_for(weights.device), config.rms_norm_eps
        self._num_heads, self._head_dim = heads, dim
        sizes = {f"{name}.q_proj": heads * dim} | {f"{name}.{part}_proj": kv_heads * dim for part in "kv"}
        self.qkv = load_linear(weights, sizes, inputs or config.hidden_size, config.qkv_bias)
        self.output = load_linear(
            weights, {f"{name}.o_proj": config.hidden_size}, heads * dim, config.output_bias
        )
        self._head_norms = None
        if config.qk_norm:
            query_norm, key_norm = (weights.read(f"{name}.{part}_norm.weight", dim) for part in "qk")
            self._head_norms = torch.stack([query_norm] * heads + [key_norm] * kv_heads)
        self.kv_scales = weights.kv_scales(name)
        self.transform: HeadTransform | None = None
        """Of the queries and keys. It must leave the attention weights as they are."""

    def mix(self, qkv: torch.Tensor, turns: torch.Tensor, attention: Attention) -> torch.Tensor:
        """From the output of `self.qkv` to the input of `self.output`."""
        heads = qkv.view(len(qkv), -1, self._head_dim)
        destination = attention.destination(self._index)
        self._ops.rotate_and_write(heads, turns, self._head_norms, self._eps, self.transform, destination)
        return attention.read(self._index, heads[:, : self._num_heads]).flatten(1)


class Mlp:
    def __init__(self, config: ModelConfig, weights: Weights, layer: str) -> None:
        outer, inner, has_bias = config.hidden_size, config.intermediate_size, config.mlp_bias
        self._norm = load_norm(config, weights, f"{layer}.post_attention_layernorm")
        self._gate_up = load_linear(
            weights, {f"{layer}.mlp.gate_proj": inner, f"{layer}.mlp.up_proj": inner}, outer, has_bias
        )
        self._down = load_linear(weights, {f"{layer}.mlp.down_proj": outer}, inner, has_bias)

    def add_to(self, residual: torch.Tensor) -> None:
        self._down.add_to(residual, self._gate_up.gated(residual, self._norm))


class Layer:
    def __init__(self, config: ModelConfig, weights: Weights, name: str, index: int) -> None:
        self.attention_norm = load_norm(config, weights, f"{name}.input_layernorm")
        self.attention = SelfAttention(config, weights, f"{name}.self_attn", index)
        self.mlp = Mlp(config, weights, name)


class Decoder:
    def __init__(self, config: ModelConfig, weights: Weights, first_layer: int = 0) -> None:
        """A draft model's layers are numbered on from the target's, starting at `first_layer`."""
        self.config = config
        self.device = weights.device
        self.first_layer = first_layer
        self.rotary = Rotary(config.rope, config.head_dim, weights.device)
        table_shape = config.vocab_size, config.hidden_size
        self.embedding = weights.read("model.embed_tokens.weight", *table_shape)
        self.layers = [
            Layer(config, weights, f"model.layers.{number}", first_layer + number)
            for number in range(config.num_hidden_layers)
        ]
        self._final_norm = load_norm(config, weights, "model.norm")
        self._head = plain_linear(
            self.embedding if config.tie_word_embeddings else weights.read("lm_head.weight", *table_shape)
        )

    @property
    def kv_scales(self) -> dict[int, tuple[float, float]]:
        """The checkpoint's key and value scales, for the layers that have them."""
        layers = enumerate(self.layers, self.first_layer)
        return {index: scales for index, layer in layers if (scales := layer.attention.kv_scales)}

    def forward(
        self,
        tokens: torch.Tensor,
        positions: torch.Tensor,
        attention: Attention,
        rows: torch.Tensor | None = None,
        tap: Tap | None = None,
    ) -> torch.Tensor:
        """The final hidden states of the given rows, or of all tokens."""
        turns = self.rotary.turns(positions)
        residual = F.embedding(tokens, self.embedding)
        for number, layer in enumerate(self.layers):
            if tap:
                tap(number, residual)
            qkv = layer.attention.qkv.normed(residual, layer.attention_norm)
            mixed = layer.attention.mix(qkv, turns, attention)
            if rows is not None and layer is self.layers[-1]:
                mixed, residual = mixed[rows], residual[rows]  # the others have left their last keys
            layer.attention.output.add_to(residual, mixed)
            layer.mlp.add_to(residual)
        if tap:
            tap(len(self.layers), residual)
        return self._final_norm(residual)

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        return self._head(hidden)


def load_norm(config: ModelConfig, weights: Weights, name: str) -> Norm:
    return Norm(weights.read(f"{name}.weight", config.hidden_size), config.rms_norm_eps)
