"""A model's forward passes over batches: replayed from a graph where a captured shape fits, else eager."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from fmha_serve.core.batch import NULL_PAGE, Batch
from fmha_serve.core.case import Phase
from fmha_serve.core.tensors import upload
from fmha_serve.engine.graphs import Recorder, Replay
from fmha_serve.engine.parallel.lockstep import agree_on_pass
from fmha_serve.engine.parallel.peers import Peers
from fmha_serve.engine.request import Request
from fmha_serve.engine.transfer import TokenTable
from fmha_serve.selector.attention import Outside, RoutedAttention

Indices = NDArray[np.int64]
Forward = Callable[[torch.Tensor, torch.Tensor, RoutedAttention, torch.Tensor | None], torch.Tensor]
"""Takes tokens, positions, the planned attention and the rows to give, or None for all."""

Shapes = Mapping[tuple[Phase, ...], Sequence[int]]
"""For the phases of a step, the numbers of token rows that it may be padded to, in rising order."""


class Group(NamedTuple):
    """Requests in one phase: their batches, before it is known whether, and how far, they are padded."""

    phase: Phase
    query_lens: list[int]
    kv_lens: list[int]
    pages: Sequence[Sequence[Sequence[int]]]
    """Each request's, for each group of layers."""

    @classmethod
    def decoding(cls, requests: Sequence[Request], ahead: int = 0, query_len: int = 1) -> "Group":
        """The `query_len` tokens that end `ahead` of each request's newest."""
        return cls(
            Phase.DECODE if query_len == 1 else Phase.VERIFY,
            [query_len] * len(requests),
            [request.num_computed + ahead for request in requests],
            [request.lease.pages for request in requests],
        )


class Passes:
    def __init__(
        self, forward: Forward, attention: RoutedAttention, table: TokenTable, page_size: int, max_rows: int
    ) -> None:
        self._forward = forward
        self._attention = attention
        self._table = table
        self._page_size = page_size
        # Positions come first, since kernels are compiled for aligned addresses. Then sources, then rows.
        self._inputs = torch.zeros(3 * max_rows, dtype=torch.int64, device=table.tokens.device)
        self._shapes: Shapes = {}
        self._replays: dict[tuple[tuple[Phase, ...], int, bool], Replay] = {}
        self._peers: Peers | None = None
        self._lockstep: Peers | None = None

    def join(self, peers: Peers) -> None:
        self._peers, self._lockstep = peers, peers if peers.ranks.mapping.dp > 1 else None

    def run(self, groups: Sequence[Group], sources: Indices, rows: Indices | None = None) -> torch.Tensor:
        """Launches a pass over the tokens at `sources`. Gives the hidden states of `rows`, or of all.

        They last until the next pass of any model.
        """
        phases, num_tokens = tuple([group.phase for group in groups]), len(sources)
        if self._lockstep:
            agreed = agree_on_pass(self._lockstep, self._shapes, phases, num_tokens)
            assert agreed
            return self._run(phases, groups, sources, rows, agreed.padded)
        sizes = self._shapes.get(phases, ())
        padded = sizes[bisect_left(sizes, num_tokens)] if sizes and num_tokens <= sizes[-1] else None
        return self._run(phases, groups, sources, rows, padded)

    def keep_company(self) -> bool:
        """Under attention DP: joins the other ranks' next pass with stand-ins. False if none has one."""
        if not (agreed := self._lockstep and agree_on_pass(self._lockstep, self._shapes, (), 0)):
            return False
        groups = [self._stand_in(phase) for phase in agreed.phases]
        sources = np.zeros(sum(group.query_lens[0] for group in groups), np.int64)
        self._run(agreed.phases, groups, sources, None, agreed.padded)
        return True

    def _run(
        self,
        phases: tuple[Phase, ...],
        groups: Sequence[Group],
        sources: Indices,
        rows: Indices | None,
        padded: int | None,
    ) -> torch.Tensor:
        num_tokens = len(sources)
        batches = self._batches(groups, padded)
        shares = self._plan(batches, padded)

        size = padded or num_tokens
        inputs = np.zeros(2 * size + (0 if rows is None else len(rows)), np.int64)
        start = 0
        for batch in batches[:: len(self._attention.page_sizes)]:
            inputs[start : start + batch.num_tokens] = batch.positions
            start += batch.num_tokens
        inputs[size : size + num_tokens] = sources
        if rows is not None:
            inputs[2 * size :] = rows
        uploaded = upload(inputs, self._inputs)
        wanted = None if rows is None else uploaded[2 * size :]
        if padded is None:
            return self._launch(size, rows=wanted)
        hidden = self._replays[phases, size, shares]()
        return hidden[:num_tokens] if wanted is None else hidden.index_select(0, wanted)

    def capture(self, shapes: Shapes, record: Recorder) -> None:
        """The graphs hold the addresses of the pages, so the pool must be the final one."""
        self._inputs.zero_()
        if self._lockstep:
            self._lockstep.ranks.current.most_rows = None  # all ranks capture the same sizes
        warm_sizes: set[int] = set()
        warm_kinds: set[tuple[tuple[Phase, ...], bool]] = set()
        # The smaller graphs then fit in the memory of the largest.
        for size, phases in sorted(((n, each) for each in shapes for n in shapes[each]), reverse=True):
            groups = [self._stand_in(phase) for phase in phases]
            plain = self._batches(groups, size)
            # Reading shared pages once takes another launch, which steps with none should not pay for.
            sharing = [replace(each, shared_runs=()) if each.phase is phases[0] else each for each in plain]
            is_alone = size == groups[0].query_lens[0]
            may_share = self._attention.can_share and phases[0] is not Phase.PREFILL and not is_alone
            for batches in [plain, sharing] if may_share else [plain]:
                shares = self._plan(batches, size)
                is_warm = size in warm_sizes and (phases, shares) in warm_kinds
                self._replays[phases, size, shares] = record(partial(self._launch, size), is_warm=is_warm)
                warm_sizes.add(size)
                warm_kinds.add((phases, shares))
        self._shapes = shapes

    def _stand_in(self, phase: Phase) -> Group:
        length = 1 + self._table.draft_len if phase is Phase.VERIFY else 1
        pages = [[NULL_PAGE] * -(-length // self._page_size)] * (1 + max(self._attention.page_sizes))
        return Group(phase, [length], [length], [pages])

    def _batches(self, groups: Sequence[Group], padded: int | None) -> list[Batch]:
        """A step with no prefill is padded with requests, which every capturable library takes."""
        fills = padded and groups[-1].phase is not Phase.PREFILL
        num_requests = padded // groups[0].query_lens[0] if padded and fills else None
        return [
            Batch.of(phase, size, query_lens, kv_lens, [each[number] for each in pages], num_requests, number)
            for phase, query_lens, kv_lens, pages in groups
            for number, size in self._attention.page_sizes.items()
        ]

    def _plan(self, batches: Sequence[Batch], padded: int | None) -> bool:
        return self._attention.plan(batches, None if batches[0].graphed else padded)

    def _launch(
        self, size: int, outside: Outside | None = None, rows: torch.Tensor | None = None
    ) -> torch.Tensor:
        tokens = self._table.tokens.index_select(0, self._inputs[size : 2 * size])
        self._send_outside(outside)
        try:
            return self._forward(tokens, self._inputs[:size], self._attention, rows)
        finally:
            self._send_outside(None)

    def _send_outside(self, outside: Outside | None) -> None:
        self._attention.outside = outside
        if self._peers:
            self._peers.ranks.current.outside = outside
