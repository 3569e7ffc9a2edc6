"""The launches that every `native` route is made of: passes of an attention kernel, and their merge."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
import triton.language as tl

from fmha_serve.backends.native.kernels.merge import merge_parts
from fmha_serve.backends.native.kernels.steps import Geometry, Results
from fmha_serve.backends.native.plan import Launch
from fmha_serve.backends.native.schedule import Division
from fmha_serve.backends.native.tiling import (
    MERGE_TILINGS,
    WIDE_MERGE_TILINGS,
    MergeTiling,
    Tiling,
    choose_merge,
    next_power_of_2,
)
from fmha_serve.core.case import Dtype
from fmha_serve.core.device import Device

REGISTERS_PER_SM = 1 << 16
PAIRS_PER_WORD = {Dtype.FP8: 2, Dtype.NVFP4: 4}


def divide(tiling: Tiling, tokens_per_block: int, kv_heads: int, *, abreast: bool) -> Division:
    programs = max(
        kv_heads, torch.cuda.get_device_properties().multi_processor_count * tiling.programs_per_sm
    )
    return Division(
        tokens_per_block=tokens_per_block,
        grain=tiling.grain,
        kv_heads=kv_heads,
        heads_abreast=abreast,
        max_programs=programs,
        resident_programs=programs,
        min_grains=tiling.min_grains,
        segment_cost=tiling.segment_cost,
    )


def for_cache(geometry: Geometry, kv_dtype: Dtype, device: Device) -> Geometry:
    """With what follows from the format of keys and values, and from the architecture."""
    sm = device.sm or 0
    return geometry._replace(
        KEY_PAIRS=PAIRS_PER_WORD.get(kv_dtype.of_keys, 1),
        VALUE_PAIRS=PAIRS_PER_WORD.get(kv_dtype.of_values, 1),
        HAS_FP8=sm >= 89,
        OVERLAPPED=sm >= 90,
    )


def constants_of(geometry: Geometry) -> dict[str, Any]:
    return {"G": Geometry(*map(tl.constexpr, geometry)), "launch_pdl": geometry.OVERLAPPED}


class Pass:
    """One attention kernel, in the shape that it has for a case. The first launch fixes that shape."""

    def __init__(self, kernel: Any, tiling: Tiling, division: Division, geometry: Geometry) -> None:
        self._kernel, self.tiling, self.division, self.geometry = kernel, tiling, division, geometry
        self._is_fitted = False

    @cached_property
    def _constants(self) -> dict[str, Any]:
        return constants_of(self.geometry) | {
            "ROWS": self.tiling.rows,
            "TILE": self.tiling.tile,
            "STAGES": self.tiling.stages,
            "num_warps": self.tiling.warps,
            "maxnreg": self.tiling.max_registers,
        }

    def launch(self, launch: Launch, tensors: tuple[Any, ...], numbers: tuple[float, ...]) -> None:
        compiled = self._kernel[(launch.num_programs,)](
            *tensors, launch.entries_at, launch.segments_at, *numbers, **self._constants
        )
        if not self._is_fitted:
            self._fit_to(compiled)

    def _fit_to(self, compiled: Any) -> None:
        """Learns from the compiled kernel how many of its programs fit on the card."""
        card = torch.cuda.get_device_properties()
        registers_per_warp = 32 * -(-compiled.n_regs // 8) * 8
        warps = REGISTERS_PER_SM // 4 // registers_per_warp * 4  # four schedulers, each with its share
        by_memory = card.shared_memory_per_multiprocessor // (compiled.metadata.shared + 1024)
        per_sm = max(1, min(warps // compiled.metadata.num_warps, by_memory))
        resident = min(self.division.max_programs, card.multi_processor_count * per_sm)
        self.division = replace(self.division, resident_programs=resident)
        self._is_fitted = True


class Parts:
    """Room for the parts of tokens whose keys are split among programs, and the launch that joins them."""

    def __init__(self, num_parts: int, geometry: Geometry, device: str) -> None:
        self._heads, self._dim = geometry.KV_HEADS * geometry.GROUP, geometry.HEAD_DIM
        rows = max(1, num_parts) * self._heads
        dtype = torch.float16 if geometry.MEAN_PARTS else torch.float32
        self._outs = torch.empty(rows * self._dim, dtype=dtype, device=device)
        self._stats = torch.empty(rows * 2, dtype=torch.float32, device=device)
        # The merge needs only the output's shape, so that all phases and KV dtypes share its kernels.
        shape = Geometry(
            1, self._heads, self._dim, MEAN_PARTS=geometry.MEAN_PARTS, OVERLAPPED=geometry.OVERLAPPED
        )
        self._constants = constants_of(shape)
        self._tilings = WIDE_MERGE_TILINGS if self._dim > 256 else MERGE_TILINGS

    def results(self, out: torch.Tensor, sinks: torch.Tensor | None, stats: torch.Tensor | None) -> Results:
        return Results(out, sinks, stats, self._outs, self._stats)

    def merge(self, results: Results, plan: torch.Tensor, num_merges: int, likely_parts: int) -> None:
        if num_merges:
            self._launch(results, plan, num_merges, choose_merge(likely_parts, self._tilings))

    def load(self, results: Results, plan: torch.Tensor) -> None:
        """Builds the merge in each of its shapes."""
        for tiling in self._tilings:
            self._launch(results, plan, 0, tiling)

    def _launch(self, results: Results, plan: torch.Tensor, num_merges: int, tiling: MergeTiling) -> None:
        dims = min(tiling.dims, next_power_of_2(self._dim))
        merge_parts[(num_merges, -(-self._heads // tiling.heads), -(-self._dim // dims))](
            results, plan, PARTS=tiling.parts, HEADS=tiling.heads, DIMS=dims, **self._constants
        )
