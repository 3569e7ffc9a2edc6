"""XQA, FlashInfer's decode and verify kernel from TensorRT-LLM."""

import numpy as np
import torch
from flashinfer.decode import xqa_batch_decode_with_kv_cache

from fmha_serve.backends.flashinfer.tables import DeviceTables
from fmha_serve.backends.library import Kernel
from fmha_serve.core.batch import Batch, BatchLimits
from fmha_serve.core.case import AttentionCase
from fmha_serve.kvcache.pools import LayerPages

WORKSPACE_BYTES = 64 << 20
"""8 MiB of semaphores, then partial results. It splits keys only while it has idle SMs, so these are few."""


class XqaKernel(Kernel):
    def __init__(self, case: AttentionCase, limits: BatchLimits) -> None:
        self._case = case
        self._tables = DeviceTables(case, limits)
        self._workspace = torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device="cuda")
        self._masks = _causal_masks(limits.max_requests, case.query_len) if case.query_len > 1 else None

    def plan(self, batch: Batch) -> None:
        self._tables.load(batch)

    def run(
        self,
        query: torch.Tensor,
        pages: LayerPages,
        out: torch.Tensor,
        sinks: torch.Tensor | None = None,
        stats: torch.Tensor | None = None,
    ) -> None:
        assert stats is None, "XQA gives no softmax statistics"
        layer, tables = self._case.layer, self._tables
        xqa_batch_decode_with_kv_cache(
            query.contiguous(),
            (pages.keys.data, pages.values.data),
            self._workspace,
            tables.page_table,
            tables.kv_lens,
            tables.max_kv_len,
            bmm1_scale=layer.softmax_scale * pages.keys.scale,
            bmm2_scale=pages.values.scale,
            window_left=layer.window_left,
            out=out,
            sinks=sinks,
            kv_layout="HND",
            q_len_per_req=self._case.query_len,
            mask=None if self._masks is None else self._masks[: len(tables.kv_lens)],
        )


def _causal_masks(num_requests: int, query_len: int) -> torch.Tensor:
    """Bit j of row i says that new token i sees new token j. Rows are padded to 32 bits."""
    visible = np.tri(query_len, -(-query_len // 32) * 32, dtype=bool)
    rows = np.packbits(visible, axis=1, bitorder="little").view(np.uint16)
    return torch.from_numpy(np.tile(rows, (num_requests, 1, 1))).cuda()
