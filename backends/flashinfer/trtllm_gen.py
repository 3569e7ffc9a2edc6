"""trtllm-gen, TensorRT-LLM's prebuilt kernels for Blackwell and Rubin, through FlashInfer."""

import math

import torch
from flashinfer.decode import trtllm_batch_decode_with_kv_cache
from flashinfer.prefill import trtllm_batch_context_with_kv_cache
from flashinfer.utils import get_trtllm_gen_multi_ctas_kv_counter_bytes

from fmha_serve.backends.flashinfer.tables import DeviceTables
from fmha_serve.backends.library import Kernel
from fmha_serve.core.batch import Batch, BatchLimits, starts_of
from fmha_serve.core.case import AttentionCase, Dtype, Phase
from fmha_serve.core.tensors import TORCH_DTYPES, upload
from fmha_serve.kvcache.codecs import encode_float
from fmha_serve.kvcache.pools import LayerPages

FP8 = TORCH_DTYPES[Dtype.FP8]


def room_for_sums(num_requests: int, max_query_len: int, num_heads: int) -> int:
    """The bytes of workspace that a launch needs in order to give statistics."""
    guard_bytes = 1 << 20
    return 8 * num_requests * -(-max_query_len // 256) * 256 * num_heads + guard_bytes


class Scratch:
    def __init__(self, case: AttentionCase, limits: BatchLimits) -> None:
        self._num_heads = case.layer.num_heads
        layer, device = case.layer, case.device.torch_name
        num_sms = int(torch.cuda.get_device_properties().multi_processor_count)
        # Decode and verify split the keys until each SM has 128 rows of partial results. Prefill never does.
        split_rows = 0 if case.phase is Phase.PREFILL else num_sms * 128
        self.workspace = torch.zeros(
            split_rows * (8 + 2 * layer.head_dim) + 1024, dtype=torch.uint8, device=device
        )
        # Each launch leaves its counters at zero again.
        self.counters = torch.zeros(
            get_trtllm_gen_multi_ctas_kv_counter_bytes(limits.max_requests, layer.num_heads, num_sms),
            dtype=torch.uint8,
            device=device,
        )

    def with_sums(self, num_requests: int, max_query_len: int) -> torch.Tensor:
        """A workspace for one call that wants statistics. At the limits it would take gigabytes."""
        size = room_for_sums(num_requests, max_query_len, self._num_heads)
        return self.workspace.new_empty(size + len(self.workspace))


class TrtllmGenKernel(Kernel):
    def __init__(self, case: AttentionCase, limits: BatchLimits, *, rounds_queries: bool) -> None:
        self._case = case
        self._rounds_queries = rounds_queries
        self._tables = DeviceTables(case, limits)
        self._scratch = Scratch(case, limits)
        self._starts = torch.empty(
            2, limits.max_requests + 1, dtype=torch.int32, device=case.device.torch_name
        )
        self._max_query_len = case.query_len

    def plan(self, batch: Batch) -> None:
        self._tables.load(batch)
        if self._case.phase is Phase.PREFILL:
            self._max_query_len = int(batch.query_lens.max())
            self._query_starts = upload(batch.query_starts, self._starts[0])
            self._kv_starts = upload(starts_of(batch.kv_lens), self._starts[1])

    def run(
        self,
        query: torch.Tensor,
        pages: LayerPages,
        out: torch.Tensor,
        sinks: torch.Tensor | None = None,
        stats: torch.Tensor | None = None,
    ) -> None:
        if self._rounds_queries:
            query = encode_float(query, FP8)
        log2_sums = None if stats is None else stats[..., 0]
        if self._case.kv_dtype is Dtype.NVFP4:
            # These kernels write only FP8. An average of values is in range if it stays in their units.
            unscaled = torch.empty_like(out, dtype=FP8)
            self._launch(query, pages, unscaled, 1.0, sinks, log2_sums)
            out.copy_(unscaled).mul_(pages.values.scale)
        else:
            self._launch(query, pages, out, pages.values.scale, sinks, log2_sums)
        if stats is not None:
            stats[..., 0] *= math.log(2)
            stats[..., 1] = 1

    def _launch(
        self,
        query: torch.Tensor,
        pages: LayerPages,
        out: torch.Tensor,
        out_scale: float,
        sinks: torch.Tensor | None,
        log2_sums: torch.Tensor | None,
    ) -> None:
        layer, tables, keys, values = self._case.layer, self._tables, pages.keys, pages.values
        workspace = self._scratch.workspace
        if log2_sums is not None:
            workspace = self._scratch.with_sums(len(tables.kv_lens), self._max_query_len)
        arguments = {
            "query": query,
            "kv_cache": (keys.data, values.data),
            "kv_cache_sf": None if keys.block_scales is None else (keys.block_scales, values.block_scales),
            "kv_layout": "HND",
            "block_tables": tables.page_table,
            "seq_lens": tables.kv_lens,
            "bmm1_scale": layer.softmax_scale * keys.scale,
            "bmm2_scale": out_scale,
            "window_left": layer.window_left,
            "sinks": sinks,
            "out": out,
            "lse": log2_sums,
            "workspace_buffer": workspace,
            "multi_ctas_kv_counter_buffer": self._scratch.counters,
            "backend": "trtllm-gen",
        }
        # The longest key length picks the cubin. Giving the limit, not this batch's, keeps a graph valid
        # and keeps a request's length from loading a cubin that start-up has not run.
        if self._case.phase is Phase.PREFILL:
            trtllm_batch_context_with_kv_cache(
                max_q_len=self._max_query_len,
                max_kv_len=tables.max_kv_len,
                batch_size=len(tables.kv_lens),
                cum_seq_lens_q=self._query_starts,
                cum_seq_lens_kv=self._kv_starts,
                **arguments,
            )
        else:
            trtllm_batch_decode_with_kv_cache(
                max_seq_len=tables.max_kv_len, q_len_per_req=self._max_query_len, **arguments
            )
