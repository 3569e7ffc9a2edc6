"""Grouped-query attention over the blocks of keys that small index heads pick."""

import torch

from fmha_serve.backends.msa.query import SparseQuery
from fmha_serve.core.case import LayerSpec
from fmha_serve.core.mapping import Size
from fmha_serve.kvcache.write import Destination, index_pages
from fmha_serve.models.checkpoint.weights import Weights
from fmha_serve.models.model_config import ModelConfig
from fmha_serve.models.parts import Attention, load_norm
from fmha_serve.models.products.linear import Norm
from fmha_serve.models.self_attention import SelfAttention


class SparseAttention(SelfAttention):
    def __init__(self, config: ModelConfig, weights: Weights, name: str, index: int, spec: LayerSpec) -> None:
        assert spec.sparsity
        heads, dim = weights.ranks.mapping.kv_heads(spec), spec.sparsity.index_dim
        sizes: dict[str, Size] = {f"{name}.index_q_proj": heads * dim, f"{name}.index_k_proj": dim}
        super().__init__(config, weights, name, index, spec, ahead=sizes)
        query_norm, key_norm = (
            load_norm(config, weights, f"{name}.index_{part}_norm", dim).weight for part in "qk"
        )
        self._index_norms = torch.stack([query_norm] * len(heads) + [key_norm])

    def __call__(
        self, values: torch.Tensor, norm: Norm | None, turns: torch.Tensor, attention: Attention
    ) -> torch.Tensor:
        query = self._write_with_index(self.qkv.normed(values, norm), turns, attention)
        return attention.read_into(query.heads.new_empty(query.heads.shape), self._index, query).flatten(1)

    def _write_with_index(
        self, projected: torch.Tensor, turns: torch.Tensor, attention: Attention
    ) -> SparseQuery:
        index_width = self._index_norms.numel()
        heads = self.write(projected[:, index_width:], turns, attention)
        index_heads = projected[:, :index_width].unflatten(1, self._index_norms.shape)
        pages, slots = attention.destination(self._index)
        destination = Destination(index_pages(pages), slots)
        self._ops.rotate_and_write(index_heads, turns, self._index_norms, self._eps, None, destination)
        return SparseQuery(heads, index_heads[:, :-1])
