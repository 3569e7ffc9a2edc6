"""A random sparse problem with a known answer.

Index heads and index keys are small whole numbers. Every score is then exact in any order of summation,
so two blocks tie or differ by at least 1, and rounding cannot change the selection.
"""

import torch

from fmha_serve.backends.msa.query import SparseQuery
from fmha_serve.backends.msa.selection import select_blocks
from fmha_serve.backends.probe import MAX_LOGITS, Probe
from fmha_serve.core.case import BlockSparsity
from fmha_serve.kvcache.pools import LayerPages
from fmha_serve.kvcache.write import index_pages, write_kv

LARGEST_KEY, LARGEST_QUERY = 16, 128
"""FP8, and BF16, hold every whole number up to these."""


class SparseProbe(Probe):
    LONG_CONTEXT = 4000

    @property
    def _sparsity(self) -> BlockSparsity:
        assert self._layer.sparsity
        return self._layer.sparsity

    def _fill(self, pages: LayerPages, slots: torch.Tensor) -> None:
        super()._fill(pages, slots)
        write_kv(index_pages(pages), slots, self._whole_numbers(len(slots), 1, LARGEST_KEY))

    def _make_query(self) -> SparseQuery:
        index_heads = self._whole_numbers(self.batch.num_tokens, self._layer.num_kv_heads + 1, LARGEST_QUERY)
        return SparseQuery(super()._make_query(), index_heads[:, :-1])

    def _whole_numbers(self, tokens: int, heads: int, largest: int) -> torch.Tensor:
        normal = self._normal(tokens, heads, self._sparsity.index_dim)
        return normal.mul_(largest / 4).round_().clamp_(-largest, largest)

    def _reference(self, pages: LayerPages, request: int) -> torch.Tensor:
        batch, layer, sparsity, device = self.batch, self._layer, self._sparsity, self._random.device
        page_ids = torch.from_numpy(batch.page_ids[slice(*batch.page_starts[request : request + 2])]).to(
            device
        )
        keys, values, index_keys = (
            side.read(page_ids, torch.float32) * side.scale
            for side in (pages.keys, pages.values, index_pages(pages).keys)
        )
        kv_heads, num_keys, dim = keys.shape
        heads, offsets = (torch.arange(size, device=device) for size in (kv_heads, sparsity.block_size))
        all_positions = torch.from_numpy(batch.positions).to(device)
        step = max(1, MAX_LOGITS // (kv_heads * max(num_keys, sparsity.top_blocks * len(offsets) * dim)))
        first, end = batch.query_starts[request : request + 2]
        outputs = []
        for tokens in (slice(start, min(start + step, end)) for start in range(first, end, step)):
            query, positions = self.query[tokens], all_positions[tokens]
            blocks = select_blocks(query.index_heads, index_keys[0], positions, sparsity)
            chosen = (blocks[..., None] * len(offsets) + offsets).flatten(2)
            places = heads[:, None], chosen.clamp_max(num_keys - 1)
            logits = query.heads.float().unflatten(1, (kv_heads, -1)) @ keys[places].mT * layer.softmax_scale
            logits.masked_fill_(chosen[:, :, None] > positions[:, None, None, None], -torch.inf)
            outputs.append((logits.softmax(-1) @ values[places]).flatten(1, 2))
        return torch.cat(outputs)
