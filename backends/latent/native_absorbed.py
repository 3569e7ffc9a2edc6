"""Launches the kernels of `native` for absorbed attention."""

import math
from dataclasses import replace

import torch

from fmha_serve.backends.latent.kernels.few_rows import attend_few_latent_rows
from fmha_serve.backends.latent.kernels.hopper import attend_latents_on_hopper
from fmha_serve.backends.latent.library import cached_sizes
from fmha_serve.backends.latent.native_tiling import absorbed_tiling
from fmha_serve.backends.latent.primitives import AbsorbedAttention, AbsorbedQuery, visible_keys
from fmha_serve.backends.native.kernels.steps import Geometry
from fmha_serve.backends.native.launches import Parts, Pass, divide, for_cache
from fmha_serve.backends.native.plan import Planner, max_parts, max_plan_size
from fmha_serve.backends.native.tiling import KernelKind
from fmha_serve.core.batch import NULL_PAGE, Batch, BatchLimits
from fmha_serve.core.case import AttentionCase
from fmha_serve.core.tensors import upload
from fmha_serve.kvcache.pools import LayerPages

KERNELS = {KernelKind.FEW_ROWS: attend_few_latent_rows, KernelKind.HOPPER: attend_latents_on_hopper}


class NativeAbsorbed(AbsorbedAttention):
    def __init__(self, case: AttentionCase, limits: BatchLimits) -> None:
        layer, device, tiling = case.layer, case.device.torch_name, absorbed_tiling(case)
        self._case = case
        # To the planner, each block of a request's rows is a KV head.
        blocks = -(-layer.num_heads * case.query_len // tiling.rows)
        division = replace(divide(tiling, case.query_len, blocks, abreast=True), one_segment_each=True)
        latent_dim, rotary_dim = cached_sizes(layer)
        geometry = Geometry(
            1,
            layer.num_heads,
            latent_dim,
            EXTRA_DIM=rotary_dim,
            HEADS_ABREAST=blocks,
            PAGE=case.page_size,
            MEAN_PARTS=True,
        )
        geometry = for_cache(geometry, case.kv_dtype, case.device)
        self._pass = Pass(KERNELS[tiling.kernel], tiling, division, geometry)
        self._planner = Planner(window=None)
        max_tokens = limits.tokens_in(case)
        plan_size = max_plan_size(division, None, max_tokens, limits.max_pages(case.page_size))
        self._plan_buffer = torch.empty(plan_size, dtype=torch.int32, device=device)
        self._bounds = torch.empty(max_tokens, dtype=torch.int32, device=device)
        self._parts = Parts(max_parts(division, None, max_tokens), geometry, device)

    def plan(self, batch: Batch) -> None:
        self._plan = self._planner.plan(batch, self._pass.division, None)
        upload(self._plan.packed, self._plan_buffer)
        upload(visible_keys(batch), self._bounds)
        # The merge's shape sets the order of its sums, so an eager call takes the one that a graph would.
        self._likely_parts = self._pass.division.likely_pieces(batch.num_tokens)

    def run(
        self, query: AbsorbedQuery, pages: LayerPages, out: torch.Tensor, stats: torch.Tensor | None
    ) -> None:
        results, scale = self._parts.results(out, None, stats), pages.keys.scale
        parts = tuple((part, *part.stride()[:2]) for part in query)
        tensors = (parts, pages.keys.as_pointers[0], self._bounds, results, self._plan_buffer)
        logit_scale = self._case.layer.softmax_scale * scale * math.log2(math.e)
        self._pass.launch(self._plan.own, tensors, (logit_scale, scale))
        self._parts.merge(results, self._plan_buffer, self._plan.num_merges, self._likely_parts)

    def load(self, query: AbsorbedQuery, pages: LayerPages, out: torch.Tensor) -> None:
        self.plan(Batch.of(self._case.phase, self._case.page_size, [1], [1], [[NULL_PAGE]]))
        wants_stats = self._case.context_ranks > 1
        stats = out.new_empty(*out.shape[:2], 2, dtype=torch.float32) if wants_stats else None
        self.run(query, pages, out, stats)
        self._parts.load(self._parts.results(out, None, stats), self._plan_buffer)
