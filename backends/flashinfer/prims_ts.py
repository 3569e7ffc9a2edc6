"""`prims_ts`: FlashInfer's task-scheduled MLA kernels for Blackwell and Rubin.

Every run has `validate=False`, since validation reads the lengths back from the device.
"""

import math
from bisect import bisect_left

import numpy as np
import torch
from flashinfer.attention.prims_ts import BatchMLADecodePagedTSWrapper, BatchPrefillTSWrapper

from fmha_serve.backends.flashinfer.latent_dense import OneCallAtATime, Operands
from fmha_serve.backends.flashinfer.tables import DeviceTables
from fmha_serve.backends.latent.library import cached_sizes, expanded_sizes
from fmha_serve.backends.latent.primitives import (
    AbsorbedAttention,
    AbsorbedQuery,
    Ragged,
    write_statistics,
)
from fmha_serve.core.batch import NULL_PAGE, Batch, BatchLimits, starts_of
from fmha_serve.core.case import AttentionCase
from fmha_serve.core.tensors import TORCH_DTYPES, on_device
from fmha_serve.kvcache.pools import LayerPages


class PrimsTsAbsorbed(AbsorbedAttention):
    """A plan compiles for one number of requests, so batches are padded to a power of two."""

    def __init__(self, case: AttentionCase, limits: BatchLimits) -> None:
        self._case, self._tables, most = case, DeviceTables(case, limits), limits.max_requests
        self._sizes = sorted({min(1 << power, most) for power in range(most.bit_length() + 1)})
        self._wrappers: dict[int, BatchMLADecodePagedTSWrapper] = {}

    def plan(self, batch: Batch) -> None:
        size = self._sizes[bisect_left(self._sizes, batch.num_requests)]
        self._planned = self._wrapper_for(size)
        filler = np.full(size - batch.num_requests, self._case.query_len, np.int32)
        query_lens, kv_lens = (np.concatenate([each, filler]) for each in (batch.query_lens, batch.kv_lens))
        null_pages = np.full(len(filler) * -(-self._case.query_len // batch.page_size), NULL_PAGE, np.int32)
        page_ids = np.concatenate([batch.page_ids, null_pages])
        self._tables.load(Batch(batch.phase, batch.page_size, query_lens, kv_lens, page_ids))

    def run(
        self, query: AbsorbedQuery, pages: LayerPages, out: torch.Tensor, stats: torch.Tensor | None
    ) -> None:
        tables, keys = self._tables, pages.keys
        by_request = len(tables.kv_lens), self._case.query_len
        whole, padded_out = query.whole(keys.data.dtype), out
        if spare := math.prod(by_request) - len(out):
            whole = torch.cat([whole, whole.new_zeros(spare, *whole.shape[1:])])
            padded_out = out.new_empty(len(whole), *out.shape[1:])
        _, log2_sums = self._planned.run(
            whole.unflatten(0, by_request),
            keys.data,
            tables.page_table,
            tables.kv_lens,
            softmax_scale=self._case.layer.softmax_scale * keys.scale,
            output_scale=keys.scale,
            out=padded_out.unflatten(0, by_request),
            return_lse=True,
            validate=False,
        )
        if spare:
            out.copy_(padded_out[: len(out)])
        if stats is not None:
            write_statistics(stats, log2_sums.flatten(0, 1)[: len(out)] * math.log(2))

    def load(self, query: AbsorbedQuery, pages: LayerPages, out: torch.Tensor) -> None:
        for size in self._sizes:
            self._wrapper_for(size)

    def _wrapper_for(self, size: int) -> BatchMLADecodePagedTSWrapper:
        case, layer = self._case, self._case.layer
        if size not in self._wrappers:
            wrapper = BatchMLADecodePagedTSWrapper()
            wrapper.plan(
                case.device.torch_name,
                size,
                layer.num_heads,
                *cached_sizes(layer),
                case.page_size,
                self._tables.max_kv_len,
                max_q_len=case.query_len,
                packed_query=False,
                q_dtype=TORCH_DTYPES[case.kv_dtype],
                kv_dtype=TORCH_DTYPES[case.kv_dtype],
                out_dtype=TORCH_DTYPES[layer.dtype],
                mask_type="causal",
                lse_mode="base2",
            )
            self._wrappers[size] = wrapper
        return self._wrappers[size]


class PrimsTsDense(OneCallAtATime):
    def _prepare(self, call: Ragged) -> None:
        """With packed requests, the numbers and lengths of a plan pick no other kernel."""
        layer, (key_dim, value_dim) = self._layer, expanded_sizes(self._layer)
        self._starts = [on_device(starts_of(each), self._device) for each in (call.query_lens, call.kv_lens)]
        self._wrapper = BatchPrefillTSWrapper()
        self._wrapper.plan(
            device=self._device,
            batch_size=len(call.kv_lens),
            max_q_len=int(call.query_lens.max()),
            max_kv_len=int(call.kv_lens.max()),
            num_qo_heads=layer.num_heads,
            num_kv_heads=layer.num_heads,
            head_dim=key_dim,
            head_dim_vo=value_dim,
            q_dtype=TORCH_DTYPES[layer.dtype],
            k_dtype=TORCH_DTYPES[layer.dtype],
            packed_query=True,
            mask_type="causal" if call.causal else "dense",
            softmax_scale=layer.softmax_scale,
            lse_mode="base2",
        )

    def attend(self, operands: Operands) -> None:
        query, keys, values, out, log2_sums = operands
        self._wrapper.run(query, keys, values, *self._starts, out=out, lse=log2_sums, validate=False)
