"""Owns the buffers of one `native` route, and launches its kernels."""

import math
from dataclasses import replace

import torch

from fmha_serve.backends.library import Kernel
from fmha_serve.backends.native.kernels.few_rows import attend_few_rows
from fmha_serve.backends.native.kernels.hopper import attend_on_hopper
from fmha_serve.backends.native.kernels.many_rows import attend_many_rows
from fmha_serve.backends.native.kernels.steps import Geometry
from fmha_serve.backends.native.kernels.unpack import NVFP4_UNIT
from fmha_serve.backends.native.launches import Parts, Pass, constants_of, divide, for_cache
from fmha_serve.backends.native.plan import Planner, max_parts, max_plan_size
from fmha_serve.backends.native.schedule import Division
from fmha_serve.backends.native.tiling import KernelKind, Tiling, choose_tiling, next_power_of_2, sharing_rule
from fmha_serve.core.batch import NULL_PAGE, Batch, BatchLimits
from fmha_serve.core.case import AttentionCase, Phase
from fmha_serve.core.tensors import upload
from fmha_serve.kvcache.pools import LayerPages, PagedTensor

KERNELS = {
    KernelKind.FEW_ROWS: attend_few_rows,
    KernelKind.MANY_ROWS: attend_many_rows,
    KernelKind.HOPPER: attend_on_hopper,
}


class NativeKernel(Kernel):
    def __init__(self, case: AttentionCase, limits: BatchLimits, picks: int = 0) -> None:
        layer, device = case.layer, case.device.torch_name
        self._layer, self._phase = layer, case.phase
        self._own = _paged_pass(case, choose_tiling(case), is_shared=False)
        self._shared = None
        if sharing_rule(case) and not picks:
            self._shared = _paged_pass(
                case, choose_tiling(replace(case, phase=Phase.PREFILL)), is_shared=True
            )
        self._planner = Planner(layer.window)
        max_tokens, max_rows = limits.tokens_in(case), limits.max_rows(case)
        plan_size = -(-max_plan_size(*self._divisions, max_rows, limits.max_pages(case.page_size)) // 4) * 4
        num_picks = max_rows * layer.num_kv_heads * picks
        self._plan_buffer = torch.zeros(plan_size + num_picks, dtype=torch.int32, device=device)
        self.picks = self._plan_buffer[plan_size:]
        """[row, KV head, pick], flat: page ids that the caller's kernel writes before each run. They take
        the place of the batch's."""

        if picks:
            self._own.geometry = self._own.geometry._replace(PICKS=picks, PICKS_AT=plan_size)
        self._parts = Parts(max_parts(*self._divisions, max_tokens), self._own.geometry, device)
        self.constants = constants_of(self._own.geometry)

    @property
    def _divisions(self) -> tuple[Division, Division | None]:
        return self._own.division, self._shared.division if self._shared else None

    def plan(self, batch: Batch) -> None:
        self._plan = self._planner.plan(batch, *self._divisions)
        upload(self._plan.packed, self._plan_buffer)

    def run(
        self,
        query: torch.Tensor,
        pages: LayerPages,
        out: torch.Tensor,
        sinks: torch.Tensor | None = None,
        stats: torch.Tensor | None = None,
    ) -> None:
        layer, plan = self._layer, self._plan
        results = self._parts.results(out, sinks, stats)
        logit_scale = layer.softmax_scale * unpacked_scale(pages.keys) * math.log2(math.e)
        tensors = (query, pages.keys.as_pointers, pages.values.as_pointers, results, self._plan_buffer)
        numbers = (query.stride(0), logit_scale, unpacked_scale(pages.values))
        if self._shared and plan.shared:
            self._shared.launch(plan.shared, tensors, numbers)
        self._own.launch(plan.own, tensors, numbers)
        self._parts.merge(results, self._plan_buffer, plan.num_merges, plan.likely_parts)

    def load(
        self, query: torch.Tensor, pages: LayerPages, out: torch.Tensor, sinks: torch.Tensor | None
    ) -> None:
        first_token = Batch.of(self._phase, pages.layout.page_size, [1], [1], [[NULL_PAGE]])
        self.plan(replace(first_token, shared_runs=()))
        self.run(query, pages, out, sinks)
        self._parts.load(self._parts.results(out, sinks, None), self._plan_buffer)


def _paged_pass(case: AttentionCase, tiling: Tiling, *, is_shared: bool) -> Pass:
    layer = case.layer
    tokens_per_block = tiling.rows // layer.group_size
    if case.phase is not Phase.PREFILL and not is_shared:
        tokens_per_block = min(tokens_per_block, case.query_len)
    division = divide(tiling, tokens_per_block, layer.num_kv_heads, abreast=case.phase is not Phase.PREFILL)
    geometry = Geometry(
        KV_HEADS=layer.num_kv_heads,
        GROUP=layer.group_size,
        HEAD_DIM=layer.head_dim,
        BLOCK_DIM=max(32, next_power_of_2(layer.head_dim)),
        HEADS_ABREAST=division.programs_per_list,
        PAGE=case.page_size,
        WINDOW=layer.window or 0,
        SOFT_CAP=(layer.soft_cap or 0.0) * math.log2(math.e),
        SHARED=is_shared,
    )
    return Pass(KERNELS[tiling.kernel], tiling, division, for_cache(geometry, case.kv_dtype, case.device))


def unpacked_scale(side: PagedTensor) -> float:
    """What unpacked keys or values are still to be multiplied by."""
    return side.scale if side.block_scales is None else side.scale / NVFP4_UNIT
