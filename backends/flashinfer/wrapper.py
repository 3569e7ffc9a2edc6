"""fa2 and fa3, through FlashInfer's paged prefill wrapper.

It serves decode too: FlashInfer's tensor-core decode is the same kernel, and this wrapper alone can
be planned again while its last plan is still being copied to the device.
"""

import math

import numpy as np
import torch
from flashinfer import BatchPrefillWithPagedKVCacheWrapper

from fmha_serve.backends.library import Kernel
from fmha_serve.backends.statistics import finish_softmax
from fmha_serve.core.batch import Batch, BatchLimits, Ints
from fmha_serve.core.case import AttentionCase, Phase
from fmha_serve.core.tensors import TORCH_DTYPES
from fmha_serve.kvcache.pools import LayerPages


class WrapperKernel(Kernel):
    def __init__(self, backend: str, case: AttentionCase, limits: BatchLimits) -> None:
        self._backend = backend
        self._case = case
        self._workspace = torch.empty(_workspace_bytes(case, limits), dtype=torch.uint8, device="cuda")
        self._eager = BatchPrefillWithPagedKVCacheWrapper(self._workspace, "HND", backend=backend)
        # A wrapper under a graph is tied to one number of requests. They take turns with one page list.
        self._graphed: dict[int, BatchPrefillWithPagedKVCacheWrapper] = {}
        self._page_ids = device_ints(0 if case.phase is Phase.PREFILL else limits.max_pages(case.page_size))

    def plan(self, batch: Batch) -> None:
        case, layer = self._case, self._case.layer
        self._planned = self._wrapper_for_graph(batch.num_requests) if batch.graphed else self._eager
        last_page_lens = ((batch.kv_lens - 1) % case.page_size + 1).astype(np.int32)
        self._planned.plan(
            *pinned(batch.query_starts, batch.page_starts, batch.page_ids, last_page_lens),
            layer.num_heads,
            layer.num_kv_heads,
            layer.head_dim,
            case.page_size,
            causal=True,
            sm_scale=layer.softmax_scale,
            window_left=layer.window_left,
            q_data_type=TORCH_DTYPES[layer.dtype],
            kv_data_type=TORCH_DTYPES[case.kv_dtype],
            uniform_q_len=case.query_len if batch.graphed else None,
        )

    def run(
        self,
        query: torch.Tensor,
        pages: LayerPages,
        out: torch.Tensor,
        sinks: torch.Tensor | None = None,
        stats: torch.Tensor | None = None,
    ) -> None:
        keys, values = pages.keys, pages.values
        wants_sums = sinks is not None or stats is not None
        result = self._planned.run(
            query,
            (keys.data, values.data),
            k_scale=keys.scale,
            v_scale=1.0 if wants_sums else values.scale,
            kv_cache_sf=None if keys.block_scales is None else (keys.block_scales, values.block_scales),
            out=out,
            return_lse=wants_sums,
        )
        if wants_sums:
            finish_softmax(out, values.scale, result[1] * math.log(2), sinks, stats)

    def _wrapper_for_graph(self, num_requests: int) -> BatchPrefillWithPagedKVCacheWrapper:
        if num_requests not in self._graphed:
            self._graphed[num_requests] = BatchPrefillWithPagedKVCacheWrapper(
                self._workspace,
                "HND",
                use_cuda_graph=True,
                qo_indptr_buf=device_ints(num_requests + 1),
                paged_kv_indptr_buf=device_ints(num_requests + 1),
                paged_kv_indices_buf=self._page_ids,
                paged_kv_last_page_len_buf=device_ints(num_requests),
                backend=self._backend,
            )
        return self._graphed[num_requests]


def pinned(*arrays: Ints) -> list[torch.Tensor]:
    """For a plan, which would wait for device tensors in order to read them."""
    return [torch.from_numpy(array).pin_memory() for array in arrays]


def device_ints(count: int) -> torch.Tensor:
    return torch.zeros(count, dtype=torch.int32, device="cuda")


def _workspace_bytes(case: AttentionCase, limits: BatchLimits) -> int:
    """Room for fa2's partial results. It splits keys to fill two blocks of up to 128 rows on each SM,
    and under a graph it keeps a partial result for every row, padded to its block."""
    layer = case.layer
    rows = 2 * int(torch.cuda.get_device_properties().multi_processor_count) * 128
    if case.phase is not Phase.PREFILL:
        request_rows = case.query_len * layer.group_size
        padded = 16 if request_rows <= 16 else -(-request_rows // 128) * 128
        rows = max(rows, limits.max_requests * layer.num_kv_heads * padded)
    return (rows + layer.num_heads) * (layer.head_dim + 1) * 4 + 1024
