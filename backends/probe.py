"""A random attention problem with a known answer, for the start-up self-test and the benchmark."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch

from fmha_serve.backends.library import Kernel
from fmha_serve.core.batch import NULL_PAGE, Batch, starts_of
from fmha_serve.core.routes import Route
from fmha_serve.core.tensors import TORCH_DTYPES
from fmha_serve.kvcache.layout import PoolLayout
from fmha_serve.kvcache.pools import LayerPages, allocate_pools
from fmha_serve.kvcache.write import write_kv

SCALES = (0.017, 0.012)
"""Key and value scales as a checkpoint would calibrate them. Losing or swapping them shows."""

MAX_LOGITS = 1 << 28


class Probe:
    """Requests, given as (cached, new) tokens, on shuffled pages filled through the real write path.

    The full pages among their first `shared_len` tokens are the same pages.
    This one is for GQA. Another kind of layer overrides `_fill`, `_make_query` and `_reference`.
    """

    LONG_CONTEXT: ClassVar[int] = 1200
    """Enough cached tokens to reach every path of a kernel."""

    def __init__(
        self,
        route: Route,
        requests: Sequence[tuple[int, int]],
        *,
        num_layers: int = 1,
        graphed: bool = False,
        shared_len: int = 0,
        scales: tuple[float, float] = SCALES,
    ) -> None:
        case = route.case
        self._layer = layer = case.layer
        self._random = torch.Generator(case.device.torch_name).manual_seed(0)
        kv_lens = [cached + new for cached, new in requests]
        shared_pages = shared_len // case.page_size
        page_starts = shared_pages + starts_of(-(-np.array(kv_lens) // case.page_size) - shared_pages)
        shuffled = NULL_PAGE + 1 + np.random.default_rng(0).permutation(page_starts[-1])
        shared, *own = (part.tolist() for part in np.split(shuffled, page_starts[:-1]))
        page_ids = [shared + pages for pages in own]
        query_lens = [new for _, new in requests]
        pad_to = len(requests) if graphed else None
        self.batch = Batch.of(case.phase, case.page_size, query_lens, kv_lens, page_ids, pad_to)

        layouts = dict.fromkeys(range(num_layers), PoolLayout.of(route))
        self.layers = allocate_pools(layouts, len(shuffled) + 1, case.device, dict.fromkeys(layouts, scales))
        self.num_pages = len(shuffled)
        slots = torch.arange(self.num_pages * case.page_size, device=self._random.device) + case.page_size
        for pages in self.layers.values():
            self._fill(pages, slots)
        self.query = self._make_query()
        self.sinks = self._normal(layer.num_heads).float() + 4 if layer.has_sinks else None
        self._expected: torch.Tensor | None = None

    def new_out(self) -> torch.Tensor:
        layer = self._layer
        shape = self.batch.num_tokens, layer.num_heads, layer.output_dim
        return torch.full(shape, torch.nan, dtype=TORCH_DTYPES[layer.dtype], device=self._random.device)

    def run(self, kernel: Kernel) -> torch.Tensor:
        """The first layer's output from a kernel that has planned `batch`."""
        out = self.new_out()
        kernel.run(self.query, self.layers[0], out, self.sinks)
        return out

    def error(self, out: torch.Tensor) -> float:
        """The relative L2 distance of the first layer's output from FP32 attention over its cache."""
        if self._expected is None:
            self._expected = torch.cat(
                [self._reference(self.layers[0], i) for i in range(self.batch.num_requests)]
            )
        return float(((out.float() - self._expected).norm() / self._expected.norm()).nan_to_num(torch.inf))

    def _fill(self, pages: LayerPages, slots: torch.Tensor) -> None:
        write_kv(pages, slots, *self._normal(2, len(slots), self._layer.num_kv_heads, self._layer.head_dim))

    def _make_query(self) -> Any:
        """As a model gives them: a strided view of its fused projection."""
        layer = self._layer
        heads = layer.num_heads + 2 * layer.num_kv_heads
        return self._normal(self.batch.num_tokens, heads, layer.head_dim)[:, : layer.num_heads]

    def _normal(self, *shape: int) -> torch.Tensor:
        dtype = TORCH_DTYPES[self._layer.dtype]
        return torch.randn(shape, generator=self._random, device=self._random.device, dtype=dtype)

    def _reference(self, pages: LayerPages, request: int) -> torch.Tensor:
        batch, layer, device = self.batch, self._layer, self.query.device
        page_ids = torch.from_numpy(batch.page_ids[slice(*batch.page_starts[request : request + 2])]).to(
            device
        )
        keys, values = (
            side.read(page_ids, torch.float32) * side.scale for side in (pages.keys, pages.values)
        )
        tokens = slice(*batch.query_starts[request : request + 2])
        queries = self.query[tokens].float().unflatten(1, (layer.num_kv_heads, -1))
        positions = torch.from_numpy(batch.positions[tokens]).to(device)
        step = max(1, MAX_LOGITS // (layer.num_heads * keys.shape[1]))
        outputs = []
        for query, position in zip(queries.split(step), positions.split(step), strict=True):
            logits = torch.einsum("thgd,hkd->hgtk", query, keys) * layer.softmax_scale
            if layer.soft_cap:
                logits = (logits / layer.soft_cap).tanh_() * layer.soft_cap
            distance = position[:, None] - torch.arange(keys.shape[1], device=device)
            logits.masked_fill_((distance < 0) | (distance >= (layer.window or keys.shape[1])), -torch.inf)
            log_sums = logits.logsumexp(-1, keepdim=True)
            if self.sinks is not None:
                log_sums = torch.logaddexp(log_sums, self.sinks.view(layer.num_kv_heads, -1, 1, 1))
            outputs.append(torch.einsum("hgtk,hkd->thgd", (logits - log_sums).exp_(), values).flatten(1, 2))
        return torch.cat(outputs)
