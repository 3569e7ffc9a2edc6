"""Block-sparse attention by `scaled_dot_product_attention`, with each token's selection as a mask."""

import torch
from torch.nn.attention import sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from fmha_serve.backends.library import Kernel
from fmha_serve.backends.msa.query import SparseQuery
from fmha_serve.backends.msa.selection import select_blocks
from fmha_serve.backends.sdpa.kernel import BACKENDS, MAX_SCORES
from fmha_serve.core.batch import Batch
from fmha_serve.core.case import AttentionCase
from fmha_serve.core.tensors import on_device
from fmha_serve.kvcache.pools import LayerPages
from fmha_serve.kvcache.write import index_pages


class SparseSdpaKernel(Kernel):
    def __init__(self, case: AttentionCase) -> None:
        assert case.layer.sparsity
        self._layer, self._sparsity, self._device = case.layer, case.layer.sparsity, case.device.torch_name

    def plan(self, batch: Batch) -> None:
        self._batch = batch
        page_ids = on_device(batch.page_ids.astype("int64"), self._device)
        self._page_ids = page_ids.split(batch.page_counts.tolist())

    def run(
        self,
        query: SparseQuery,
        pages: LayerPages,
        out: torch.Tensor,
        sinks: torch.Tensor | None = None,
        stats: torch.Tensor | None = None,
    ) -> None:
        batch, layer = self._batch, self._layer
        for request, page_ids in enumerate(self._page_ids):
            keys, values = (side.read(page_ids, out.dtype) for side in (pages.keys, pages.values))
            index_keys = index_pages(pages).keys.read(page_ids, torch.float32)[0]
            first, end = batch.query_starts[request : request + 2].tolist()
            step = max(1, MAX_SCORES // (layer.num_heads * len(index_keys)))
            for start in range(first, end, step):
                tokens = slice(start, min(start + step, end))
                seen = slice(int(batch.positions[tokens.stop - 1]) + 1)
                visible = self._visible(query.index_heads[tokens], index_keys[seen])
                # The kernels that take a mask do not take grouped heads, so a group becomes more rows.
                rows = query.heads[tokens].unflatten(1, (layer.num_kv_heads, -1)).transpose(0, 1)
                with sdpa_kernel(BACKENDS):
                    mixed = scaled_dot_product_attention(
                        rows.flatten(1, 2)[None],
                        keys[None, :, seen],
                        values[None, :, seen],
                        visible.repeat_interleave(layer.group_size, 1)[None],
                        scale=layer.softmax_scale * pages.keys.scale,
                    )
                out[tokens] = mixed.reshape(rows.shape).transpose(0, 1).flatten(1, 2) * pages.values.scale

    def _visible(self, index_heads: torch.Tensor, index_keys: torch.Tensor) -> torch.Tensor:
        """[KV head, token, key], for tokens that are the last of these keys."""
        keys = torch.arange(len(index_keys), device=self._device)
        positions, size = keys[-len(index_heads) :], self._sparsity.block_size
        blocks = select_blocks(index_heads, index_keys, positions, self._sparsity).transpose(0, 1)
        is_chosen = blocks.new_zeros((*blocks.shape[:2], -(-len(keys) // size)), dtype=torch.bool)
        return is_chosen.scatter_(2, blocks, True)[..., keys // size] & (keys <= positions[:, None])
