"""A pipeline stage's part of a KV cache. No torch."""

from collections import Counter
from collections.abc import Container
from copy import copy
from dataclasses import replace

from fmha_serve.kvcache.groups import Shelf
from fmha_serve.kvcache.layout import PoolLayout
from fmha_serve.kvcache.manager import KVCacheManager


def stage_cache(cache: KVCacheManager, whole: list[KVCacheManager], layers: Container[int]) -> KVCacheManager:
    """It keeps the groups and pools of the `whole` model's caches, so that every stage schedules alike."""
    part = copy(cache)
    part.layers = [layer for layer in cache.layers if layer.index in layers]
    routes = (
        replace(each, layers=tuple(n for n in each.layers if n in layers)) for each in cache.routes.routes
    )
    part.routes = replace(cache.routes, routes=tuple(route for route in routes if route.layers))

    shelf_of = {
        layer: (route.case.layer.role, PoolLayout.of(route))
        for each in whole
        for route in each.routes.routes
        for layer in route.layers
    }
    pools: list[Counter[Shelf]] = [Counter() for _ in cache.paging.page_bytes]
    for group in cache.paging.groups:
        pools[group.pool] |= Counter(shelf_of[layer] for layer in group.layers if layer in layers)
    page_bytes = (sum(count * layout.page_bytes for (_, layout), count in pool.items()) for pool in pools)
    part.paging = replace(cache.paging, page_bytes=tuple(page_bytes))
    return part
