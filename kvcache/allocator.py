"""Hands out pages, shares those of equal prefixes, and evicts the least recently used."""

from array import array
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from hashlib import sha256

from fmha_serve.core.batch import NULL_PAGE


@dataclass(eq=False)
class PageLease:
    """The pages that one sequence holds, in token order."""

    salt_digest: bytes
    lookahead: int = 0
    """A page's contents also depend on this many of the tokens after it, as an Eagle3 layer's do on one."""

    pages: "array[int]" = field(default_factory=lambda: array("i"))
    digests: list[bytes] = field(default_factory=list)
    """For each full page seen so far, a digest of the salt and of every token up to its end."""

    num_indexed: int = 0
    """How many of its first pages have been taken from, or offered to, the prefix index."""


class PageAllocator:
    def __init__(self, num_pages: int, page_size: int, *, reuse: bool = True) -> None:
        self.num_pages = num_pages
        self.page_size = page_size
        self.num_allocated_pages = 0
        """How many `reserve` has handed out so far."""

        self._reuse = reuse
        self.clear()

    def clear(self) -> None:
        """Makes every page empty. No earlier lease may be used again."""
        self._empty = list(range(NULL_PAGE + self.num_pages, NULL_PAGE, -1))
        self._holders = [0] * (self.num_pages + 1)
        self._page_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}
        self._evictable: OrderedDict[int, None] = OrderedDict()  # indexed, held by nobody, oldest first

    @property
    def num_free_pages(self) -> int:
        """Pages that `reserve` can hand out, counting those that it would evict."""
        return len(self._empty) + len(self._evictable)

    def lease(self, salt: str = "", lookahead: int = 0) -> PageLease:
        """An empty lease. Leases with different salts never share a page."""
        return PageLease(sha256(salt.encode(errors="surrogatepass")).digest(), lookahead)

    def attach_prefix(self, lease: PageLease, tokens: Sequence[int]) -> int:
        """Appends the indexed pages that continue `tokens`, and gives the tokens now covered.

        The lease must be empty, or hold only full pages that `publish` has seen. The last token
        is never covered: its logits are needed.
        """
        if self._reuse and lease.num_indexed == len(lease.pages):
            for number in range(lease.num_indexed, (len(tokens) - 1) // self.page_size):
                page = self._page_of.get(self._digest(lease, tokens, number))
                if page is None:
                    break
                self._evictable.pop(page, None)
                self._holders[page] += 1
                lease.pages.append(page)
                lease.num_indexed += 1
        return lease.num_indexed * self.page_size

    def reserve(self, lease: PageLease, num_tokens: int) -> bool:
        """Grows the lease to hold `num_tokens` tokens, or changes nothing and gives False."""
        missing = -(-num_tokens // self.page_size) - len(lease.pages)
        if missing > self.num_free_pages:
            return False
        for _ in range(missing):
            page = self._empty.pop() if self._empty else self._evict()
            self._holders[page] = 1
            lease.pages.append(page)
            self.num_allocated_pages += 1
        return True

    def publish(self, lease: PageLease, tokens: Sequence[int], num_written: int) -> None:
        """Offers for reuse the full pages among the first `num_written` tokens, as far as `tokens` has them.

        Their writes must be launched before any read of whoever attaches them, or else `clear` called.
        """
        num_full = min(num_written, len(tokens) - lease.lookahead) // self.page_size
        while self._reuse and lease.num_indexed < num_full:
            digest, page = self._digest(lease, tokens, lease.num_indexed), lease.pages[lease.num_indexed]
            if self._page_of.setdefault(digest, page) == page:
                self._digest_of[page] = digest
            lease.num_indexed += 1

    def release(self, lease: PageLease) -> None:
        """Empties the lease. It can be used again for the same tokens, as after a preemption."""
        # Last page first, so that a prefix outlives the pages that are useless without it.
        for page in reversed(lease.pages):
            self._holders[page] -= 1
            if self._holders[page] > 0:
                continue
            if page in self._digest_of:
                self._evictable[page] = None
            else:
                self._empty.append(page)
        del lease.pages[:]
        lease.num_indexed = 0

    def _evict(self) -> int:
        page, _ = self._evictable.popitem(last=False)
        del self._page_of[self._digest_of.pop(page)]
        return page

    def _digest(self, lease: PageLease, tokens: Sequence[int], number: int) -> bytes:
        if number == len(lease.digests):
            before = lease.digests[-1] if lease.digests else lease.salt_digest
            start = number * self.page_size
            page_tokens = array("i", tokens[start : start + self.page_size + lease.lookahead])
            lease.digests.append(sha256(before + page_tokens.tobytes()).digest())
        return lease.digests[number]
