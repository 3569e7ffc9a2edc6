"""Drafts by lookup: what followed the request's last few tokens when they occurred before. No model."""

from array import array
from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np

from fmha_serve.engine.request import Request
from fmha_serve.engine.scheduler import Step
from fmha_serve.engine.speculation.drafter import Drafts, Inputs


class NGramIndex:
    """Of one growing sequence. A step costs time for its new tokens alone."""

    def __init__(self, tokens: "array[int]", max_size: int) -> None:
        self._tokens = tokens
        self._max_size = max_size
        # By hash, which takes less memory than a tuple. A collision gives only a poor draft.
        self._latest_ends: dict[int, int] = {}
        self._num_indexed = 0
        self._distance = 0  # how far back the last draft was copied from

    def catch_up(self, end: int) -> None:
        """Indexes the n-grams that end by `end`, and that a token follows."""
        tokens, end = self._tokens, min(end, len(self._tokens) - 1)
        if end <= self._num_indexed:
            return
        for size in range(1, min(self._max_size, end) + 1):
            first_end = max(self._num_indexed + 1, size)
            columns = [tokens[first_end - back : end + 1 - back] for back in range(size, 0, -1)]
            hashes = map(hash, zip(*columns, strict=True))
            self._latest_ends.update(zip(hashes, range(first_end, end + 1), strict=True))
        self._num_indexed = end

    def draft(self, length: int) -> list[int]:
        """`length` tokens, or none if even the last token is new."""
        self.catch_up(len(self._tokens))
        self._distance = self._distance if self._still_copies() else self._longest_match()
        if not self._distance:
            return []
        start = len(self._tokens) - self._distance
        period = self._tokens[start : start + length].tolist()
        return (period * -(-length // len(period)))[:length]  # a copy that reaches the end copies itself

    def _still_copies(self) -> bool:
        """A passage that is being copied is a better guide than the latest place with the same n-gram."""
        tokens, distance, size = self._tokens, self._distance, self._max_size
        return distance > 0 and tokens[-distance - size : -distance] == tokens[-size:]

    def _longest_match(self) -> int:
        for size in range(self._max_size, 0, -1):
            if end := self._latest_ends.get(hash(tuple(self._tokens[-size:]))):
                return len(self._tokens) - end
        return 0


class NGram:
    capturable = True
    passes = None
    target_forward = None

    def __init__(self, draft_len: int, max_size: int) -> None:
        self._draft_len = draft_len
        self._max_size = max_size
        self._indices: WeakKeyDictionary[Request, NGramIndex] = WeakKeyDictionary()

    def propose(self, requests: Sequence[Request]) -> Drafts | None:
        drafts = [self._index(request).draft(self._draft_len) for request in requests]
        if not any(drafts):
            return None
        filler = [0] * self._draft_len
        return Drafts(np.array([draft or filler for draft in drafts], np.int64), lambda: drafts)

    def follow(self, step: Step, inputs: Inputs) -> None:
        for request, _, end in step.chunks:  # while the device computes them
            self._index(request).catch_up(end)

    def _index(self, request: Request) -> NGramIndex:
        if request not in self._indices:
            self._indices[request] = NGramIndex(request.tokens, self._max_size)
        return self._indices[request]
