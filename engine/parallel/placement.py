"""Which replica takes a request, under attention data parallelism."""

from array import array
from collections import OrderedDict
from collections.abc import Iterator
from itertools import takewhile

BLOCK_TOKENS = 256
"""Prefixes are remembered in blocks of this many tokens."""

MAX_BLOCKS = 2**16
REQUEST_TOKENS = 256
"""What a request weighs beyond its prompt, for the output that it will add."""


class Placement:
    """Picks the replica whose open requests, plus what it would have to compute of this one, are least."""

    def __init__(self, num_replicas: int, *, reuses_prefixes: bool) -> None:
        self._loads = dict.fromkeys(range(num_replicas), 0)  # the one that was picked longest ago comes first
        self._remembers = reuses_prefixes and num_replicas > 1
        self._blocks: OrderedDict[tuple[int, int], None] = OrderedDict()  # a replica and a prefix's hash
        self._open: dict[int, tuple[int, int]] = {}

    def __contains__(self, request_id: int) -> bool:
        return request_id in self._open

    def __iter__(self) -> Iterator[int]:
        return iter(list(self._open))

    def place(self, request_id: int, prompt: "array[int]", cache_salt: str) -> int:
        prefixes = list(_prefix_hashes(prompt, cache_salt)) if self._remembers else []

        def cost(replica: int) -> int:
            seen = takewhile(lambda prefix: (replica, prefix) in self._blocks, prefixes)
            return self._loads[replica] - BLOCK_TOKENS * len(list(seen))

        replica, weight = min(self._loads, key=cost), len(prompt) + REQUEST_TOKENS
        self._loads[replica] = self._loads.pop(replica) + weight
        self._open[request_id] = replica, weight
        for prefix in reversed(prefixes):  # so that a prefix outlives what follows it
            self._blocks[replica, prefix] = None
            self._blocks.move_to_end((replica, prefix))
        while len(self._blocks) > MAX_BLOCKS:
            self._blocks.popitem(last=False)
        return replica

    def remove(self, request_id: int) -> None:
        replica, weight = self._open.pop(request_id)
        self._loads[replica] -= weight


def _prefix_hashes(prompt: "array[int]", cache_salt: str) -> Iterator[int]:
    """A collision costs only a cache miss."""
    prefix = hash(cache_salt)
    for end in range(BLOCK_TOKENS, len(prompt) + 1, BLOCK_TOKENS):
        prefix = hash((prefix, prompt[end - BLOCK_TOKENS : end].tobytes()))
        yield prefix
