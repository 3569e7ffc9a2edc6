"""`msa_prefill`: for each chunk of tokens, pick blocks, sort the picks, attend block by block, and merge.

Every pick leaves a part in memory, and that traffic is the main cost. The scratch holds the parts of one
*round*: as many of a chunk's KV heads as fit. Splitting by heads and not by tokens keeps runs long.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from fmha_serve.backends.library import Kernel
from fmha_serve.backends.msa import BLOCK_SIZE, ops, tiling
from fmha_serve.backends.msa.picker import BlockPicker
from fmha_serve.backends.msa.plan import max_round_size, max_rounds_table, plan_rounds
from fmha_serve.backends.msa.query import SparseQuery
from fmha_serve.backends.native.launcher import NativeKernel, unpacked_scale
from fmha_serve.core.batch import NULL_PAGE, Batch, BatchLimits
from fmha_serve.core.case import AttentionCase, Phase
from fmha_serve.core.tensors import TORCH_DTYPES, upload
from fmha_serve.kvcache.pools import LayerPages


class SparsePrefillKernel(Kernel):
    def __init__(self, case: AttentionCase, limits: BatchLimits) -> None:
        layer, device = case.layer, case.device.torch_name
        assert layer.sparsity
        self._layer, self._top = layer, layer.sparsity.top_blocks
        self._dense = NativeKernel(case, replace(limits, max_seq_len=self._top * BLOCK_SIZE))

        kv_heads, dim, dtype = layer.num_kv_heads, layer.head_dim, TORCH_DTYPES[layer.dtype]
        self._round_size = max_round_size(limits.max_rows(case), kv_heads)
        part_rows = self._round_size * self._top * layer.group_size
        # The scores are spent before the first part is written, so they share their memory.
        self._picker = BlockPicker(case, limits, part_rows * dim * dtype.itemsize)
        self._part_outs = self._picker.scratch.view(dtype)
        # A part is already divided by its sum, so its total stays 1.
        self._part_stats = torch.ones(part_rows * 2, dtype=torch.float32, device=device)
        self._picks = torch.empty(self._round_size * kv_heads * self._top, dtype=torch.int32, device=device)
        table_size = max_rounds_table(limits.max_rows(case), kv_heads)
        self._table = torch.empty(table_size, dtype=torch.int32, device=device)

        shape = tiling.attend_shape(case)
        self._attend: Callable[..., None] = partial(
            ops.attend_to_picks,
            top_blocks=self._top,
            kv_dtype=case.kv_dtype,
            sm=case.device.sm or 0,
            programs=torch.cuda.get_device_properties().multi_processor_count * shape.programs_per_sm,
            shape=ops.as_numbers(shape),
        )

    def plan(self, batch: Batch) -> None:
        # Where every token takes all of its blocks, plain attention gives the same in a third of the time.
        self._is_dense = not batch.graphed and batch.kv_lens.max() <= self._top * BLOCK_SIZE
        if self._is_dense:
            self._dense.plan(batch)
            return
        table, self._chunks = plan_rounds(self._picker.plan(batch), self._picker.scoring, self._round_size)
        upload(table, self._table)

    def run(
        self,
        query: SparseQuery,
        pages: LayerPages,
        out: torch.Tensor,
        sinks: torch.Tensor | None = None,
        stats: torch.Tensor | None = None,
    ) -> None:
        if self._is_dense:
            self._dense.run(query.heads, pages, out)
            return
        layer = self._layer
        sides = *pages.keys.as_pointers, *pages.values.as_pointers
        tensors = query.heads, *sides, out, self._part_outs, self._part_stats
        logit_scale = layer.softmax_scale * unpacked_scale(pages.keys) * math.log2(math.e)
        scales = logit_scale, unpacked_scale(pages.values)
        for chunk, chunk_at, rounds in self._chunks:
            self._picker.pick(chunk, query.index_heads, pages, self._picks)
            picks, origins = self._picks[: layer.num_kv_heads * chunk.num_tokens * self._top].sort()
            where = picks, origins, self._table, chunk_at, chunk.num_tokens
            for each in rounds:
                self._attend(*tensors, *where, [*each], *scales)

    def load(
        self, query: SparseQuery, pages: LayerPages, out: torch.Tensor, sinks: torch.Tensor | None
    ) -> None:
        self._dense.load(query.heads, pages, out, None)
        # A graphed batch is never dense. Its one token reads the null page.
        self.plan(Batch.of(Phase.PREFILL, BLOCK_SIZE, [1], [1], [[NULL_PAGE]], pad_to=1))
        self.run(query, pages, out)
