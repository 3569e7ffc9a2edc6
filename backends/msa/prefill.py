"""`msa_prefill`: for each chunk of tokens, pick blocks, sort the picks, attend block by block, and merge.

Every pick leaves a part in memory, and that traffic is the main cost. The scratch holds the parts of one
*round*: as many of a chunk's KV heads as fit. Splitting by heads and not by tokens keeps runs long.
"""

import math
from typing import NamedTuple

import numpy as np
import torch

from fmha_serve.backends.library import Kernel
from fmha_serve.backends.msa import tiling
from fmha_serve.backends.msa.kernels.by_block import attend_by_block
from fmha_serve.backends.msa.kernels.by_block_hopper import attend_by_block_on_hopper
from fmha_serve.backends.msa import plan as planning
from fmha_serve.backends.msa.picker import BlockPicker
from fmha_serve.backends.msa.plan import TOKEN_GRAIN, Chunk, round_up
from fmha_serve.backends.msa.query import SparseQuery
from fmha_serve.backends.native.kernels.merge import merge_parts
from fmha_serve.backends.native.kernels.steps import Geometry, Results
from fmha_serve.backends.native.launcher import unpacked_scale
from fmha_serve.backends.native.launches import constants_of, for_cache
from fmha_serve.backends.native.plan import MERGE_FIELDS
from fmha_serve.core.batch import Batch, BatchLimits, Ints
from fmha_serve.core.case import AttentionCase
from fmha_serve.core.tensors import TORCH_DTYPES, upload
from fmha_serve.kvcache.pools import LayerPages

CHUNK_FIELDS = 4
"""Its first row, its picks for each head, and padding that keeps the merges after it aligned."""


class _Round(NamedTuple):
    first_head: int
    num_heads: int
    merges_at: int


class SparsePrefillKernel(Kernel):
    def __init__(self, case: AttentionCase, limits: BatchLimits) -> None:
        layer, device = case.layer, case.device.torch_name
        assert layer.sparsity
        self._layer, self._top = layer, layer.sparsity.top_blocks
        max_tokens = round_up(limits.max_rows(case), TOKEN_GRAIN)
        self._round_size = min(planning.MAX_CHUNK_TOKENS, max_tokens * layer.num_kv_heads)
        part_rows = self._round_size * self._top * layer.group_size
        dtype = TORCH_DTYPES[layer.dtype]
        # The scores are spent before the first part is written.
        self._picker = BlockPicker(case, limits, part_rows * layer.head_dim * dtype.itemsize)
        self._part_outs = self._picker.scratch.view(dtype)
        # A part is already divided by its sum, so its total stays 1.
        self._part_stats = torch.ones(part_rows * 2, dtype=torch.float32, device=device)
        max_picks = min(planning.MAX_CHUNK_TOKENS, max_tokens) * layer.num_kv_heads * self._top
        self._picks = torch.empty(max_picks, dtype=torch.int32, device=device)
        table_size = max_tokens * layer.num_kv_heads * MERGE_FIELDS + max_tokens // TOKEN_GRAIN * CHUNK_FIELDS
        self._table = torch.empty(table_size, dtype=torch.int32, device=device)

        shape, dim = tiling.attend_shape(case), layer.head_dim
        geometry = Geometry(layer.num_kv_heads, layer.group_size, dim, BLOCK_DIM=dim, PAGE=case.page_size)
        geometry = for_cache(geometry, case.kv_dtype, case.device)
        self._attend = attend_by_block_on_hopper if shape.stages == 0 else attend_by_block
        self._programs = torch.cuda.get_device_properties().multi_processor_count * shape.programs_per_sm
        self._attend_options = constants_of(geometry._replace(PICKS=self._top, OVERLAPPED=False)) | {
            "ROWS": shape.rows,
            "num_stages": shape.stages,
            "num_warps": shape.warps,
        } | shape.extra
        # To the merge, each KV head of a token is a token.
        group_only = Geometry(1, layer.group_size, layer.head_dim, OVERLAPPED=geometry.OVERLAPPED)
        self._merge_options = constants_of(group_only) | {
            "PARTS": tiling.MERGE.parts,
            "HEADS": tiling.MERGE.heads,
            "DIMS": tiling.MERGE.dims,
        }

    def plan(self, batch: Batch) -> None:
        plan, kv_heads = self._picker.plan(batch), self._layer.num_kv_heads
        self._chunks: list[tuple[Chunk, int, list[_Round]]] = []
        tables: list[Ints] = []
        chunk_at = 0
        for chunk in plan.chunks:
            tokens = slice(chunk.first_token, chunk.first_token + chunk.num_tokens)
            rows, num_picks = plan.rows[tokens], plan.num_picks[tokens]
            heads, step = np.arange(kv_heads)[:, None], self._round_size // len(rows)
            merges = np.empty((kv_heads, len(rows), MERGE_FIELDS), np.int32)
            merges[..., 0] = rows * kv_heads + heads
            merges[..., 1] = (heads % step * len(rows) + np.arange(len(rows))) * self._top
            merges[..., 2] = num_picks
            tables += [np.array([rows[0], num_picks.sum(), 0, 0], np.int32), merges.ravel()]
            rounds = [
                _Round(head, min(step, kv_heads - head), chunk_at + CHUNK_FIELDS + head * merges[0].size)
                for head in range(0, kv_heads, step)
            ]
            self._chunks.append((chunk, chunk_at, rounds))
            chunk_at += CHUNK_FIELDS + merges.size
        upload(np.concatenate(tables), self._table)

    def run(
        self,
        query: SparseQuery,
        pages: LayerPages,
        out: torch.Tensor,
        sinks: torch.Tensor | None = None,
        stats: torch.Tensor | None = None,
    ) -> None:
        layer = self._layer
        results = Results(out, None, None, self._part_outs, self._part_stats)
        tensors = query.heads, pages.keys.as_pointers, pages.values.as_pointers, results
        logit_scale = layer.softmax_scale * unpacked_scale(pages.keys) * math.log2(math.e)
        numbers = len(pages.keys.data), query.heads.stride(0), logit_scale, unpacked_scale(pages.values)
        for chunk, chunk_at, rounds in self._chunks:
            self._picker.pick(chunk, query.index_heads, pages, self._picks)
            picks = self._picks[: layer.num_kv_heads * chunk.num_tokens * self._top].sort()
            for first_head, num_heads, merges_at in rounds:
                where = self._table, chunk_at, chunk.num_tokens, first_head, num_heads
                self._attend[(self._programs,)](*tensors, *picks, *where, *numbers, **self._attend_options)
                grid = num_heads * chunk.num_tokens, -(-layer.group_size // tiling.MERGE.heads), layer.head_dim // tiling.MERGE.dims
                merge_parts[grid](results, self._table[merges_at:], **self._merge_options)
