"""Hands out each group's pages, shares those of equal prefixes, and takes back those behind a window."""

from array import array
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from typing import NamedTuple

from fmha_serve.core.batch import NULL_PAGE, STATE_PAGE_SIZE
from fmha_serve.kvcache.groups import PageGroup
from fmha_serve.kvcache.page_pool import PagePool

WINDOWS_PER_CHECKPOINT = 8
"""Of a sequence's past windows, one in this many stays cached, so a hit falls at most that far short."""


@dataclass(eq=False, slots=True)
class PageLease:
    """The pages that one sequence holds. A *boundary* is a number of whole pages from its start."""

    salt_digest: bytes
    lookahead: int = 0
    """A page's contents also depend on this many of the tokens after it, as an Eagle3 layer's do on one."""

    pages: "Sequence[array[int]]" = ()
    """For each group, in token order. The null page stands for those that a window has left behind."""

    room: int = 0
    """The tokens that its pages reach."""

    digests: list[bytes] = field(default_factory=list)
    """For each full page seen so far, a digest of the salt and of every token up to its end."""

    num_attached: int = 0
    """The boundary up to which its pages came from the prefix index."""

    num_indexed: int = 0
    """And that up to which they have been taken from it or offered to it."""

    publish_at: int = 0
    """`publish` has nothing to do until this many tokens are written."""

    num_passed: int = 0
    """The boundary at which its windows stand: it has given back what no later token sees."""

    likely_hits: tuple[int, ...] = ()
    """The boundaries at which a later sequence is likely to branch off."""


class _Member(NamedTuple):
    number: int
    group: PageGroup
    pool: PagePool
    sharers: int
    """The groups that draw on its pool, itself included. They grow in step."""


class PageAllocator:
    def __init__(
        self,
        pool_sizes: Sequence[int],
        page_size: int,
        groups: Sequence[PageGroup] = (),
        *,
        reuse: bool = True,
    ) -> None:
        """With no `groups` there is one, which keeps all tokens. A state is never reused."""
        self.page_size = page_size
        self.groups = groups or [PageGroup(page_size)]
        self.num_pages = pool_sizes[0]
        """Those of the first pool."""

        self.num_allocated_pages = 0
        """How many `reserve` has handed out so far."""

        self._pool_sizes = pool_sizes
        self._reuse = reuse and not any(group.holds_states for group in self.groups)
        self.clear()

    def clear(self) -> None:
        """Makes every page empty. No earlier lease may be used again."""
        self.pools = [PagePool(size) for size in self._pool_sizes]
        drawn_on = [group.pool for group in self.groups]
        self._members = [
            _Member(number, group, self.pools[group.pool], drawn_on.count(group.pool))
            for number, group in enumerate(self.groups)
        ]
        self._windowed = [member for member in self._members if member.group.window]

    @property
    def num_free_pages(self) -> int:
        """The share of `num_pages` that is free in the fullest pool, counting what it would evict."""
        return min([pool.num_free * self.num_pages // pool.num_pages for pool in self.pools])

    def lease(self, salt: str = "", lookahead: int = 0) -> PageLease:
        """An empty lease. Leases with different salts never share a page."""
        salt_digest = sha256(salt.encode(errors="surrogatepass")).digest()
        return PageLease(salt_digest, lookahead, [array("i") for _ in self.groups])

    def attach_prefix(self, lease: PageLease, tokens: Sequence[int]) -> int:
        """Gives an empty lease the longest cached prefix of `tokens`, and returns its length.

        The last token is never covered: its logits are needed.
        """
        if not self._reuse:
            return 0
        last = shared = (len(tokens) - 1) // self.page_size
        if self.groups[0].keeps_all_tokens:
            index = self.pools[0].page_of
            shared = next(
                (at for at in range(last) if (0, self._digest(lease, tokens, at)) not in index), last
            )
        hit = shared
        while (missing := self._missing_from_windows(lease, tokens, hit)) is not None:
            hit = missing
        for number, group, pool, _ in self._members:
            first, pages = _first_held(group, hit), lease.pages[number]
            pages.extend(array("i", [NULL_PAGE]) * first)
            pages.extend([pool.share((number, digest)) for digest in lease.digests[first:hit]])
        lease.num_attached = lease.num_indexed = lease.num_passed = hit
        lease.likely_hits = hit, shared, last
        lease.room = hit * self.page_size
        return lease.room

    def reserve(self, lease: PageLease, num_tokens: int) -> bool:
        """Grows the lease to reach `num_tokens` tokens, or changes nothing and gives False."""
        if num_tokens <= lease.room:
            return True
        if not self._has_room(lease, num_tokens):
            return False
        for number, group, pool, _ in self._members:
            pages = lease.pages[number]
            while len(pages) * group.page_size < num_tokens:
                pages.append(pool.take())
                self.num_allocated_pages += 1
        lease.room = -(-num_tokens // self.page_size) * self.page_size
        return True

    def reserve_up_to(self, lease: PageLease, num_tokens: int) -> int:
        """Grows the lease towards `num_tokens` tokens, and gives how many of them it reaches."""
        if not self.reserve(lease, num_tokens):
            lengths = range(1, num_tokens)
            self.reserve(lease, bisect_left(lengths, True, key=lambda n: not self._has_room(lease, n)))
        return min(num_tokens, lease.room)

    def slide_windows(self, lease: PageLease, position: int) -> bool:
        """Gives back the pages that no token sees from that position's page on. True if there were any.

        Their reads must have been launched. Most are the first to be evicted, or a long prompt would
        flush the cache on its way through.
        """
        if not self._windowed:
            return False
        boundary, gave_back = max(position // self.page_size, lease.num_passed), False
        for number, group, pool, _ in self._windowed:
            pages = lease.pages[number]
            for at in range(_first_held(group, lease.num_passed), _first_held(group, boundary)):
                pool.give_back([pages[at]], evict_first=not _is_worth_keeping(group, lease, at))
                pages[at], gave_back = NULL_PAGE, True
        lease.num_passed = boundary
        return gave_back

    def pages_to_come(self, horizons: Sequence[tuple[PageLease, int]], new_tokens: int = 1) -> list[int]:
        """What leases will take from each pool to reach these lengths, with `new_tokens` in a step."""
        totals = [0] * len(self.pools)
        for number, group, _, _ in self._members:
            size = group.page_size
            counts = [-(-horizon // size) - len(lease.pages[number]) for lease, horizon in horizons]
            if group.window:
                # A page that it passes makes up for a new one, unless others hold it too.
                most = group.most_pages(STATE_PAGE_SIZE, new_tokens)
                owned = (
                    len(lease.pages[number]) - max(lease.num_attached, _first_held(group, lease.num_passed))
                    for lease, _ in horizons
                )
                counts = [min(count, most - own) for count, own in zip(counts, owned, strict=True)]
            totals[group.pool] += sum([count for count in counts if count > 0])
        return totals

    def publish(self, lease: PageLease, tokens: Sequence[int], num_written: int) -> None:
        """Offers for reuse the full pages among the first `num_written` tokens, as far as `tokens` has them.

        Their writes must be launched before any read of whoever attaches them, or else `clear` called.
        """
        if not self._reuse:
            lease.publish_at = STATE_PAGE_SIZE
            return
        num_full = min(num_written, len(tokens) - lease.lookahead) // self.page_size
        while (at := lease.num_indexed) < num_full:
            digest = self._digest(lease, tokens, at)
            for number, _, pool, _ in self._members:
                if (page := lease.pages[number][at]) != NULL_PAGE:
                    pool.offer(page, (number, digest))
            lease.num_indexed += 1
        lease.publish_at = (at + 1) * self.page_size

    def release(self, lease: PageLease) -> None:
        """Empties the lease. It can be used again for the same tokens, as after a preemption."""
        # Last page first, so that a prefix outlives the pages that are useless without it.
        for number, group, pool, _ in reversed(self._members):
            pages = lease.pages[number]
            pool.give_back(reversed(pages[_first_held(group, lease.num_passed) :]))
            del pages[:]
        lease.room = lease.publish_at = lease.num_attached = lease.num_indexed = lease.num_passed = 0

    def _has_room(self, lease: PageLease, num_tokens: int) -> bool:
        for number, group, pool, sharers in self._members:
            if (-(-num_tokens // group.page_size) - len(lease.pages[number])) * sharers > pool.num_free:
                return False
        return True

    def _missing_from_windows(self, lease: PageLease, tokens: Sequence[int], boundary: int) -> int | None:
        """A page that a hit at this boundary needs and the index lacks. No hit beyond it is possible."""
        for number, group, pool, _ in self._windowed:
            for at in range(_first_held(group, boundary), boundary):
                if (number, self._digest(lease, tokens, at)) not in pool.page_of:
                    return at
        return None

    def _digest(self, lease: PageLease, tokens: Sequence[int], number: int) -> bytes:
        digests = lease.digests
        while len(digests) <= number:
            start = len(digests) * self.page_size
            page_tokens = array("i", tokens[start : start + self.page_size + lease.lookahead])
            before = digests[-1] if digests else lease.salt_digest
            digests.append(sha256(before + page_tokens.tobytes()).digest())
        return digests[number]


def _first_held(group: PageGroup, boundary: int) -> int:
    """The first page that the tokens from this boundary on see."""
    return max(0, boundary - group.pages_behind) if group.window else 0


def _is_worth_keeping(group: PageGroup, lease: PageLease, page_number: int) -> bool:
    """Whether a hit at a checkpoint needs it, or one at a likely boundary or the boundary before that."""
    to_checkpoint = -(page_number + 1) % (WINDOWS_PER_CHECKPOINT * max(1, group.pages_behind))
    return to_checkpoint < group.pages_behind or any(
        _first_held(group, hit - 1) <= page_number < hit for hit in lease.likely_hits
    )
