"""Divides a prefill's keys among dense calls, so that no call expands more than a given number."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fmha_serve.backends.latent.primitives import Ragged
from fmha_serve.core.batch import Batch, Ints, spread, starts_of


class Chunk(NamedTuple):
    ragged: Ragged
    tokens: slice
    """Its queries among the batch's."""

    slots: Ints
    """Where its keys lie in the cache."""


def chunks_of(batch: Batch, max_keys: int) -> Iterator[Chunk]:
    """The first is causal, with the new tokens and as much before them as fits. Most batches need no other.

    What is left of the prefixes lies end to end, and is cut into chunks in which queries see every key.
    """
    cached = batch.kv_lens - batch.query_lens
    left = cached - _within(cached, 0, max_keys - batch.num_tokens)
    yield _chunk(batch, slice(0, batch.num_requests), left, batch.kv_lens - left, causal=True)
    for start in range(0, int(left.sum()), max_keys):
        counts = _within(left, start, start + max_keys)
        first, last = np.flatnonzero(counts)[[0, -1]]
        yield _chunk(batch, slice(first, last + 1), _within(left, 0, start), counts, causal=False)


def _within(lengths: Ints, start: int, stop: int) -> Ints:
    """How much of each run lies between these places, when the runs lie end to end."""
    return np.diff(starts_of(lengths).clip(start, stop))


def _chunk(batch: Batch, requests: slice, firsts: Ints, counts: Ints, *, causal: bool) -> Chunk:
    owners, offsets = spread(counts)
    page_numbers, places = np.divmod(firsts[owners] + offsets, batch.page_size)
    slots = batch.page_ids[batch.page_starts[owners] + page_numbers] * batch.page_size + places
    tokens = slice(*batch.query_starts[[requests.start, requests.stop]].tolist())
    return Chunk(Ragged(batch.query_lens[requests], counts[requests], causal), tokens, slots)
