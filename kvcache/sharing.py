"""Finds the pages that several requests of a batch hold in common, so that a kernel can read them once."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from fmha_serve.core.batch import NULL_PAGE, Batch, Ints, SharedRun

MAX_LEVELS = 2
"""Runs that one request can be in: a system prompt, say, and a document that fewer requests share."""


@dataclass(frozen=True)
class SharingRule:
    """When reading once is worth a second launch and a merge."""

    min_requests: int
    min_run_tokens: int
    min_saved_tokens: int
    """Over the whole batch: the tokens that are no longer read."""


def with_shared_runs(batch: Batch, rule: SharingRule | None) -> Batch:
    """Adds the shared runs, if they are worth it. Each request's runs follow on from its first page."""
    if rule is None or int(batch.kv_lens.sum()) < rule.min_saved_tokens:
        return batch
    # Pages that take new tokens are never shared.
    full_pages = (batch.kv_lens - batch.query_lens) // batch.page_size
    min_pages = -(-rule.min_run_tokens // batch.page_size)
    runs = tuple(
        _runs(batch, full_pages, rule, min_pages, np.arange(batch.num_requests, dtype=np.int32), 0, 1)
    )
    saved = sum((len(run.requests) - 1) * (run.end_page - run.first_page) for run in runs) * batch.page_size
    return replace(batch, shared_runs=runs) if runs and saved >= rule.min_saved_tokens else batch


def _runs(
    batch: Batch,
    full_pages: Ints,
    rule: SharingRule,
    min_pages: int,
    requests: Ints,
    first_page: int,
    level: int,
) -> Iterator[SharedRun]:
    """Groups requests by the last page of the shortest run worth having, then sees how far each agrees."""
    probe_page = first_page + min_pages - 1
    requests = requests[full_pages[requests] > probe_page]
    probes = batch.page_ids[batch.page_starts[requests] + probe_page]
    ordered = np.sort(probes)  # most steps share nothing, and end with this
    later = ordered[rule.min_requests - 1 :]
    for page in sorted(set(later[later == ordered[: len(later)]].tolist()) - {NULL_PAGE}):
        group = requests[probes == page]
        numbers = np.arange(first_page, full_pages[group].min())
        table = batch.page_ids[batch.page_starts[group, None] + numbers]
        agreed = np.append((table == table[0]).all(axis=0), False)
        end_page = first_page + int(agreed.argmin())
        if end_page > probe_page:
            yield SharedRun(group, first_page, end_page)
            if level < MAX_LEVELS:
                yield from _runs(batch, full_pages, rule, min_pages, group, end_page, level + 1)
