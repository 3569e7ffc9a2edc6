"""A batch as tables of work for the kernels, so that a CUDA graph can replay them for any batch.

The first row of a table holds the number of the others. Each of those is about one request: its first row
in the step, its new tokens, its page, its cached tokens, and a place.
"""

import numpy as np

from fmha_serve.core.batch import Batch, Ints, spread, starts_of

FIELDS = 5


def request_table(batch: Batch, chunk: int) -> Ints:
    """A row for each request, whose place is the number of its first chunk.

    The longest come first, since a request's chunks follow one another and the short can fill the gaps.
    """
    longest_first = np.argsort(-batch.query_lens, kind="stable")
    first_chunks = starts_of(-(-batch.query_lens // chunk))
    return _table(batch, longest_first.astype(np.int32), first_chunks[longest_first])


def chunk_table(batch: Batch, chunk: int) -> Ints:
    """A row for each chunk, whose place is its first token among its request's new ones."""
    requests, numbers = spread(-(-batch.query_lens // chunk))
    return _table(batch, requests, numbers * chunk)


def _table(batch: Batch, requests: Ints, places: Ints) -> Ints:
    first_rows = batch.query_starts[:-1] + (batch.padded_step.first_row if batch.padded_step else 0)
    columns = np.stack([first_rows, batch.query_lens, batch.page_ids, batch.kv_lens - batch.query_lens], 1)
    table = np.empty((1 + len(requests), FIELDS), np.int32)
    table[0], table[1:, :-1], table[1:, -1] = len(requests), columns[requests], places
    return table
