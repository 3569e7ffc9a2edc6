"""Prefill for MLA: cached latents are expanded into each head's keys and values, a bounded number at a time.

A pair of query and key then costs less than a third of what it does absorbed. New tokens are read back
from the cache like any others, so a prompt sees the same keys however it is cut into steps.
"""

import numpy as np
import torch

from fmha_serve.backends.latent.chunks import chunks_of
from fmha_serve.backends.latent.primitives import DenseAttention, Expanded, write_statistics
from fmha_serve.backends.latent.query import LatentQuery
from fmha_serve.backends.library import Kernel
from fmha_serve.core.batch import Batch, BatchLimits
from fmha_serve.core.case import AttentionCase
from fmha_serve.core.tensors import TORCH_DTYPES, on_device
from fmha_serve.kvcache.pools import LayerPages

EXPANDED_BYTES = 1 << 30
"""For the keys and values of one call, unless those of a step's new tokens alone take more."""


class ExpandingKernel(Kernel):
    def __init__(self, case: AttentionCase, limits: BatchLimits, attention: DenseAttention) -> None:
        layer = case.layer
        assert layer.latent
        self._attention, self._device = attention, case.device.torch_name
        self._width = layer.num_heads * (layer.latent.key_dim + layer.latent.value_dim)
        fitting = EXPANDED_BYTES // (self._width * TORCH_DTYPES[layer.dtype].itemsize)
        self._max_keys = max(limits.max_tokens, min(fitting, limits.max_requests * limits.max_seq_len))

    def plan(self, batch: Batch) -> None:
        self._chunks = list(chunks_of(batch, self._max_keys))
        slots = np.concatenate([chunk.slots for chunk in self._chunks], dtype=np.int32)
        self._slots = on_device(slots, self._device).split([len(chunk.slots) for chunk in self._chunks])
        self._attention.plan([chunk.ragged for chunk in self._chunks])

    def run(
        self,
        query: LatentQuery,
        pages: LayerPages,
        out: torch.Tensor,
        sinks: torch.Tensor | None = None,
        stats: torch.Tensor | None = None,
    ) -> None:
        # Both are made whether or not this batch fills them. Start-up sizes the cache by the memory of
        # one step, which then covers any other.
        product, total = (
            out.new_empty(self._max_keys, self._width),
            torch.empty_like(out, dtype=torch.float32),
        )

        def attend(call: int, call_stats: torch.Tensor | None) -> None:
            tokens, kv = self._chunks[call].tokens, self._expand(query, pages, self._slots[call], product)
            self._attention.run(call, query.heads[tokens], kv, out[tokens], call_stats)

        if len(self._chunks) == 1:
            attend(0, stats)
            return
        part_stats = total.new_empty(*out.shape[:2], 2)
        attend(0, part_stats)
        total.copy_(out)
        log_sums = _log_sums(part_stats)
        for call, (_, tokens, _) in enumerate(self._chunks[1:], 1):
            attend(call, part_stats[tokens])
            _merge(total[tokens], log_sums[tokens], out[tokens], _log_sums(part_stats[tokens]))
        out.copy_(total)
        if stats is not None:
            write_statistics(stats, log_sums[..., 0])

    def load(
        self, query: LatentQuery, pages: LayerPages, out: torch.Tensor, sinks: torch.Tensor | None
    ) -> None:
        slots = torch.zeros(len(out), dtype=torch.int32, device=self._device)
        kv = self._expand(query, pages, slots, out.new_empty(len(out), self._width))
        self._attention.load(query.heads, kv, out)

    def _expand(
        self, query: LatentQuery, pages: LayerPages, slots: torch.Tensor, room: torch.Tensor
    ) -> Expanded:
        scale, product = pages.keys.scale, room[: len(slots)]
        rows = pages.keys.data.flatten(0, 2)[slots]
        if query.sharers:
            query.sharers.sum(rows.view(torch.uint8))  # exact in any format, as all terms but one are zero
        latents, rotary = rows.to(room.dtype).tensor_split([pages.layout.latent_dim], 1)
        # Scaling the product, and not the latents, spares them a rounding.
        product.addmm_(latents, query.up.weight.T, beta=0, alpha=scale)
        if scale != 1:
            rotary *= scale
        keys, values = query.up.split(product, 1)
        return Expanded(keys, rotary, values)


def _log_sums(stats: torch.Tensor) -> torch.Tensor:
    """[token, head, 1]"""
    return stats[..., :1] + stats[..., 1:].log()


def _merge(total: torch.Tensor, log_sums: torch.Tensor, part: torch.Tensor, part_sums: torch.Tensor) -> None:
    """Takes a part into the first two. Each token has seen its own key, so only the part can be empty."""
    share = torch.sigmoid(part_sums - log_sums)
    total.mul_(1 - share).addcmul_(part, share)
    torch.logaddexp(log_sums, part_sums, out=log_sums)
