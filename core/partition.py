"""Helix deals a request's pages out in turn: page b lives on rank b mod cp.

The allocator knows nothing of it. Its pages are cp times as long, and each rank keeps its part of one
under the same number.
"""

from dataclasses import dataclass, replace

import numpy as np

from fmha_serve.core.batch import NULL_PAGE, Batch, Ints, spread


@dataclass(frozen=True)
class Partition:
    """What one of the `ranks` that share a context holds of it."""

    ranks: int
    index: int

    def with_gaps(self, batch: Batch) -> Batch:
        """From the allocator's pages to real ones. The null page stands for those of other ranks, so
        their tokens are not written here, and read as zeros."""
        page_size = batch.page_size // self.ranks
        requests, numbers = spread(-(-batch.kv_lens // page_size))
        rounds, owners = np.divmod(numbers, self.ranks)
        page_ids = batch.page_ids[batch.page_starts[requests] + rounds]
        return replace(
            batch, page_size=page_size, page_ids=np.where(owners == self.index, page_ids, NULL_PAGE)
        )

    def own_keys(self, batch: Batch) -> Batch:
        """From a batch of real pages, to one of this rank's keys alone, with a bound for each token.

        A request with no key here is given one of the null page, which no token sees.
        """
        counts = self._own_among(batch.kv_lens, batch.page_size)
        kv_lens = np.maximum(counts, 1)
        requests, rounds = spread(-(-kv_lens // batch.page_size))
        places = batch.page_starts[requests] + rounds * self.ranks + self.index
        return replace(
            batch,
            kv_lens=kv_lens,
            page_ids=np.where(counts[requests] > 0, batch.page_ids.take(places, mode="clip"), NULL_PAGE),
            kv_bounds=self._own_among(batch.positions + 1, batch.page_size),
        )

    def _own_among(self, lengths: Ints, page_size: int) -> Ints:
        """How many of a request's first keys are here, for each of these numbers of them."""
        rounds, rest = np.divmod(lengths, self.ranks * page_size)
        own: Ints = rounds * page_size + (rest - self.index * page_size).clip(0, page_size)
        return own
