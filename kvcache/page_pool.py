"""The page numbers of one pool: who holds each, what it can be found by, and which to evict next."""

from collections import OrderedDict
from collections.abc import Iterable

from fmha_serve.core.batch import NULL_PAGE

Key = tuple[int, bytes]
"""A group's number, and the digest of all that a page's contents depend on."""


class PagePool:
    def __init__(self, num_pages: int) -> None:
        self.num_pages = num_pages
        self.num_free = num_pages
        """Pages that `take` can hand out, counting those that it would evict."""

        self.page_of: dict[Key, int] = {}
        self._key_of: dict[int, Key] = {}
        self._empty = list(range(NULL_PAGE + num_pages, NULL_PAGE, -1))
        self._holders = [0] * (num_pages + 1)
        self._evictable: OrderedDict[int, None] = OrderedDict()  # indexed, held by nobody, next to go first

    def take(self) -> int:
        if self._empty:
            page = self._empty.pop()
        else:
            page, _ = self._evictable.popitem(last=False)
            del self.page_of[self._key_of.pop(page)]
        self._holders[page] = 1
        self.num_free -= 1
        return page

    def offer(self, page: int, key: Key) -> None:
        self._key_of[page] = key
        self._index(page)

    def share(self, key: Key) -> int:
        page = self.page_of[key]
        if not self._holders[page]:
            del self._evictable[page]
            self.num_free -= 1
        self._holders[page] += 1
        return page

    def give_back(self, pages: Iterable[int], *, evict_first: bool = False) -> None:
        for page in pages:
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            self.num_free += 1
            if page not in self._key_of or not self._index(page):
                self._forget(page)
                continue
            self._evictable[page] = None
            if evict_first:
                self._evictable.move_to_end(page, last=False)

    def _index(self, page: int) -> bool:
        """Has its key find a page, unless that finds another which somebody holds.

        An idle copy gives way: it would be evicted first, and cut off all the pages that follow it.
        """
        key = self._key_of[page]
        if (other := self.page_of.setdefault(key, page)) in self._evictable:
            del self._evictable[other]
            self._forget(other)
            self.page_of[key] = page
        return self.page_of[key] == page

    def _forget(self, page: int) -> None:
        self._key_of.pop(page, None)
        self._empty.append(page)
