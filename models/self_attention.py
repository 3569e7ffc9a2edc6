"""Grouped-query attention, from a layer's input to its output projection."""

from collections.abc import Mapping

import torch

from fmha_serve.core.case import LayerSpec
from fmha_serve.core.mapping import Size
from fmha_serve.models.checkpoint.weights import Weights
from fmha_serve.models.head_transform import HeadTransform
from fmha_serve.models.model_config import ModelConfig
from fmha_serve.models.parts import Attention, load_output, read_norm_weight
from fmha_serve.models.products.linear import Norm, load_linear, ops_for


class SelfAttention:
    def __init__(
        self,
        config: ModelConfig,
        weights: Weights,
        name: str,
        index: int,
        spec: LayerSpec,
        inputs: int | None = None,
        ahead: Mapping[str, Size] | None = None,
    ) -> None:
        """`index` is the layer's number in the cache. `inputs` is the hidden size unless it is given.

        `ahead` names further projections of the input. They join `qkv`, ahead of the queries.
        """
        mapping = weights.ranks.mapping
        heads, kv_heads, dim = mapping.heads(spec), mapping.kv_heads(spec), spec.head_dim
        self._index, self._ops, self._eps = index, ops_for(weights.device), config.rms_norm_eps
        self._num_heads, self._head_dim = len(heads), dim
        sizes = {f"{name}.q_proj": heads * dim} | {f"{name}.{part}_proj": kv_heads * dim for part in "kv"}
        self.qkv = load_linear(
            weights, {**(ahead or {}), **sizes}, inputs or config.hidden_size, config.qkv_bias
        )
        self.output = load_output(config, weights, name, spec, config.output_bias)
        self._head_norms = None
        if config.qk_norm:
            query_norm, key_norm = (
                read_norm_weight(config, weights, f"{name}.{part}_norm", dim) for part in "qk"
            )
            self._head_norms = torch.stack([query_norm] * len(heads) + [key_norm] * len(kv_heads))
        self._sinks = weights.read(f"{name}.sinks", heads, dtype=torch.float32) if spec.has_sinks else None
        self.kv_scales = weights.kv_scales(name)
        self.transform: HeadTransform | None = None
        """Of the queries and keys. It must leave the attention weights as they are."""

    def __call__(
        self, values: torch.Tensor, norm: Norm | None, turns: torch.Tensor, attention: Attention
    ) -> torch.Tensor:
        queries = self.write(self.qkv.normed(values, norm), turns, attention)
        return attention.read(self._index, queries, self._sinks).flatten(1)

    def write(self, projected: torch.Tensor, turns: torch.Tensor, attention: Attention) -> torch.Tensor:
        """From [token, queries | keys | values]: caches the last two, and gives the first by head."""
        heads: torch.Tensor = projected.unflatten(1, (-1, self._head_dim))
        destination = attention.destination(self._index)
        self._ops.rotate_and_write(heads, turns, self._head_norms, self._eps, self.transform, destination)
        return heads[:, : self._num_heads]
