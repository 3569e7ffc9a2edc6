"""Both kinds of latent attention by `scaled_dot_product_attention`, one request at a time."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch
from torch.nn.attention import sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from fmha_serve.backends.latent.primitives import (
    AbsorbedAttention,
    AbsorbedQuery,
    DenseAttention,
    Expanded,
    Ragged,
    clear,
    visible_keys,
    write_statistics,
)
from fmha_serve.backends.sdpa.kernel import BACKENDS, MAX_SCORES
from fmha_serve.core.batch import Batch, Ints, starts_of
from fmha_serve.core.case import AttentionCase
from fmha_serve.core.tensors import on_device
from fmha_serve.kvcache.pools import LayerPages


class SdpaAbsorbed(AbsorbedAttention):
    def __init__(self, case: AttentionCase) -> None:
        self._scale, self._device = case.layer.softmax_scale, case.device.torch_name

    def plan(self, batch: Batch) -> None:
        self._batch, self._bounds = batch, on_device(visible_keys(batch), self._device)
        self._page_ids = on_device(batch.page_ids, self._device).split(batch.page_counts.tolist())

    def run(
        self, query: AbsorbedQuery, pages: LayerPages, out: torch.Tensor, stats: torch.Tensor | None
    ) -> None:
        batch, whole = self._batch, query.whole(out.dtype)
        for tokens, page_ids, kv_len in zip(
            _runs(batch.query_lens), self._page_ids, batch.kv_lens, strict=True
        ):
            keys = pages.keys.read(page_ids, out.dtype)[:, :kv_len]
            results = out[tokens], None if stats is None else stats[tokens]
            values = keys[..., : out.shape[2]]
            _attend(whole[tokens], keys, values, self._bounds[tokens], self._scale, *results)


class SdpaDense(DenseAttention):
    def __init__(self, case: AttentionCase) -> None:
        self._scale = case.layer.softmax_scale

    def plan(self, calls: Sequence[Ragged]) -> None:
        self._calls = calls

    def run(
        self, call: int, query: torch.Tensor, kv: Expanded, out: torch.Tensor, stats: torch.Tensor | None
    ) -> None:
        query_lens, kv_lens, causal = self._calls[call]
        all_keys, all_values = kv.whole_keys().transpose(0, 1), kv.values.transpose(0, 1)
        for tokens, seen in zip(_runs(query_lens), _runs(kv_lens), strict=True):
            own, keys, values = query[tokens], all_keys[:, seen], all_values[:, seen]
            query_len, kv_len = len(own), keys.shape[1]
            if causal and query_len == kv_len and stats is None and query.is_cuda:  # it needs no mask
                with sdpa_kernel(BACKENDS):
                    out[tokens] = scaled_dot_product_attention(
                        own.transpose(0, 1)[None], keys[None], values[None], is_causal=True, scale=self._scale
                    )[0].transpose(0, 1)
                continue
            bounds = kv_len - causal * torch.arange(query_len - 1, -1, -1, device=query.device)
            _attend(
                own, keys, values, bounds, self._scale, out[tokens], None if stats is None else stats[tokens]
            )


def _runs(lengths: Ints) -> Iterator[slice]:
    return (slice(*ends) for ends in pairwise(starts_of(lengths).tolist()))


def _attend(
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    bounds: torch.Tensor,
    scale: float,
    out: torch.Tensor,
    stats: torch.Tensor | None,
) -> None:
    """Each token sees as many of the first keys as its bound. Keys and values are [head or 1, key, dim]."""
    kv_heads, kv_len, _ = keys.shape
    heads = query.shape[1]
    step = max(1, MAX_SCORES // max(1, heads * kv_len))
    for start in range(0, len(query), step):
        tokens = slice(start, start + step)
        visible = torch.arange(kv_len, device=keys.device) < bounds[tokens, None]
        # Heads that share their keys become more rows.
        rows = query[tokens].transpose(0, 1).reshape(kv_heads, -1, query.shape[2])
        mask = visible.repeat(heads // kv_heads, 1)
        if kv_len:
            with sdpa_kernel(BACKENDS):
                mixed = scaled_dot_product_attention(rows[None], keys[None], values[None], mask, scale=scale)
            out[tokens] = mixed.reshape(heads, len(visible), -1).transpose(0, 1)
        if stats is not None:
            logits = (rows.float() @ keys.float().mT * scale).masked_fill_(~mask, -torch.inf)
            write_statistics(stats[tokens], logits.logsumexp(-1).view(heads, -1).T)
    clear(bounds == 0, out, stats)
