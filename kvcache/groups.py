"""Which layers share their page numbers, and which groups of them draw on one pool. Plain data."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import or_

from fmha_serve.core.batch import STATE_PAGE_SIZE
from fmha_serve.core.case import LayerKind, LayerSpec, Role
from fmha_serve.kvcache.layout import PoolLayout

MIN_FILL = 0.75
"""Groups draw on one pool if each fills this share of a page that has room for any one of them."""

Shelf = tuple[Role, PoolLayout]
"""Layers that could lie in each other's memory."""


@dataclass(frozen=True)
class PageGroup:
    """Layers that keep the same tokens, so that one page number serves all of them."""

    page_size: int
    window: int | None = None
    pool: int = 0
    layers: tuple[int, ...] = ()

    @property
    def holds_states(self) -> bool:
        return self.page_size == STATE_PAGE_SIZE

    @property
    def keeps_all_tokens(self) -> bool:
        return not self.window and not self.holds_states

    @cached_property
    def pages_behind(self) -> int:
        """Of a group with a window: how many earlier pages a page's first token sees."""
        assert self.window
        return -(-(self.window - 1) // self.page_size)

    def most_pages(self, length: int, new_tokens: int = 1) -> int:
        """The most that a sequence holds on its way to `length`, with that many new tokens in a step."""
        pages = -(-length // self.page_size)
        if not self.window:
            return pages
        return min(pages, self.pages_behind + 1 + -(-(new_tokens - 1) // self.page_size))


@dataclass(frozen=True)
class Paging:
    """A deployment's groups: that of whole contexts first, then those with windows, then that of states."""

    page_size: int
    groups: tuple[PageGroup, ...]
    page_bytes: tuple[int, ...]
    """For each pool, on one rank."""

    @classmethod
    def of(
        cls, specs: Mapping[int, LayerSpec], layouts: Mapping[int, PoolLayout], page_size: int
    ) -> "Paging":
        kinds: dict[tuple[int, int], list[int]] = {}
        for layer, spec in specs.items():
            size = STATE_PAGE_SIZE if spec.kind is LayerKind.RECURRENT else page_size
            kinds.setdefault((size, spec.window or 0), []).append(layer)
        groups = []
        pools: list[list[Counter[Shelf]]] = []
        for (size, window), layers in sorted(kinds.items()):
            shelves = Counter((specs[layer].role, layouts[layer]) for layer in layers)
            pool = next((at for at, others in enumerate(pools) if _pair_up([*others, shelves])), len(pools))
            if pool == len(pools):
                pools.append([])
            pools[pool].append(shelves)
            groups.append(PageGroup(size, window or None, pool, tuple(layers)))
        return cls(page_size, tuple(groups), tuple(_bytes(reduce(or_, pool)) for pool in pools))

    @property
    def has_states(self) -> bool:
        return self.groups[-1].holds_states

    def by_pool(self, pages: Sequence[int]) -> list[int]:
        """Sums a number of pages for each group."""
        sums = [0] * len(self.page_bytes)
        for group, count in zip(self.groups, pages, strict=True):
            sums[group.pool] += count
        return sums

    def bytes_of(self, pool_sizes: Sequence[int]) -> int:
        return sum(pages * size for pages, size in zip(pool_sizes, self.page_bytes, strict=True))

    def pages_for(self, length: int) -> list[int]:
        """What one sequence needs of each pool, to reach that length."""
        return self.by_pool([group.most_pages(length) for group in self.groups])


def _pair_up(groups: Sequence[Counter[Shelf]]) -> bool:
    return min(map(_bytes, groups)) >= MIN_FILL * _bytes(reduce(or_, groups))


def _bytes(shelves: Counter[Shelf]) -> int:
    return sum(count * layout.page_bytes for (_, layout), count in shelves.items())
