"""Owns the buffers of one `native` route, and launches its kernels."""

import math
from dataclasses import replace
from typing import Any

import torch
import triton.language as tl

from fmha_serve.backends.library import Kernel
from fmha_serve.backends.native.kernels.few_rows import attend_few_rows
from fmha_serve.backends.native.kernels.hopper import attend_on_hopper
from fmha_serve.backends.native.kernels.many_rows import attend_many_rows
from fmha_serve.backends.native.kernels.merge import merge_parts
from fmha_serve.backends.native.kernels.steps import Geometry, Results
from fmha_serve.backends.native.kernels.unpack import NVFP4_UNIT
from fmha_serve.backends.native.plan import Launch, Planner, max_parts, max_plan_size
from fmha_serve.backends.native.schedule import Division
from fmha_serve.backends.native.tiling import (
    MERGE_TILINGS,
    KernelKind,
    MergeTiling,
    Tiling,
    choose_merge,
    choose_tiling,
    next_power_of_2,
    sharing_rule,
)
from fmha_serve.core.batch import NULL_PAGE, Batch, BatchLimits
from fmha_serve.core.case import AttentionCase, Dtype, Phase
from fmha_serve.core.tensors import upload
from fmha_serve.kvcache.pools import LayerPages, PagedTensor

KERNELS = {
    KernelKind.FEW_ROWS: attend_few_rows,
    KernelKind.MANY_ROWS: attend_many_rows,
    KernelKind.HOPPER: attend_on_hopper,
}
REGISTERS_PER_SM = 1 << 16
PAIRS_PER_WORD = {Dtype.FP8: 2, Dtype.NVFP4: 4}


class NativeKernel(Kernel):
    def __init__(self, case: AttentionCase, limits: BatchLimits) -> None:
        layer, device = case.layer, case.device.torch_name
        self._layer, self._phase = layer, case.phase
        self._own = _Pass(case, choose_tiling(case), is_shared=False)
        self._shared = None
        if sharing_rule(case):
            self._shared = _Pass(case, choose_tiling(replace(case, phase=Phase.PREFILL)), is_shared=True)
        self._planner = Planner(layer.window)
        max_tokens = limits.tokens_in(case)
        plan_size = max_plan_size(*self._divisions, limits.max_rows(case), limits.max_pages(case.page_size))
        self._plan_buffer = torch.empty(plan_size, dtype=torch.int32, device=device)
        part_rows = max(1, max_parts(*self._divisions, max_tokens)) * layer.num_heads
        self._part_outs = torch.empty(part_rows * layer.head_dim, dtype=torch.float32, device=device)
        self._part_stats = torch.empty(part_rows * 2, dtype=torch.float32, device=device)

        # The merge needs only the output's shape, so that all phases and KV dtypes share its kernels.
        shape_only = Geometry(1, layer.num_heads, layer.head_dim, OVERLAPPED=self._own.geometry.OVERLAPPED)
        self._merge_constants = _constants(shape_only)
        self.constants = _constants(self._own.geometry)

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
        results = Results(out, sinks, stats, self._part_outs, self._part_stats)
        logit_scale = layer.softmax_scale * unpacked_scale(pages.keys) * math.log2(math.e)
        tensors = (query, pages.keys.as_pointers, pages.values.as_pointers, results, self._plan_buffer)
        numbers = (query.stride(0), logit_scale, unpacked_scale(pages.values))
        if self._shared and plan.shared:
            self._shared.launch(plan.shared, tensors, numbers)
        self._own.launch(plan.own, tensors, numbers)
        if plan.num_merges:
            self._merge(results, plan.num_merges, choose_merge(plan.likely_parts))

    def load(
        self, query: torch.Tensor, pages: LayerPages, out: torch.Tensor, sinks: torch.Tensor | None
    ) -> None:
        first_token = Batch.of(self._phase, pages.layout.page_size, [1], [1], [[NULL_PAGE]])
        self.plan(replace(first_token, shared_runs=()))
        self.run(query, pages, out, sinks)
        for tiling in MERGE_TILINGS:
            self._merge(Results(out, sinks, None, self._part_outs, self._part_stats), 0, tiling)

    def _merge(self, results: Results, num_merges: int, tiling: MergeTiling) -> None:
        layer = self._layer
        dims = min(tiling.dims, next_power_of_2(layer.head_dim))
        merge_parts[(num_merges, -(-layer.num_heads // tiling.heads), -(-layer.head_dim // dims))](
            results,
            self._plan_buffer,
            PARTS=tiling.parts,
            HEADS=tiling.heads,
            DIMS=dims,
            **self._merge_constants,
        )


class _Pass:
    """One attention kernel, in the shape that it has for this case."""

    def __init__(self, case: AttentionCase, tiling: Tiling, *, is_shared: bool) -> None:
        layer, sm = case.layer, case.device.sm or 0
        self.tiling = tiling
        self._card = torch.cuda.get_device_properties()
        self._is_fitted = False
        tokens_per_block = tiling.rows // layer.group_size
        if case.phase is not Phase.PREFILL and not is_shared:
            tokens_per_block = min(tokens_per_block, case.query_len)
        programs = max(layer.num_kv_heads, self._card.multi_processor_count * tiling.programs_per_sm)
        self.division = Division(
            tokens_per_block=tokens_per_block,
            grain=tiling.grain,
            kv_heads=layer.num_kv_heads,
            heads_abreast=case.phase is not Phase.PREFILL,
            max_programs=programs,
            resident_programs=programs,
            min_grains=tiling.min_grains,
            segment_cost=tiling.segment_cost,
        )
        self.geometry = Geometry(
            KV_HEADS=layer.num_kv_heads,
            GROUP=layer.group_size,
            HEAD_DIM=layer.head_dim,
            BLOCK_DIM=max(32, next_power_of_2(layer.head_dim)),
            HEADS_ABREAST=self.division.programs_per_list,
            PAGE=case.page_size,
            WINDOW=layer.window or 0,
            SOFT_CAP=(layer.soft_cap or 0.0) * math.log2(math.e),
            KEY_PAIRS=PAIRS_PER_WORD.get(case.kv_dtype.of_keys, 1),
            VALUE_PAIRS=PAIRS_PER_WORD.get(case.kv_dtype.of_values, 1),
            SHARED=is_shared,
            HAS_FP8=sm >= 89,
            OVERLAPPED=sm >= 90,
        )
        self._constants = _constants(self.geometry) | {
            "ROWS": tiling.rows,
            "TILE": tiling.tile,
            "STAGES": tiling.stages,
            "num_warps": tiling.warps,
            "maxnreg": tiling.max_registers,
        }

    def launch(self, launch: Launch, tensors: tuple[Any, ...], numbers: tuple[float, ...]) -> None:
        compiled = KERNELS[self.tiling.kernel][(launch.num_programs,)](
            *tensors, launch.entries_at, launch.segments_at, *numbers, **self._constants
        )
        if not self._is_fitted:
            self._fit_to(compiled)

    def _fit_to(self, compiled: Any) -> None:
        """Learns from the compiled kernel how many of its programs fit on the card."""
        card = self._card
        registers_per_warp = 32 * -(-compiled.n_regs // 8) * 8
        warps = REGISTERS_PER_SM // 4 // registers_per_warp * 4  # four schedulers, each with its share
        by_memory = card.shared_memory_per_multiprocessor // (compiled.metadata.shared + 1024)
        per_sm = max(1, min(warps // compiled.metadata.num_warps, by_memory))
        resident = min(self.division.max_programs, card.multi_processor_count * per_sm)
        self.division = replace(self.division, resident_programs=resident)
        self._is_fitted = True


def _constants(geometry: Geometry) -> dict[str, Any]:
    return {"G": Geometry(*map(tl.constexpr, geometry)), "launch_pdl": geometry.OVERLAPPED}


def unpacked_scale(side: PagedTensor) -> float:
    """What unpacked keys or values are still to be multiplied by."""
    return side.scale if side.block_scales is None else side.scale / NVFP4_UNIT
