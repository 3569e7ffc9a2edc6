"""The requests of one attention call, as host arrays. A kernel uploads what it needs in `plan`."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fmha_serve.core.case import AttentionCase, Phase

Ints = NDArray[np.int32]

NULL_PAGE = 0
"""A page that is never handed out or written. Padding reads it, and it stands for what a window has left."""

STATE_PAGE_SIZE = 2**30
"""The page size of a recurrent layer's batches: one page, the state, stands for all of a request's tokens."""

NO_SLOT = -1
"""The slot of a padding token, which the write path skips."""


def starts_of(lengths: NDArray[np.integer]) -> Ints:
    """Where each run begins when runs of these lengths lie end to end, and then the total."""
    starts = np.zeros(len(lengths) + 1, np.int32)
    np.cumsum(lengths, out=starts[1:])
    return starts


def spread(lengths: NDArray[np.integer]) -> tuple[Ints, Ints]:
    """For each element of runs that lie end to end: its run, and its place in that run."""
    owners = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
    return owners, np.arange(len(owners), dtype=np.int32) - starts_of(lengths)[owners]


@dataclass(frozen=True)
class BatchLimits:
    """The largest batch that a deployment can form. Kernels size their buffers from it."""

    max_requests: int
    max_tokens: int
    max_seq_len: int

    def tokens_in(self, case: AttentionCase) -> int:
        """The most query tokens in one batch of this case."""
        return self.max_tokens if case.phase is Phase.PREFILL else self.max_requests * case.query_len

    def max_rows(self, case: AttentionCase) -> int:
        """The most rows in a step. A graph pads it, and may so give it more than any real one has."""
        return self.max_tokens + self.max_requests * case.query_len

    def max_pages(self, page_size: int) -> int:
        """The most page ids in one batch. Shared pages count once for each request."""
        return self.max_requests * -(-self.max_seq_len // page_size)


@dataclass(frozen=True, eq=False)
class SharedRun:
    """These requests hold the same pages from `first_page` up to `end_page`, counted within a request."""

    requests: Ints
    first_page: int
    end_page: int


class PaddedStep(NamedTuple):
    num_rows: int
    first_row: int
    """Where this batch's tokens begin."""


@dataclass(frozen=True, eq=False)
class Batch:
    """Requests in one phase. Their query tokens lie end to end and are the last of their keys."""

    phase: Phase
    page_size: int
    query_lens: Ints
    kv_lens: Ints
    """Keys per request, the new tokens included."""

    page_ids: Ints
    """The pages of every request, end to end: just those that `kv_lens` reaches."""

    graphed: bool = False
    """A CUDA graph captures or replays this call. Its launches may depend on the number of
    requests alone, and what they read must stay at fixed addresses."""

    shared_runs: tuple[SharedRun, ...] | None = None
    """Pages that a kernel may read once for several requests. Launches may also depend on whether this
    is None, so there is a second graph for steps that have any."""

    padded_step: PaddedStep | None = None
    """Set, with `graphed`, where a graph serves steps of any make-up. The kernel is then given all of the
    step's rows, and its launches may depend on their number alone."""

    kv_bounds: Ints | None = None
    """For each query token, how many of its request's first keys it sees, in place of the causal rule.
    Zero gives a zero output, and there may then be fewer keys than queries.
    Only MLA decode and verify take it."""

    group: int = 0
    """The group of layers whose pages these are."""

    num_fillers: int = 0
    """So many of its last requests are padding."""

    @classmethod
    def of(
        cls,
        phase: Phase,
        page_size: int,
        query_lens: Sequence[int],
        kv_lens: Sequence[int],
        pages: Sequence[Sequence[int]],
        pad_to: int | None = None,
        group: int = 0,
    ) -> "Batch":
        """Builds a batch. With `pad_to` it is graphed, and filled to that many requests."""
        padding = 0 if pad_to is None else pad_to - len(pages)
        filler = [query_lens[0] if query_lens else 1] * padding
        page_ids = array("i")
        for ids, length in zip(pages, kv_lens, strict=True):
            page_ids.extend(ids[: -(-length // page_size)])
        page_ids.extend([NULL_PAGE] * sum(-(-length // page_size) for length in filler))
        return cls(
            phase,
            page_size,
            np.array([*query_lens, *filler], np.int32),
            np.array([*kv_lens, *filler], np.int32),
            np.frombuffer(page_ids, np.int32),
            graphed=pad_to is not None,
            group=group,
            num_fillers=padding,
        )

    def without_fillers(self) -> "Batch":
        """The same requests, for a kernel that runs outside the graph."""
        if not self.graphed:
            return self
        count = self.num_requests - self.num_fillers
        return replace(
            self,
            query_lens=self.query_lens[:count],
            kv_lens=self.kv_lens[:count],
            page_ids=self.page_ids[: self.page_starts[count]],
            graphed=False,
            num_fillers=0,
        )

    @property
    def num_requests(self) -> int:
        return len(self.kv_lens)

    @cached_property
    def num_tokens(self) -> int:
        return int(self.query_starts[-1])

    @cached_property
    def query_starts(self) -> Ints:
        return starts_of(self.query_lens)

    @cached_property
    def page_counts(self) -> Ints:
        return -(-self.kv_lens // self.page_size)

    @cached_property
    def page_starts(self) -> Ints:
        return starts_of(self.page_counts)

    @cached_property
    def positions(self) -> Ints:
        """The position of each query token in its request."""
        requests, offsets = spread(self.query_lens)
        return (self.kv_lens - self.query_lens)[requests] + offsets

    @cached_property
    def slots(self) -> NDArray[np.int64]:
        """Where each query token's key and value go: page * page size + place in the page."""
        page_numbers, places = np.divmod(self.positions, self.page_size)
        pages = self.page_ids[np.repeat(self.page_starts[:-1], self.query_lens) + page_numbers]
        return np.where(pages == NULL_PAGE, NO_SLOT, pages.astype(np.int64) * self.page_size + places)

    def page_table(self, width: int) -> Ints:
        """The pages as a [requests, width] table, filled with the null page."""
        table = np.full((self.num_requests, width), NULL_PAGE, np.int32)
        table[np.arange(width) < self.page_counts[:, None]] = self.page_ids
        return table
