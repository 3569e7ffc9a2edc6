"""MiniMax-M3's target. One launch norms, turns and caches a sparse layer's heads and its index heads."""

import torch

from fmha_serve.backends.msa.query import SparseQuery
from fmha_serve.core.case import Dtype, ScaleOrder
from fmha_serve.kvcache.layout import PoolLayout
from fmha_serve.models.families.minimax_m3 import KERNELS
from fmha_serve.models.kernels import indexed_write
from fmha_serve.models.parts import Attention
from fmha_serve.models.sparse_attention import SparseAttention

MOST_TOKENS = 64
"""With many more, a launch costs nothing, and two kernels were the faster on an H100."""


@KERNELS.op(mutates=("projected", "keys", "key_scales", "values", "value_scales", "index_keys"))
def write_with_index(
    projected: torch.Tensor,
    turns: torch.Tensor,
    norms: list[torch.Tensor],
    eps: float,
    transform: list[torch.Tensor],
    keys: torch.Tensor,
    key_scales: torch.Tensor | None,
    values: torch.Tensor,
    value_scales: torch.Tensor | None,
    index_keys: torch.Tensor,
    slots: torch.Tensor,
    scales: list[float],
    kv_dtype: str,
    index_dtype: str,
    scale_order: str,
) -> None:
    """`projected` is [token, index heads | index key | queries | keys | values], of one head size.

    `norms` are of the heads and then of the index, and `scales` of the keys, values and index keys.
    `transform` is empty, or a `HeadTransform`.
    """
    (_, kv_heads, page_size, _), dim = keys.shape, index_keys.shape[3]
    layouts = (
        PoolLayout(kv_heads, dim, page_size, Dtype(kv_dtype), ScaleOrder(scale_order)),
        PoolLayout(1, dim, page_size, Dtype(index_dtype)),
    )
    pools = (keys, key_scales), (values, value_scales), (index_keys, None)
    indexed_write.write_with_index(projected, turns, norms, eps, transform, pools, slots, scales, layouts)


class OneWriteSparseAttention(SparseAttention):
    def _write_with_index(
        self, projected: torch.Tensor, turns: torch.Tensor, attention: Attention
    ) -> SparseQuery:
        if len(projected) > MOST_TOKENS:
            return super()._write_with_index(projected, turns, attention)
        pages, slots = attention.destination(self._index)
        keys, values, index_keys, layout = pages.keys, pages.values, pages.index_keys, pages.layout
        assert index_keys and layout.index_dtype and self._head_norms is not None
        write_with_index(
            projected,
            turns,
            [self._head_norms, self._index_norms],
            self._eps,
            [self.transform.centre, self.transform.gain] if self.transform else [],
            *keys.as_pointers,
            *values.as_pointers,
            index_keys.as_pointers[0],
            slots,
            [keys.scale, values.scale, index_keys.scale],
            layout.kv_dtype,
            layout.index_dtype,
            layout.scale_order,
        )
        heads, first = projected.unflatten(1, (-1, self._head_dim)), len(self._index_norms)
        return SparseQuery(heads[:, first : first + self._num_heads], heads[:, : first - 1])
