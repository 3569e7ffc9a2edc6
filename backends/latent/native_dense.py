"""Launches the prefill kernels of `native` over keys and values that lie in no page."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np
import torch
import triton.language as tl

from fmha_serve.backends.latent.library import expanded_sizes
from fmha_serve.backends.latent.native_tiling import dense_tiling
from fmha_serve.backends.latent.primitives import DenseAttention, Expanded, Ragged
from fmha_serve.backends.native.kernels.steps import Geometry, Strided
from fmha_serve.backends.native.launcher import KERNELS
from fmha_serve.backends.native.launches import Parts, Pass, divide, for_cache
from fmha_serve.backends.native.plan import max_parts, plan_batch
from fmha_serve.core.batch import Batch, BatchLimits, starts_of
from fmha_serve.core.case import AttentionCase, Phase
from fmha_serve.core.tensors import on_device

WHOLE_REQUEST = 1 << 30
"""The page size at which each request is one page."""


class NativeDense(DenseAttention):
    def __init__(self, case: AttentionCase, limits: BatchLimits) -> None:
        layer, tiling = case.layer, dense_tiling(case)
        self._layer, self._device = layer, case.device.torch_name
        division = replace(divide(tiling, tiling.rows, layer.num_heads, abreast=False), heads_in_bands=True)
        key_dim, value_dim = expanded_sizes(layer)
        geometry = Geometry(
            KV_HEADS=layer.num_heads,
            GROUP=1,
            HEAD_DIM=value_dim,
            BLOCK_DIM=value_dim,
            EXTRA_DIM=key_dim - value_dim,
            HEADS_ABREAST=1,
            PAGE=WHOLE_REQUEST,
            DENSE=True,
        )
        geometry = for_cache(geometry, layer.dtype, case.device)
        self._pass = Pass(KERNELS[tiling.kernel], tiling, division, geometry)
        self._parts = Parts(max_parts(division, None, limits.max_tokens), geometry, self._device)
        self._row_strides: list[int] = []

    def plan(self, calls: Sequence[Ragged]) -> None:
        self._plans = [plan_batch(_as_batch(call), None, self._pass.division, None) for call in calls]
        self._tables = [on_device(plan.packed, self._device) for plan in self._plans]

    def run(
        self, call: int, query: torch.Tensor, kv: Expanded, out: torch.Tensor, stats: torch.Tensor | None
    ) -> None:
        plan, tables, results = self._plans[call], self._tables[call], self._parts.results(out, None, stats)
        # The kernel is compiled for these strides. torch gives a single row any, and any will do for it.
        if len(kv.keys) > 1 or not self._row_strides:
            self._row_strides = [tensor.stride(0) for tensor in kv]
        tensors = kv._replace(rotary=kv.rotary[:, None].expand(-1, query.shape[1], -1))
        *keys, values = chain(*map(_in_parts, tensors, self._row_strides))
        numbers = (query.stride(0), self._layer.softmax_scale * math.log2(math.e), 1.0)
        self._pass.launch(plan.own, (query, tuple(keys), values, results, tables), numbers)
        self._parts.merge(results, tables, plan.num_merges, plan.likely_parts)

    def load(self, query: torch.Tensor, kv: Expanded, out: torch.Tensor) -> None:
        self.plan([Ragged(np.ones(1, np.int32), np.zeros(1, np.int32), causal=False)])
        for stats in (None, out.new_empty(1, out.shape[1], 2, dtype=torch.float32)):
            self.run(0, query, kv, out, stats)
            self._parts.load(self._parts.results(out, None, stats), self._tables[0])


def _as_batch(call: Ragged) -> Batch:
    query_lens, kv_lens, causal = call
    first_rows = starts_of(kv_lens)[:-1][kv_lens > 0]
    bounds = None if causal else np.repeat(kv_lens, query_lens)
    return Batch(Phase.PREFILL, WHOLE_REQUEST, query_lens, kv_lens, first_rows, kv_bounds=bounds)


def _in_parts(tensor: torch.Tensor, row_stride: int) -> Iterator[Strided]:
    """[row, head, channel] in parts whose widths are powers of two."""
    first = 0
    while first < tensor.shape[2]:
        width = 1 << (tensor.shape[2] - first).bit_length() - 1
        yield Strided(tensor[..., first:], tensor.stride(1), tl.constexpr(row_stride), tl.constexpr(width))
        first += width
