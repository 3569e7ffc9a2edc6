"""Decode and verify for MLA. Nothing is expanded: the up-projection moves to the queries and the results.

With U and V its two halves for a head, q . (U c) = (U' q) . c, and the sum of p (V c) is V (sum of p c).
"""

from dataclasses import replace

import torch

from fmha_serve.backends.latent.primitives import AbsorbedAttention, AbsorbedQuery
from fmha_serve.backends.latent.query import LatentQuery
from fmha_serve.backends.library import Kernel
from fmha_serve.core.batch import Batch
from fmha_serve.kvcache.pools import LayerPages


class AbsorbingKernel(Kernel):
    def __init__(self, attention: AbsorbedAttention, *, takes_scale: bool) -> None:
        """Unless the attention `takes_scale`, the cache's scale moves along with the up-projection."""
        self._attention, self._takes_scale = attention, takes_scale

    def plan(self, batch: Batch) -> None:
        self._attention.plan(batch)

    def run(
        self,
        query: LatentQuery,
        pages: LayerPages,
        out: torch.Tensor,
        sinks: torch.Tensor | None = None,
        stats: torch.Tensor | None = None,
    ) -> None:
        scale = 1.0 if self._takes_scale else pages.keys.scale
        if scale != 1:
            pages = replace(pages, keys=replace(pages.keys, scale=1.0))
        absorbed, mixed = _absorb(query, scale)
        self._attention.run(absorbed, pages, mixed, stats)
        out.transpose(0, 1).baddbmm_(mixed.transpose(0, 1), query.up.by_head[1].mT, beta=0, alpha=scale)

    def load(
        self, query: LatentQuery, pages: LayerPages, out: torch.Tensor, sinks: torch.Tensor | None
    ) -> None:
        absorbed, mixed = _absorb(query)
        self._attention.load(absorbed, pages, mixed)


def _absorb(query: LatentQuery, scale: float = 1.0) -> tuple[AbsorbedQuery, torch.Tensor]:
    """The query for the cached rows, and room for its mix of their latents."""
    (plain, rotary), weight = query.heads.tensor_split([query.up.key_dim], 2), query.up.by_head[0]
    latent = plain.new_empty(len(weight), len(plain), weight.shape[2])
    latent = latent.baddbmm_(plain.transpose(0, 1), weight, beta=0, alpha=scale).transpose(0, 1)
    return AbsorbedQuery(latent, rotary if scale == 1 else rotary * scale), latent.new_empty(latent.shape)
