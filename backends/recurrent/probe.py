"""A random problem for a recurrent layer. Its answer is computed one token at a time."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from fmha_serve.backends.library import Kernel
from fmha_serve.backends.probe import Probe
from fmha_serve.backends.recurrent.plain import PlainKernel, Tokens
from fmha_serve.backends.recurrent.query import DeltaQuery, DeltaWeights
from fmha_serve.core.batch import NULL_PAGE, STATE_PAGE_SIZE, Batch
from fmha_serve.core.routes import Route
from fmha_serve.kvcache.layout import PoolLayout
from fmha_serve.kvcache.pools import LayerPages, PagedTensor, allocate_pools


def by_tokens(tokens: Tokens, state: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    outputs = []
    for query, key, value, log_decay, strength in zip(*(part.split(1, 1) for part in tokens), strict=True):
        state = state * log_decay.exp()
        state = state + (strength * (value - key @ state.mT)).mT * key
        outputs.append(query @ state.mT)
    return torch.cat(outputs, 1), state


class RecurrentProbe(Probe):
    """Every page starts with a random state, which a request with nothing cached must ignore."""

    def __init__(
        self,
        route: Route,
        requests: Sequence[tuple[int, int]],
        *,
        num_layers: int = 1,
        graphed: bool = False,
        **_: object,  # a state is neither shared nor scaled
    ) -> None:
        case = route.case
        self._layer, self.num_pages, self.sinks = case.layer, len(requests), None
        self._random = torch.Generator(case.device.torch_name).manual_seed(0)
        page_ids = NULL_PAGE + 1 + np.random.default_rng(0).permutation(self.num_pages).astype(np.int32)
        cached, new = np.array(requests, np.int32).T.copy()
        self.batch = Batch(case.phase, STATE_PAGE_SIZE, new, cached + new, page_ids, graphed)
        layouts = dict.fromkeys(range(num_layers), PoolLayout.of(route))
        self.layers = allocate_pools(layouts, self.num_pages + 1, case.device, {})
        for pages in self.layers.values():
            pages.keys.data.normal_(std=0.1, generator=self._random)
            pages.values.data.normal_(generator=self._random)
        self._start = _copy(self.layers[0])
        self.query = self._make_query()
        self._answer: tuple[torch.Tensor, ...] | None = None

    def run(self, kernel: Kernel) -> torch.Tensor:
        for part, start in zip(_parts(self.layers[0]), _parts(self._start), strict=True):
            part.copy_(start)
        return super().run(kernel)

    def error(self, out: torch.Tensor) -> float:
        """The largest relative L2 error among the output and the two parts of the pages that `run` left."""
        if self._answer is None:
            kernel, pages, expected = PlainKernel(by_tokens), _copy(self._start), self.new_out().float()
            kernel.plan(self.batch)
            kernel.run(self.query, pages, expected)
            self._answer = expected, *(part.float() for part in _parts(pages))
        pairs = zip((out, *_parts(self.layers[0])), self._answer, strict=True)
        return max(float(((got - want).norm() / want.norm()).nan_to_num(torch.inf)) for got, want in pairs)

    def _make_query(self) -> DeltaQuery:
        heads, dim, taps = self._layer.num_heads, self._layer.head_dim, self._layer.conv_taps
        fused = self._normal(self.batch.num_tokens, 5, heads, dim)
        weights = DeltaWeights(
            conv=self._normal(taps, 3, heads, dim).float() / 2,
            decay_bias=self._normal(heads, dim).float() * 2 - 4,  # from gone in a token to kept for thousands
            decay_rate=(self._normal(heads).float() / 2).exp(),
            decay_floor=None,
            norm_gain=1 + self._normal(dim).float() / 4,
            norm_eps=1e-5,
        )
        return DeltaQuery(fused[:, :3], fused[:, 3], self._normal(len(fused), heads), fused[:, 4], weights)


def _parts(pages: LayerPages) -> tuple[torch.Tensor, torch.Tensor]:
    return pages.keys.data, pages.values.data


def _copy(pages: LayerPages) -> LayerPages:
    states, last_inputs = (PagedTensor(part.clone()) for part in _parts(pages))
    return replace(pages, keys=states, values=last_inputs)
