"""How large a deployment's KV cache is, and what to tell its operator about it. No torch."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fmha_serve.core.batch import BatchLimits
from fmha_serve.core.errors import SetupError
from fmha_serve.core.routes import format_layers
from fmha_serve.engine.deployment import Deployment
from fmha_serve.kvcache.groups import PageGroup, Paging
from fmha_serve.kvcache.sizing import UNLIMITED, longest_context, pool_sizes

logger = logging.getLogger(__name__)

GIB = 2**30
CPU_CACHE_BYTES = GIB
CPU_CACHE_TOKENS = 2**16


def cache_size(deployment: Deployment, free_bytes: int | None) -> list[int]:
    """The pages of each pool, within every limit that applies. `free_bytes` is None on the CPU."""
    settings, paging = deployment.settings, deployment.cache.paging
    config = settings.kv_cache_config
    max_bytes, max_tokens = config.max_gpu_total_bytes or UNLIMITED, config.max_tokens or UNLIMITED
    if free_bytes is not None:
        max_bytes = min(max_bytes, int(free_bytes * config.free_gpu_memory_fraction))
    elif not config.max_gpu_total_bytes:
        fitting = min(CPU_CACHE_BYTES // max(1, deployment.bytes_per_token), CPU_CACHE_TOKENS)
        max_tokens = config.max_tokens or max(fitting, (settings.max_seq_len or 0) + paging.page_size - 1)
        if paging.has_states:
            max_bytes = paging.bytes_of(paging.pages_for(max_tokens)) + CPU_CACHE_BYTES
    return pool_sizes(
        paging,
        deployment.limits,
        max_bytes=max_bytes,
        max_tokens=max_tokens,
        draft_len=deployment.draft_len,
        needs_context=bool(settings.max_seq_len),
    )


def fit_limits(deployment: Deployment, sizes: Sequence[int]) -> BatchLimits:
    """Logs what pools of these sizes hold, and lowers the limits to that."""
    limits, paging = deployment.limits, deployment.cache.paging
    for pool, pages in enumerate(sizes):
        logger.info("The KV cache holds %s", _contents(paging, pool, pages))
    if paging.has_states:
        logger.info("Prefix reuse is off: a recurrent layer keeps no state for a prefix.")
        limits = replace(limits, max_requests=min(limits.max_requests, sizes[-1]))
    capacity = longest_context(paging, sizes, limits.max_seq_len)
    if capacity == limits.max_seq_len:
        return limits
    shortfall = f"The KV cache holds {capacity} tokens, fewer than max_seq_len ({limits.max_seq_len})."
    more = "kv_cache_config.max_tokens, max_gpu_total_bytes or free_gpu_memory_fraction, whichever limits it"
    if deployment.settings.max_seq_len:
        raise SetupError([f"{shortfall}\nFix: pass --max_seq_len {capacity}, or raise {more}."])
    logger.warning("%s Requests are limited to %d tokens. For more, raise %s.", shortfall, capacity, more)
    return replace(limits, max_seq_len=capacity)


def describe_costs(deployment: Deployment) -> Iterator[str]:
    """What a token and a sequence cost, in lines. In a pipeline, on the stage where they cost most."""
    stages = range(0, deployment.mapping.world_size, deployment.mapping.stage_size)
    deployment = max(map(deployment.on_rank, stages), key=lambda each: each.bytes_per_token)
    paging, context = deployment.cache.paging, deployment.limits.max_seq_len
    line = f"KV cache: {deployment.bytes_per_token:,} bytes per token per rank"
    if deployment.mapping.cp > 1:
        line += f", as Helix keeps one page in {deployment.mapping.cp} on each"
    if deployment.draft_cache:
        line += f", of which {deployment.draft_cache.bytes_per_token:,} in the draft's own cache"
    yield line
    if all(group.keeps_all_tokens for group in paging.groups):
        return
    for group in paging.groups:
        page_bytes = paging.page_bytes[group.pool]
        cost = f"{page_bytes // paging.page_size:,} bytes per token"
        if group.holds_states:
            cost = f"{page_bytes:,} bytes per sequence"
        elif group.window:
            cost += (
                f", up to {group.most_pages(context, 1 + deployment.draft_len) * page_bytes:,} per sequence"
            )
        yield f"    {_name(group)}: {cost}, in layers {format_layers(group.layers)}"
    yield f"    a sequence of {context:,} tokens: {paging.bytes_of(paging.pages_for(context)):,} bytes"


def _contents(paging: Paging, pool: int, pages: int) -> str:
    groups = [group for group in paging.groups if group.pool == pool]
    size = f"({pages * paging.page_bytes[pool] / GIB:.2f} GiB)"
    if groups[0].holds_states:
        return f"the recurrent states of {pages} sequences {size}, so no more run at once"
    tokens = f"{pages * paging.page_size} tokens {size}"
    return tokens if len(paging.groups) == 1 else f"{tokens} for {' and '.join(map(_name, groups))}"


def _name(group: PageGroup) -> str:
    if group.holds_states:
        return "recurrent states"
    return f"windows of {group.window}" if group.window else "whole contexts"
