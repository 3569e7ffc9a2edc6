"""trtllm-gen's MLA kernels for Blackwell and Rubin, through FlashInfer."""

from itertools import pairwise

import numpy as np
import torch
from flashinfer.mla import trtllm_batch_decode_with_kv_cache_mla
from flashinfer.prefill import trtllm_ragged_attention_deepseek

from fmha_serve.backends.flashinfer.latent_dense import OneCallAtATime, Operands
from fmha_serve.backends.flashinfer.tables import DeviceTables
from fmha_serve.backends.flashinfer.trtllm_gen import Scratch, room_for_sums
from fmha_serve.backends.latent.primitives import (
    AbsorbedAttention,
    AbsorbedQuery,
    Ragged,
    write_statistics,
)
from fmha_serve.core.batch import NULL_PAGE, Batch, BatchLimits, starts_of
from fmha_serve.core.case import AttentionCase
from fmha_serve.core.tensors import on_device
from fmha_serve.kvcache.pools import LayerPages


class TrtllmGenAbsorbed(AbsorbedAttention):
    def __init__(self, case: AttentionCase, limits: BatchLimits) -> None:
        self._case, self._limits = case, limits
        self._tables, self._scratch = DeviceTables(case, limits), Scratch(case, limits)

    def plan(self, batch: Batch) -> None:
        self._tables.load(batch)

    def run(
        self, query: AbsorbedQuery, pages: LayerPages, out: torch.Tensor, stats: torch.Tensor | None
    ) -> None:
        layer, tables, keys = self._case.layer, self._tables, pages.keys
        assert layer.latent
        by_request = len(tables.kv_lens), self._case.query_len
        result = trtllm_batch_decode_with_kv_cache_mla(
            query.whole(keys.data.dtype).unflatten(0, by_request),
            keys.data,
            self._scratch.workspace if stats is None else self._scratch.with_sums(*by_request),
            qk_nope_head_dim=layer.latent.key_dim,
            kv_lora_rank=out.shape[2],
            qk_rope_head_dim=query.rotary.shape[2],
            block_tables=tables.page_table,
            seq_lens=tables.kv_lens,
            max_seq_len=tables.max_kv_len,  # it picks the cubin, so the limit keeps a graph valid
            out=out.unflatten(0, by_request),
            bmm1_scale=layer.softmax_scale * keys.scale,
            bmm2_scale=keys.scale,
            backend="trtllm-gen",
            return_lse=stats is not None,
            return_lse_base="basee",
            multi_ctas_kv_counter_buffer=self._scratch.counters,
        )
        if stats is not None:
            write_statistics(stats, result[1])

    def load(self, query: AbsorbedQuery, pages: LayerPages, out: torch.Tensor) -> None:
        """It picks a cubin by the batch size, and loads each when it first picks it."""
        case = self._case
        most = min(self._limits.max_requests, self._limits.max_tokens // case.query_len)
        *parts, room = (each.new_zeros(most * case.query_len, *each.shape[1:]) for each in (*query, out))
        for size in range(1, most + 1):
            self.plan(
                Batch.of(case.phase, case.page_size, [case.query_len], [case.query_len], [[NULL_PAGE]], size)
            )
            tokens = slice(size * case.query_len)
            self.run(AbsorbedQuery(*(part[tokens] for part in parts)), pages, room[tokens], None)


class TrtllmGenDense(OneCallAtATime):
    def _prepare(self, call: Ragged) -> None:
        self._call, lengths = call, np.stack([call.query_lens, call.kv_lens])
        self._host_starts = [starts_of(each) for each in lengths]
        self._starts = on_device(np.stack(self._host_starts), self._device)
        self._kv_lens = on_device(call.kv_lens, self._device)
        self._own_starts = on_device(np.stack([np.zeros_like(lengths), lengths], axis=2), self._device)

    def attend(self, operands: Operands) -> None:
        if operands.log2_sums is None and self._call.kv_lens.all():
            self._launch(slice(None), self._starts, operands)
            return
        # One request at a time: it cannot skip one with no keys, and for statistics it takes room as if
        # every request were as long as the longest.
        for request, spans in enumerate(zip(*map(pairwise, self._host_starts), strict=True)):
            if self._call.kv_lens[request]:
                own = operands.part(*(slice(*span) for span in spans))
                self._launch(slice(request, request + 1), self._own_starts[:, request], own)

    def _launch(self, requests: slice, starts: torch.Tensor, operands: Operands) -> None:
        query, keys, values, out, log2_sums = operands
        query_lens, kv_lens = self._call.query_lens[requests], self._call.kv_lens[requests]
        size = 1024 + (0 if log2_sums is None else room_for_sums(1, *query.shape[:2]))
        trtllm_ragged_attention_deepseek(
            query,
            keys,
            values,
            query.new_empty(size, dtype=torch.uint8),
            self._kv_lens[requests],
            max_q_len=int(query_lens.max()),
            max_kv_len=int(kv_lens.max()),
            bmm1_scale=self._layer.softmax_scale,
            bmm2_scale=1.0,
            o_sf_scale=-1.0,
            batch_size=len(kv_lens),
            window_left=-1,
            cum_seq_lens_q=starts[0],
            cum_seq_lens_kv=starts[1],
            enable_pdl=None,
            is_causal=self._call.causal,
            return_lse=log2_sums is not None,
            out=out,
            lse=log2_sums,
        )
