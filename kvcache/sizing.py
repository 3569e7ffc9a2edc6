"""How memory is divided between pools, and what they then hold."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from operator import le

from fmha_serve.core.batch import BatchLimits
from fmha_serve.kvcache.allocator import WINDOWS_PER_CHECKPOINT
from fmha_serve.kvcache.groups import PageGroup, Paging

TYPICAL_LENGTH = 4096
"""Separate pools are sized so that sequences of this length fill them all at once."""

UNLIMITED = 2**48


def pool_sizes(
    paging: Paging,
    limits: BatchLimits,
    *,
    max_bytes: int = UNLIMITED,
    max_tokens: int = UNLIMITED,
    draft_len: int = 0,
    needs_context: bool = False,
) -> list[int]:
    """The pages of each pool. No group gets pages for more than `max_tokens`.

    One sequence of the longest context comes first, in half of the memory unless it `needs_context`.
    """
    page_size, typical = paging.page_size, min(TYPICAL_LENGTH, limits.max_seq_len)
    typical_pages = -(-typical // page_size)

    def share(group: PageGroup, scale: int) -> int:
        """Its pages beside `scale` pages of whole contexts."""
        in_proportion = scale * group.most_pages(typical, 1 + draft_len) // typical_pages
        running = limits.max_requests * group.most_pages(limits.max_seq_len, 1 + draft_len)
        if group.holds_states:
            return min(in_proportion, running)
        if not group.window:
            return scale
        chunk = -(-limits.max_tokens // page_size)
        return min(scale, min(in_proportion, running + scale // WINDOWS_PER_CHECKPOINT) + chunk)

    def sizes(scale: int, context: int) -> list[int]:
        pages = []
        for group in paging.groups:
            wanted = max(share(group, scale), group.most_pages(context))
            pages.append(wanted if group.holds_states else min(wanted, max_tokens // page_size))
        return paging.by_pool(pages)

    first_bytes = max_bytes if needs_context else max_bytes // 2
    context = _largest(lambda n: paging.bytes_of(sizes(0, n)) <= first_bytes, limits.max_seq_len)
    if not context and paging.bytes_of(sizes(0, 1)) <= max_bytes:
        context = 1
    return sizes(_largest(lambda n: paging.bytes_of(sizes(n, context)) <= max_bytes, UNLIMITED), context)


def longest_context(paging: Paging, sizes: Sequence[int], max_seq_len: int) -> int:
    """The longest sequence that pools of these sizes hold, up to `max_seq_len`."""
    return _largest(lambda length: all(map(le, paging.pages_for(length), sizes)), max_seq_len)


def _largest(holds: Callable[[int], bool], most: int) -> int:
    """The last number from 1 to `most` for which it holds, or 0."""
    return bisect_left(range(1, most + 1), True, key=lambda number: not holds(number))
