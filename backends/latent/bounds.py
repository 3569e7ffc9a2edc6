"""A bound for each query token, over a library that knows only the causal rule."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch

from fmha_serve.backends.latent.primitives import AbsorbedAttention, AbsorbedQuery, clear, visible_keys
from fmha_serve.core.batch import Batch, BatchLimits, spread
from fmha_serve.core.case import AttentionCase, Phase
from fmha_serve.core.tensors import upload
from fmha_serve.kvcache.pools import LayerPages


class WithBounds(AbsorbedAttention):
    """In a batch with `kv_bounds`, each token decodes as a request of its own, and reads its keys alone.

    So a graph that was captured with bounds must be replayed with them, and one without, without.
    """

    def __init__(
        self,
        make: Callable[[AttentionCase, BatchLimits], AbsorbedAttention],
        case: AttentionCase,
        limits: BatchLimits,
        *,
        always: bool = False,
    ) -> None:
        """With `always`, the tokens of any batch go that way. So they do under Helix, which has no other."""
        self._make, self._case, self._limits = make, case, limits
        self._by_request = None if always or case.context_ranks > 1 else make(case, limits)
        self._is_empty = torch.zeros(limits.tokens_in(case), dtype=torch.bool, device=case.device.torch_name)

    @cached_property
    def _by_token(self) -> AbsorbedAttention:
        case, limits = self._case, self._limits
        decoding = replace(case, phase=Phase.DECODE, query_len=1)
        return self._make(decoding, replace(limits, max_requests=limits.tokens_in(case)))

    def plan(self, batch: Batch) -> None:
        self._empty = None if batch.kv_bounds is None else upload(batch.kv_bounds == 0, self._is_empty)
        if self._by_request and batch.kv_bounds is None:
            self._planned = self._by_request
        else:
            self._planned, batch = self._by_token, _tokens_as_requests(batch)
        self._planned.plan(batch)

    def run(
        self, query: AbsorbedQuery, pages: LayerPages, out: torch.Tensor, stats: torch.Tensor | None
    ) -> None:
        self._planned.run(query, pages, out, stats)
        if self._empty is not None:
            clear(self._empty, out, stats)

    def load(self, query: AbsorbedQuery, pages: LayerPages, out: torch.Tensor) -> None:
        (self._by_request or self._by_token).load(query, pages, out)


def _tokens_as_requests(batch: Batch) -> Batch:
    """A token that sees no key is given one, since some kernels leave such a row unwritten or NaN."""
    kv_lens = np.maximum(visible_keys(batch), 1)
    tokens, page_numbers = spread(-(-kv_lens // batch.page_size))
    first_pages = np.repeat(batch.page_starts[:-1], batch.query_lens)
    page_ids = batch.page_ids[first_pages[tokens] + page_numbers]
    return Batch(Phase.DECODE, batch.page_size, np.ones_like(kv_lens), kv_lens, page_ids, batch.graphed)
