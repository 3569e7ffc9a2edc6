"""The KV cache manager. Making one resolves every route; only then can pages be allocated."""

import os
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from itertools import chain, product
from operator import lt
from typing import TYPE_CHECKING, Protocol

from fmha_serve.core.case import AttentionCase, Dtype, LayerKind, LayerSpec, Phase, Role
from fmha_serve.core.device import Device
from fmha_serve.core.errors import SetupError
from fmha_serve.core.routes import Routes, format_layers
from fmha_serve.kvcache.allocator import PageAllocator
from fmha_serve.kvcache.groups import Paging
from fmha_serve.kvcache.layout import PoolLayout, bytes_per_token

if TYPE_CHECKING:
    from fmha_serve.kvcache.pools import LayerPages

ZERO_INIT_VARIABLE = "TRTLLM_M3_KV_POOL_ZERO_INIT"


@dataclass(frozen=True)
class CachedLayer:
    """A layer that the manager holds keys and values for."""

    index: int
    spec: LayerSpec
    kv_dtype: Dtype


class Resolver(Protocol):
    """The decisions that the manager needs. The selector makes them."""

    def kv_dtype(self, layer: CachedLayer, device: Device) -> tuple[Dtype, Sequence[str]]:
        """The dtype that the layer gets, with warnings if that is not the one it asked for."""

    def resolve(self, cases: Mapping[AttentionCase, Sequence[int]]) -> Routes:
        """Routes each case, given with its layers, or raises a `SetupError` with every fault."""


class KVCacheManager:
    """Owns the pages of a set of layers. One page number addresses the same tokens in a group of them.

    The constructor imports no torch and touches no device, so `check` runs it as it is.
    """

    allocator: PageAllocator
    pages: dict[int, "LayerPages"]

    def __init__(
        self,
        layers: Sequence[CachedLayer],
        page_size: int,
        device: Device,
        resolver: Resolver,
        draft_len: int = 0,
        context_ranks: int = 1,
    ) -> None:
        """Under Helix, `context_ranks` ranks share each request's pages of `page_size` tokens."""
        if context_ranks > 1:
            _refuse_what_helix_cannot_split(layers, context_ranks)
        self.context_ranks = context_ranks
        self.page_size = page_size * context_ranks
        """The tokens that one page number stands for. Under Helix, each rank holds a part of them."""

        self.device = device
        self.layers: list[CachedLayer] = []
        warnings: list[str] = []
        for layer in layers:
            kv_dtype, why = resolver.kv_dtype(layer, device)
            self.layers.append(CachedLayer(layer.index, layer.spec, kv_dtype))
            warnings += why
        cases = self._reachable_cases(page_size, draft_len)
        self.routes = Routes(warnings=tuple(warnings)) + resolver.resolve(cases)
        self._layouts = {
            layer: PoolLayout.of(route) for route in self.routes.routes for layer in route.layers
        }
        specs = {layer.index: layer.spec for layer in self.layers}
        self.paging = Paging.of(specs, self._layouts, self.page_size)

    def only(self, role: Role) -> "KVCacheManager":
        """A manager for the layers of one role. It keeps the paging of all, so one lease serves both."""
        part = copy(self)
        part.layers = [layer for layer in self.layers if layer.spec.role is role]
        routes = tuple(route for route in self.routes.routes if route.case.layer.role is role)
        part.routes = replace(self.routes, routes=routes)
        return part

    def _reachable_cases(self, page_size: int, draft_len: int) -> dict[AttentionCase, list[int]]:
        query_lens = {Phase.PREFILL: 1, Phase.DECODE: 1}
        if draft_len:
            query_lens[Phase.VERIFY] = 1 + draft_len
        cases: dict[AttentionCase, list[int]] = {}
        for layer in self.layers:
            ranks = self.context_ranks if layer.spec.kind is LayerKind.MLA else 1
            for phase, query_len in query_lens.items():
                # Helix shares out the heads of a prefill, and the keys of the other phases.
                heads = layer.spec.num_heads // (ranks if phase is Phase.PREFILL else 1)
                spec = replace(layer.spec, num_heads=heads)
                case = AttentionCase(spec, phase, page_size, layer.kv_dtype, self.device, query_len, ranks)
                cases.setdefault(case, []).append(layer.index)
        return cases

    @property
    def bytes_per_token(self) -> int:
        """Cache bytes that one token takes on this rank, over all layers. Under Helix, on average."""
        return sum(bytes_per_token(layer.spec, layer.kv_dtype) for layer in self.layers) // self.context_ranks

    def allocate(
        self, max_tokens: int, *, reuse: bool = True, scales: Mapping[int, tuple[float, float]] | None = None
    ) -> None:
        """Gives each group pages for `max_tokens` tokens, rounded down, or one sequence's state."""
        pages = [1 if group.holds_states else max_tokens // self.page_size for group in self.paging.groups]
        self.allocate_pages(self.paging.by_pool(pages), reuse=reuse, scales=scales)

    def allocate_pages(
        self,
        pool_sizes: Sequence[int],
        *,
        reuse: bool = True,
        scales: Mapping[int, tuple[float, float]] | None = None,
    ) -> None:
        """Makes pools of these many pages, in place of any earlier ones.

        `scales` holds the checkpoint's key and value scales by layer. Quantized layers use them.
        """
        from fmha_serve.kvcache.pools import allocate_pools

        paging = self.paging
        if any(map(lt, pool_sizes, least := paging.pages_for(1))):
            raise SetupError([
                f"The KV cache has no room for one sequence, which takes at least {paging.bytes_of(least):,} "
                f"bytes and a page of {self.page_size} tokens.\nFix: raise --free_gpu_memory_fraction, or "
                "kv_cache_config.max_tokens and max_gpu_total_bytes if they are set."
            ])  # fmt: skip
        self.pages = {}  # lets go of the earlier pools before the new ones are made
        self.allocator = PageAllocator(pool_sizes, self.page_size, paging.groups, reuse=reuse)
        for (pool, num_pages), role in product(enumerate(pool_sizes), Role):
            groups = [group.layers for group in paging.groups if group.pool == pool]
            layers = {layer.index for layer in self.layers if layer.spec.role is role}
            self.pages |= allocate_pools(
                {layer: self._layouts[layer] for layer in chain(*groups) if layer in layers},
                num_pages + 1,  # and the null page
                self.device,
                scales or {},
                zeroed=os.environ.get(ZERO_INIT_VARIABLE, "1") == "1",
                groups=groups,
            )


def _refuse_what_helix_cannot_split(layers: Sequence[CachedLayer], ranks: int) -> None:
    """A recurrent layer has no pages to share out, and is split by head."""
    refused: dict[str, list[int]] = {}
    for layer in layers:
        if layer.spec.kind not in (LayerKind.MLA, LayerKind.RECURRENT):
            refused.setdefault(f"{layer.spec.role} model's {layer.spec.kind} layers", []).append(layer.index)
    if refused:
        named = " or the ".join(f"{name} ({format_layers(numbers)})" for name, numbers in refused.items())
        raise SetupError([
            f"context_parallel_size is {ranks}, but Helix splits only mla and recurrent layers, not the "
            f"{named}.\nFix: pass --cp_size 1, and spread the model with --tp_size."
        ])  # fmt: skip
