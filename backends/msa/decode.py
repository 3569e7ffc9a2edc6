"""`msa_decode`. Once a token has picked its pages, it is a short request of its own to `native`'s kernels."""

from dataclasses import replace

import numpy as np
import torch

from fmha_serve.backends.library import Kernel
from fmha_serve.backends.msa import BLOCK_SIZE
from fmha_serve.backends.msa.picker import BlockPicker
from fmha_serve.backends.msa.query import SparseQuery
from fmha_serve.backends.native.launcher import NativeKernel
from fmha_serve.core.batch import NULL_PAGE, Batch, BatchLimits
from fmha_serve.core.case import AttentionCase, Phase
from fmha_serve.kvcache.pools import LayerPages


class SparseDecodeKernel(Kernel):
    def __init__(self, case: AttentionCase, limits: BatchLimits) -> None:
        self._picker = BlockPicker(case, limits)
        top = self._picker.scoring.top_blocks
        self._attention = NativeKernel(
            replace(case, phase=Phase.DECODE, query_len=1),
            BatchLimits(limits.tokens_in(case), limits.max_tokens, top * BLOCK_SIZE),
            picks=top,
        )

    def plan(self, batch: Batch) -> None:
        plan = self._picker.plan(batch)
        self._chunks = plan.chunks
        num_picks = plan.num_picks[: batch.num_tokens]
        picked = replace(
            batch,
            phase=Phase.DECODE,
            query_lens=np.ones_like(num_picks),
            kv_lens=(num_picks - 1) * BLOCK_SIZE + batch.positions % BLOCK_SIZE + 1,
            page_ids=np.full(num_picks.sum(), NULL_PAGE, np.int32),
            shared_runs=None,
        )
        self._attention.plan(picked)

    def run(
        self,
        query: SparseQuery,
        pages: LayerPages,
        out: torch.Tensor,
        sinks: torch.Tensor | None = None,
        stats: torch.Tensor | None = None,
    ) -> None:
        for chunk in self._chunks:
            self._picker.pick(chunk, query.index_heads, pages, self._attention.picks)
        self._attention.run(query.heads, pages, out)

    def load(
        self, query: SparseQuery, pages: LayerPages, out: torch.Tensor, sinks: torch.Tensor | None
    ) -> None:
        self._attention.load(query.heads, pages, out, None)
