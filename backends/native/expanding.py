"""Prefill over a quantized cache that unpacks each key once, when many blocks of queries will read it.

The Hopper kernel unpacks a tile each time that a block reads it, which costs a seventh more than a
16-bit cache. A long prompt reads each tile hundreds of times, so it pays to unpack the batch's pages
into scratch pages first. A batch that does not fit them, reads too little or is graphed, is unpacked
as it is read.
"""

import math
from dataclasses import replace

import numpy as np
import torch

from fmha_serve.backends.library import Kernel
from fmha_serve.backends.native.kernels.expand import expand_pages
from fmha_serve.backends.native.launcher import NativeKernel, unpacked_scale
from fmha_serve.backends.native.tiling import choose_tiling
from fmha_serve.core.batch import Batch, BatchLimits
from fmha_serve.core.case import AttentionCase, Dtype
from fmha_serve.core.tensors import upload
from fmha_serve.kvcache.layout import PoolLayout, bytes_per_token
from fmha_serve.kvcache.pools import LayerPages, allocate_pools

SCRATCH_BYTES = 160 << 20
MIN_READS = {Dtype.FP8: 20, Dtype.FP8_NVFP4: 14, Dtype.NVFP4: 8}
"""How often the average key must be read for the copy to pay."""

VALUES_PER_PROGRAM = 8192


class ExpandingKernel(Kernel):
    def __init__(self, case: AttentionCase, limits: BatchLimits) -> None:
        layer = case.layer
        self._case = case
        self._tokens_per_block = choose_tiling(case).rows // layer.group_size
        fitting = SCRATCH_BYTES // (bytes_per_token(layer, layer.dtype) * case.page_size)
        self._num_pages = max(1, min(fitting, limits.max_pages(case.page_size)))
        layout = PoolLayout(layer.num_kv_heads, layer.head_dim, case.page_size, layer.dtype)
        self._scratch = allocate_pools({0: layout}, self._num_pages, case.device, {})[0]
        self._page_ids = torch.zeros(self._num_pages, dtype=torch.int32, device=case.device.torch_name)
        self._direct = NativeKernel(case, limits)
        self._wide = NativeKernel(replace(case, kv_dtype=layer.dtype), limits)

    def plan(self, batch: Batch) -> None:
        self._batch = batch
        self._expands = not batch.graphed and len(batch.page_ids) <= self._num_pages and self._pays(batch)
        if self._expands:
            upload(batch.page_ids, self._page_ids)
            self._wide.plan(replace(batch, page_ids=np.arange(len(batch.page_ids), dtype=np.int32)))
        else:
            self._direct.plan(batch)

    def _pays(self, batch: Batch) -> bool:
        seen = np.minimum(batch.kv_lens - batch.query_lens / 2, self._case.layer.window or np.inf)
        reads = (batch.query_lens / self._tokens_per_block * seen).sum()
        return bool(reads >= MIN_READS[self._case.kv_dtype] * len(batch.page_ids) * batch.page_size)

    def run(
        self,
        query: torch.Tensor,
        pages: LayerPages,
        out: torch.Tensor,
        sinks: torch.Tensor | None = None,
        stats: torch.Tensor | None = None,
    ) -> None:
        if self._expands:
            self._wide.run(query, self._expand(pages, len(self._batch.page_ids)), out, sinks, stats)
        else:
            self._direct.run(query, pages, out, sinks, stats)

    def load(
        self, query: torch.Tensor, pages: LayerPages, out: torch.Tensor, sinks: torch.Tensor | None
    ) -> None:
        self._direct.load(query, pages, out, sinks)
        self._wide.load(query, self._expand(pages, 1), out, sinks)

    def _expand(self, pages: LayerPages, num_pages: int) -> LayerPages:
        layout, scratch = pages.layout, self._scratch
        values_per_page = layout.num_kv_heads * layout.page_size * layout.head_dim
        size = math.gcd(values_per_page, VALUES_PER_PROGRAM)
        expand_pages[(num_pages * values_per_page // size,)](
            pages.keys.as_pointers,
            pages.values.as_pointers,
            scratch.keys.data,
            scratch.values.data,
            self._page_ids,
            SIZE=size,
            **self._direct.constants,
        )
        keys, values = (
            replace(scratch.keys, scale=unpacked_scale(pages.keys)),
            replace(scratch.values, scale=unpacked_scale(pages.values)),
        )
        return LayerPages(scratch.layout, keys, values)
