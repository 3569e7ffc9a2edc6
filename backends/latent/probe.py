"""A random MLA problem with a known answer."""

from collections.abc import Sequence
from typing import Any

import torch

from fmha_serve.backends.latent.helix import merge_partitions
from fmha_serve.backends.latent.query import LatentQuery, UpProjection
from fmha_serve.backends.library import Kernel
from fmha_serve.backends.probe import MAX_LOGITS, Probe
from fmha_serve.core.case import Phase
from fmha_serve.core.partition import Partition
from fmha_serve.core.routes import Route
from fmha_serve.kvcache.pools import LayerPages
from fmha_serve.kvcache.write import write_kv


class LatentProbe(Probe):
    def __init__(self, route: Route, requests: Sequence[tuple[int, int]], **options: Any) -> None:
        super().__init__(route, requests, **options)
        self._ranks = 1 if route.case.phase is Phase.PREFILL else route.case.context_ranks

    def run(self, kernel: Kernel) -> torch.Tensor:
        """Under Helix it plans and runs each rank's part in turn, which tests bounds and statistics."""
        if self._ranks == 1:
            return super().run(kernel)
        outs = [self.new_out() for _ in range(self._ranks)]
        stats = [out.new_full((*out.shape[:2], 2), torch.nan, dtype=torch.float32) for out in outs]
        for index in range(self._ranks):
            kernel.plan(Partition(self._ranks, index).own_keys(self.batch))
            kernel.run(self.query, self.layers[0], outs[index], stats=stats[index])
        merge_partitions(torch.stack(outs), torch.stack(stats), outs[0])
        return outs[0]

    def _fill(self, pages: LayerPages, slots: torch.Tensor) -> None:
        write_kv(pages, slots, self._normal(len(slots), 1, self._layer.head_dim))

    def _make_query(self) -> LatentQuery:
        layer, sizes = self._layer, self._layer.latent
        assert sizes
        width = sizes.key_dim + layer.head_dim - sizes.latent_dim
        up = self._normal(layer.num_heads, sizes.key_dim + sizes.value_dim, sizes.latent_dim)
        heads = self._normal(self.batch.num_tokens, layer.num_heads, width)
        return LatentQuery(heads, UpProjection.of(up * sizes.latent_dim**-0.5, sizes.key_dim))

    def _reference(self, pages: LayerPages, request: int) -> torch.Tensor:
        """Absorbed, which in FP32 loses nothing, and takes no memory for each head and key."""
        batch, layer, device = self.batch, self._layer, self.query.heads.device
        page_ids = torch.from_numpy(batch.page_ids[slice(*batch.page_starts[request : request + 2])])
        rows = pages.keys.read(page_ids.to(device), torch.float32)[0] * pages.keys.scale
        tokens = slice(*batch.query_starts[request : request + 2])
        key_up, value_up = (part.float() for part in self.query.up.by_head)
        positions = torch.from_numpy(batch.positions[tokens]).to(device)
        step = max(1, MAX_LOGITS // (layer.num_heads * max(rows.shape)))
        outputs = []
        for heads, position in zip(self.query.heads[tokens].split(step), positions.split(step), strict=True):
            plain, rotary = heads.float().tensor_split([key_up.shape[1]], 2)
            logits = torch.cat([torch.einsum("thd,hdc->thc", plain, key_up), rotary], 2) @ rows.T
            logits.masked_fill_(torch.arange(len(rows), device=device) > position[:, None, None], -torch.inf)
            mixed = (logits * layer.softmax_scale).softmax(-1) @ rows[:, : key_up.shape[2]]
            outputs.append(torch.einsum("thc,hdc->thd", mixed, value_up))
        return torch.cat(outputs)
