"""The decoder of every family. What differs between them is in their `ModelConfig`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import ModuleType

import torch
import torch.nn.functional as F

from fmha_serve.models import torch_ops
from fmha_serve.models.head_transform import HeadTransform, hadamard, inverse_gain
from fmha_serve.models.model_config import ModelConfig
from fmha_serve.models.rope import Rotary
from fmha_serve.models.weights import Weights

Attend = Callable[[int, torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
"""Takes a layer's index, queries, keys and values, each [tokens, heads, dim], and caches the last two."""


@dataclass(frozen=True)
class Linear:
    weight: torch.Tensor
    bias: torch.Tensor | None

    @classmethod
    def load(cls, weights: Weights, outputs: Mapping[str, int], inputs: int, has_bias: bool) -> "Linear":
        """Fuses the named projections, which take one input, into one matrix product."""
        weight = weights.read_fused({f"{name}.weight": size for name, size in outputs.items()}, inputs)
        biases = {f"{name}.bias": size for name, size in outputs.items()}
        return cls(weight, weights.read_fused(biases) if has_bias else None)

    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        return F.linear(values, self.weight, self.bias)


class SelfAttention:
    def __init__(self, config: ModelConfig, weights: Weights, name: str, index: int, ops: ModuleType) -> None:
        heads, kv_heads, dim = config.num_attention_heads, config.num_key_value_heads, config.head_dim
        self._index, self._ops, self._eps = index, ops, config.rms_norm_eps
        self._head_counts, self._head_dim = (heads, kv_heads, kv_heads), dim
        sizes = {f"{name}.{part}_proj": n * dim for part, n in zip("qkv", self._head_counts, strict=True)}
        self._qkv = Linear.load(weights, sizes, config.hidden_size, config.qkv_bias)
        self.output = Linear.load(
            weights, {f"{name}.o_proj": config.hidden_size}, heads * dim, config.output_bias
        )
        self._head_norms = None
        if config.qk_norm:
            query_norm, key_norm = (weights.read(f"{name}.{part}_norm.weight", dim) for part in "qk")
            self._head_norms = torch.stack([query_norm] * heads + [key_norm] * kv_heads)
        self.kv_scales = weights.kv_scales(name)
        self.transform: HeadTransform | None = None
        """Of the queries and keys. It must leave the attention weights as they are."""

    def transform_values(self, gain: torch.Tensor) -> None:
        """From now on, values are `hadamard(value * gain)`, which the output projection undoes.

        `gain` is [KV heads, dim]. Both steps become part of the weights, and cost nothing per token.
        """
        kv_heads, dim = gain.shape
        for tensor in (self._qkv.weight, self._qkv.bias):
            if tensor is not None:
                by_input = tensor[-kv_heads * dim :].view(kv_heads, dim, -1).permute(2, 0, 1)
                by_input.copy_(hadamard(by_input * gain))
        readers = self.value_readers
        readers.copy_(hadamard(readers * inverse_gain(gain)[:, None]))

    @property
    def value_readers(self) -> torch.Tensor:
        """The output projection as [output, KV head, query head of its group, dim]."""
        weight = self.output.weight
        return weight.view(len(weight), self._head_counts[-1], -1, self._head_dim)

    def mix(self, hidden: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, attend: Attend) -> torch.Tensor:
        """The heads' results side by side, before the output projection."""
        heads = self._qkv(hidden).view(hidden.shape[0], -1, self._head_dim)
        rotated = heads[:, : -self._head_counts[-1]]
        self._ops.norm_and_rotate(rotated, cos, sin, self._head_norms, self._eps, self.transform)
        query, key, value = heads.split_with_sizes(self._head_counts, dim=1)
        return attend(self._index, query, key, value).flatten(1)


class Mlp:
    def __init__(self, config: ModelConfig, weights: Weights, name: str, ops: ModuleType) -> None:
        outer, inner, has_bias = config.hidden_size, config.intermediate_size, config.mlp_bias
        self._ops = ops
        self._gate_up = Linear.load(
            weights, {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}, outer, has_bias
        )
        self._down = Linear.load(weights, {f"{name}.down_proj": outer}, inner, has_bias)

    def __call__(self, hidden: torch.Tensor) -> torch.Tensor:
        return self._down(self._ops.silu_and_mul(self._gate_up(hidden)))


class Layer:
    def __init__(self, config: ModelConfig, weights: Weights, index: int, ops: ModuleType) -> None:
        name = f"model.layers.{index}"
        self.attention_norm = weights.read(f"{name}.input_layernorm.weight", config.hidden_size)
        self.attention = SelfAttention(config, weights, f"{name}.self_attn", index, ops)
        self.mlp_norm = weights.read(f"{name}.post_attention_layernorm.weight", config.hidden_size)
        self.mlp = Mlp(config, weights, f"{name}.mlp", ops)


class Decoder:
    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        self.config = config
        self.device = weights.device
        self._ops = _ops_for(weights.device)
        self._eps = config.rms_norm_eps
        self.rotary = Rotary(config.rope, config.head_dim, weights.device)
        table_shape = config.vocab_size, config.hidden_size
        self._embedding = weights.read("model.embed_tokens.weight", *table_shape)
        self.layers = [Layer(config, weights, index, self._ops) for index in range(config.num_hidden_layers)]
        self._final_norm = weights.read("model.norm.weight", config.hidden_size)
        self._head = (
            self._embedding if config.tie_word_embeddings else weights.read("lm_head.weight", *table_shape)
        )

    @property
    def kv_scales(self) -> dict[int, tuple[float, float]]:
        """The checkpoint's key and value scales, for the layers that have them."""
        return {
            index: scales for index, layer in enumerate(self.layers) if (scales := layer.attention.kv_scales)
        }

    def forward(
        self, tokens: torch.Tensor, positions: torch.Tensor, attend: Attend, rows: torch.Tensor | None = None
    ) -> torch.Tensor:
        """The final hidden states of the given rows, or of all tokens."""
        add_rms_norm = self._ops.add_rms_norm
        cos, sin = self.rotary.cos_sin(positions)
        hidden = F.embedding(tokens, self._embedding)
        residual = torch.zeros_like(hidden)
        for layer in self.layers:
            add_rms_norm(hidden, residual, layer.attention_norm, self._eps)
            hidden = layer.attention.mix(hidden, cos, sin, attend)
            if rows is not None and layer is self.layers[-1]:
                hidden, residual = hidden[rows], residual[rows]  # the others have left their last keys
            hidden = layer.attention.output(hidden)
            add_rms_norm(hidden, residual, layer.mlp_norm, self._eps)
            hidden = layer.mlp(hidden)
        add_rms_norm(hidden, residual, self._final_norm, self._eps)
        return hidden

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        return F.linear(hidden, self._head)


def _ops_for(device: torch.device) -> ModuleType:
    if device.type == "cpu":
        return torch_ops
    from fmha_serve.models import triton_ops  # a CPU install has no Triton

    return triton_ops
