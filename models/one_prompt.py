"""Attention for one whole prompt, with no cache manager and no routes: `sdpa` serves every kind of layer."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol

import torch

from fmha_serve.backends.library import Kernel
from fmha_serve.backends.registry import library_for
from fmha_serve.core.batch import NULL_PAGE, Batch, BatchLimits
from fmha_serve.core.case import AttentionCase, LayerKind, LayerSpec, Phase
from fmha_serve.core.collectives import Ranks
from fmha_serve.core.device import CPU, detect_device
from fmha_serve.core.routes import Route
from fmha_serve.core.tensors import TORCH_DTYPES
from fmha_serve.kvcache.layout import PoolLayout
from fmha_serve.kvcache.pools import LayerPages, allocate_pools
from fmha_serve.kvcache.write import Destination
from fmha_serve.models.model_config import ModelConfig

Observer = Callable[[int, torch.Tensor, torch.Tensor, torch.Tensor], object]
"""Is shown a layer's number, and its queries, keys and values as [token, head, dim]."""

KINDS_WITH_KV_HEADS = (LayerKind.GQA, LayerKind.SPARSE)

_LIBRARY = "sdpa"
_PAGE = NULL_PAGE + 1


class Model(Protocol):
    @property
    def config(self) -> ModelConfig: ...

    @property
    def ranks(self) -> Ranks: ...

    @property
    def first_layer(self) -> int: ...

    @property
    def embedding(self) -> torch.Tensor: ...


class OnePrompt:
    """Equal layers take turns at one unquantized page, which holds the whole prompt."""

    def __init__(self, model: Model, num_tokens: int, observe: Observer | None = None) -> None:
        """`observe` sees the layers that cache a key and a value for each KV head."""
        like = model.embedding
        dtype = next(name for name, each in TORCH_DTYPES.items() if each == like.dtype)
        device = detect_device() if like.is_cuda else CPU
        batch = Batch.of(Phase.PREFILL, num_tokens, [num_tokens], [num_tokens], [[_PAGE]])
        self._specs = dict(
            enumerate(map(model.ranks.mapping.layer, model.config.layers()), model.first_layer)
        )
        self._slots, self._observe = torch.tensor(batch.slots, device=like.device), observe
        self._kernels: dict[LayerSpec, Kernel] = {}
        self._pages: dict[LayerSpec, LayerPages] = {}
        for spec in dict.fromkeys(self._specs.values()):
            case = AttentionCase(replace(spec, dtype=dtype), Phase.PREFILL, num_tokens, dtype, device)
            layout = PoolLayout.of(Route(case, (), _LIBRARY))
            self._pages[spec] = allocate_pools({0: layout}, _PAGE + 1, device, {})[0]
            self._kernels[spec] = library_for(_LIBRARY, case).build(
                case, BatchLimits(1, num_tokens, num_tokens)
            )
            self._kernels[spec].plan(batch)

    def destination(self, layer: int) -> Destination:
        return Destination(self._pages[self._specs[layer]], self._slots)

    def read(self, layer: int, query: torch.Tensor, sinks: torch.Tensor | None = None) -> torch.Tensor:
        return self.read_into(query.new_empty(query.shape), layer, query, sinks)

    def read_into(
        self, out: torch.Tensor, layer: int, query: Any, sinks: torch.Tensor | None = None
    ) -> torch.Tensor:
        spec = self._specs[layer]
        pages = self._pages[spec]
        if self._observe and spec.kind in KINDS_WITH_KV_HEADS:
            keys, values = (side.data[_PAGE].transpose(0, 1).clone() for side in (pages.keys, pages.values))
            self._observe(layer, query.heads if spec.sparsity else query, keys, values)
        self._kernels[spec].run(query, pages, out, sinks)
        return out
