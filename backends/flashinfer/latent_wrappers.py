"""`flashinfer_mla`: FlashInfer's MLA wrapper for decode and verify, and its ragged fa2 for prefill."""

import torch
from flashinfer import BatchPrefillWithRaggedKVCacheWrapper
from flashinfer.mla import BatchMLAPagedAttentionWrapper, MLAPlanMetadata

from fmha_serve.backends.flashinfer.latent_dense import OneCallAtATime, Operands
from fmha_serve.backends.flashinfer.wrapper import device_ints, pinned
from fmha_serve.backends.latent.library import cached_sizes, expanded_sizes
from fmha_serve.backends.latent.primitives import AbsorbedAttention, AbsorbedQuery, Ragged, write_statistics
from fmha_serve.core.batch import Batch, BatchLimits, starts_of
from fmha_serve.core.case import AttentionCase
from fmha_serve.core.errors import SetupError
from fmha_serve.core.tensors import TORCH_DTYPES
from fmha_serve.kvcache.pools import LayerPages

TILE_ROWS = 128
MAX_WORK_ITEMS = 16384
"""In one plan: a tile of a request's heads and tokens, or a part of its keys."""


class WrapperAbsorbed(AbsorbedAttention):
    def __init__(self, case: AttentionCase, limits: BatchLimits) -> None:
        self._case, self._limits = case, limits
        num_sms, layer = int(torch.cuda.get_device_properties().multi_processor_count), case.layer
        tiles = -(-case.query_len * layer.num_heads // TILE_ROWS)
        if min(limits.max_requests, limits.max_tokens // case.query_len) * tiles + num_sms > MAX_WORK_ITEMS:
            most = (MAX_WORK_ITEMS - num_sms) // tiles * case.query_len
            raise SetupError([f"It plans up to {most} tokens a step here.\nFix: --max_num_tokens {most}"])
        partial_rows = num_sms * TILE_ROWS
        size = partial_rows * (2 * cached_sizes(layer)[0] + 4) + 1024
        self._workspace = torch.empty(size, dtype=torch.uint8, device="cuda")
        self._backend = "fa3" if case.device.sm == 90 else "fa2"
        self._eager = BatchMLAPagedAttentionWrapper(self._workspace, backend=self._backend)
        self._graphed: dict[int, BatchMLAPagedAttentionWrapper] = {}

    def plan(self, batch: Batch) -> None:
        case, layer = self._case, self._case.layer
        self._planned = self._wrapper_for_graph(batch.num_requests) if batch.graphed else self._eager
        latent_dim, rotary_dim = cached_sizes(layer)
        self._planned.plan(
            metadata=MLAPlanMetadata.csr(
                *pinned(batch.query_starts, batch.page_starts, batch.page_ids, batch.kv_lens)
            ),
            num_heads=layer.num_heads,
            head_dim_ckv=latent_dim,
            head_dim_kpe=rotary_dim,
            page_size=case.page_size,
            causal=case.query_len > 1,
            sm_scale=layer.softmax_scale,
            q_data_type=TORCH_DTYPES[layer.dtype],
            kv_data_type=TORCH_DTYPES[case.kv_dtype],
            query_layout="split",
            lse_mode="basee",  # a run must agree with its plan, which cannot know whether they are wanted
            scale_mode="kv-per-tensor" if case.kv_dtype.is_quantized else "default",
        )

    def run(
        self, query: AbsorbedQuery, pages: LayerPages, out: torch.Tensor, stats: torch.Tensor | None
    ) -> None:
        scale = pages.keys.scale if self._case.kv_dtype.is_quantized else None
        _, log_sums = self._planned.run(
            query=tuple(query),
            kv_cache=pages.keys.data[:, 0],
            out=out,
            return_lse=True,
            return_lse_base_on_e=True,
            ckv_scale=scale,
            kpe_scale=scale,
        )
        if stats is not None:
            write_statistics(stats, log_sums)

    def _wrapper_for_graph(self, num_requests: int) -> BatchMLAPagedAttentionWrapper:
        """Each has a page list of its own size, since every plan makes a copy of the whole list."""
        if num_requests not in self._graphed:
            self._graphed[num_requests] = BatchMLAPagedAttentionWrapper(
                self._workspace,
                use_cuda_graph=True,
                qo_indptr=device_ints(num_requests + 1),
                kv_indptr=device_ints(num_requests + 1),
                kv_indices=device_ints(num_requests * -(-self._limits.max_seq_len // self._case.page_size)),
                kv_len_arr=device_ints(num_requests),
                backend=self._backend,
            )
        return self._graphed[num_requests]


class WrapperDense(OneCallAtATime):
    """fa3 is only a peer for benchmarks. Its last tile of a request's values reaches into the next request's,
    so one request's NaN would spread."""

    def __init__(self, case: AttentionCase, backend: str = "fa2") -> None:
        super().__init__(case)
        # Keys are never split, so it needs no room for partial results.
        workspace = torch.empty(1024, dtype=torch.uint8, device="cuda")
        self._wrapper = BatchPrefillWithRaggedKVCacheWrapper(workspace, "NHD", backend=backend)

    def _prepare(self, call: Ragged) -> None:
        layer = self._layer
        self._wrapper.plan(
            *pinned(starts_of(call.query_lens), starts_of(call.kv_lens)),
            layer.num_heads,
            layer.num_heads,
            *expanded_sizes(layer),
            causal=call.causal,
            sm_scale=layer.softmax_scale,
            q_data_type=TORCH_DTYPES[layer.dtype],
            disable_split_kv=True,
        )

    def attend(self, operands: Operands) -> None:
        query, keys, values, out, log2_sums = operands
        self._wrapper.run(query, keys, values, out=out, lse=log2_sums, return_lse=log2_sums is not None)
