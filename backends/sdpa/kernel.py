"""Attention by `scaled_dot_product_attention`, over a dense copy of each request's visible keys."""

from collections.abc import Iterator

import torch
from torch.backends.cuda import SDPAParams, can_use_flash_attention
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from fmha_serve.backends.library import Kernel
from fmha_serve.backends.statistics import finish_softmax
from fmha_serve.core.batch import Batch
from fmha_serve.core.case import AttentionCase
from fmha_serve.core.tensors import TORCH_DTYPES, on_device
from fmha_serve.kvcache.pools import LayerPages

MAX_SCORES = 1 << 26
"""Queries are cut into blocks so that a mask, or a matrix of logits, has at most this many elements."""

# cuDNN is left out: it compiles a plan for each new length, and nothing may compile after ready.
BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class SdpaKernel(Kernel):
    def __init__(self, case: AttentionCase) -> None:
        self._layer = case.layer
        self._device = case.device.torch_name
        # On a GPU, flash attention lets queries be the last of their keys, and so needs no mask for a prefix.
        heads = torch.empty(
            1, 1, 1, case.layer.head_dim, dtype=TORCH_DTYPES[case.layer.dtype], device=self._device
        )
        call = SDPAParams(heads, heads, heads, None, 0.0, False, False)
        self._has_flash = heads.is_cuda and heads.shape[3] % 8 == 0 and can_use_flash_attention(call)

    def plan(self, batch: Batch) -> None:
        self._batch = batch
        page_ids = on_device(batch.page_ids.astype("int64"), self._device)
        self._page_ids = page_ids.split(batch.page_counts.tolist())

    def run(
        self,
        query: torch.Tensor,
        pages: LayerPages,
        out: torch.Tensor,
        sinks: torch.Tensor | None = None,
        stats: torch.Tensor | None = None,
    ) -> None:
        scale = self._layer.softmax_scale * pages.keys.scale
        wants_sums = sinks is not None or stats is not None
        log_sums = query.new_empty(query.shape[:2], dtype=torch.float32) if wants_sums else None
        with sdpa_kernel(BACKENDS):
            for tokens, keys, values in self._blocks(pages, query.dtype, wants_sums):
                block = query[tokens].transpose(0, 1)
                out[tokens] = self._attend(block, keys, values, scale).transpose(0, 1)
                if log_sums is not None:
                    log_sums[tokens] = self._logits(block, keys, scale).logsumexp(-1).T
        if log_sums is not None:
            finish_softmax(out, pages.values.scale, log_sums, sinks, stats)
        elif pages.values.scale != 1:
            out *= pages.values.scale

    def _blocks(
        self, pages: LayerPages, dtype: torch.dtype, wants_sums: bool
    ) -> Iterator[tuple[slice, torch.Tensor, torch.Tensor]]:
        """Runs of query tokens, each with the keys and values [head, key, dim] that end with it."""
        batch, window = self._batch, self._layer.window
        requests = zip(
            batch.query_starts[1:].tolist(), batch.query_lens.tolist(), batch.kv_lens.tolist(), strict=True
        )
        for (last_token, query_len, kv_len), page_ids in zip(requests, self._page_ids, strict=True):
            cached = kv_len - query_len
            first_page = max(0, cached + 1 - window) // batch.page_size if window else 0
            skipped = first_page * batch.page_size
            keys = pages.keys.read(page_ids[first_page:], dtype)
            values = pages.values.read(page_ids[first_page:], dtype)
            needs_logits = wants_sums or self._layer.soft_cap
            needs_mask = kv_len > (window or kv_len) or (cached > 0 and not self._has_flash)
            step = (
                max(1, MAX_SCORES // (self._layer.num_heads * (kv_len - skipped)))
                if needs_logits or needs_mask
                else query_len
            )
            for start in range(cached, kv_len, step):
                stop = min(start + step, kv_len)
                seen = slice((max(0, start + 1 - window) if window else 0) - skipped, stop - skipped)
                yield (
                    slice(last_token - kv_len + start, last_token - kv_len + stop),
                    keys[:, seen],
                    values[:, seen],
                )

    def _attend(
        self, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scale: float
    ) -> torch.Tensor:
        """All tensors are [head, token, dim]."""
        query_len, kv_len = query.shape[1], keys.shape[1]
        if self._layer.soft_cap:  # which SDPA lacks
            weights = self._logits(query, keys, scale).softmax(-1)
            return (weights.view(len(keys), -1, kv_len) @ values.float()).view(query.shape)
        if self._has_flash and kv_len <= (self._layer.window or kv_len):
            # `causal_lower_right` makes this call, but first reserves host memory for the whole mask.
            attend = torch.ops.aten._scaled_dot_product_flash_attention
            mixed: torch.Tensor = attend(query[None], keys[None], values[None], is_causal=True, scale=scale)[
                0
            ]
            return mixed[0]
        if query_len == kv_len <= (self._layer.window or kv_len):
            return scaled_dot_product_attention(
                query[None], keys[None], values[None], is_causal=True, scale=scale, enable_gqa=True
            )[0]
        # The kernels that take a mask do not take grouped heads, so a group becomes more rows.
        rows = query.reshape(1, len(keys), -1, query.shape[2])
        mask = self._visible(query_len, kv_len).repeat(self._layer.group_size, 1) if query_len > 1 else None
        return scaled_dot_product_attention(rows, keys[None], values[None], mask, scale=scale).reshape(
            query.shape
        )

    def _logits(self, query: torch.Tensor, keys: torch.Tensor, scale: float) -> torch.Tensor:
        """FP32 [head, token, key]."""
        rows = query.reshape(len(keys), -1, query.shape[2]).float()
        logits = (rows @ keys.float().mT).view(*query.shape[:2], -1) * scale
        if cap := self._layer.soft_cap:
            logits = (logits / cap).tanh_() * cap
        return logits.masked_fill_(~self._visible(*logits.shape[1:]), -torch.inf)

    def _visible(self, query_len: int, kv_len: int) -> torch.Tensor:
        cached = kv_len - query_len
        visible = torch.ones(query_len, kv_len, dtype=torch.bool, device=self._device).tril_(cached)
        return visible.triu_(cached + 1 - self._layer.window) if self._layer.window else visible
