"""Decode and verify for MLA. Nothing is expanded: the up-projection moves to the queries and the results.

With U and V its two halves for a head, q . (U c) = (U' q) . c, and the sum of p (V c) is V (sum of p c).
"""

import torch

from fmha_serve.backends.latent.primitives import AbsorbedAttention, AbsorbedQuery
from fmha_serve.backends.latent.query import LatentQuery
from fmha_serve.backends.library import Kernel
from fmha_serve.core.batch import Batch
from fmha_serve.kvcache.pools import LayerPages


class AbsorbingKernel(Kernel):
    def __init__(self, attention: AbsorbedAttention) -> None:
        self._attention = attention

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
        absorbed, mixed = _absorb(query)
        self._attention.run(absorbed, pages, mixed, stats)
        torch.bmm(mixed.transpose(0, 1), query.up.by_head[1].mT, out=out.transpose(0, 1))

    def load(
        self, query: LatentQuery, pages: LayerPages, out: torch.Tensor, sinks: torch.Tensor | None
    ) -> None:
        absorbed, mixed = _absorb(query)
        self._attention.load(absorbed, pages, mixed)


def _absorb(query: LatentQuery) -> tuple[AbsorbedQuery, torch.Tensor]:
    """The query for the cached rows, and room for its mix of their latents."""
    key_dim = query.up.key_dim
    latent = torch.bmm(query.heads[..., :key_dim].transpose(0, 1), query.up.by_head[0]).transpose(0, 1)
    return AbsorbedQuery(latent, query.heads[..., key_dim:]), latent.new_empty(latent.shape)
