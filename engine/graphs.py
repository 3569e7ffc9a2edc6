"""Decode steps as CUDA graphs: a few batch sizes, to which every other size is padded."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from fmha_serve.core.batch import Batch
from fmha_serve.core.case import Phase
from fmha_serve.core.tensors import upload
from fmha_serve.selector.attention import RoutedAttention

Forward = Callable[[], torch.Tensor]
Recorder = Callable[[Forward], Forward]
"""Turns a forward pass into its replay."""


def cuda_recorder() -> Recorder:
    """Its graphs share one memory pool, so a replay's output lasts only until the next replay."""
    pool = torch.cuda.graph_pool_handle()

    def record(forward: Forward) -> Forward:
        forward()  # kernels cannot be compiled or loaded during a capture
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
            output = forward()

        def replay() -> torch.Tensor:
            graph.replay()
            return output

        return replay

    return record


class DecodeGraphs:
    def __init__(
        self,
        decode: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
        attention: RoutedAttention,
        sizes: Sequence[int],
        page_size: int,
        device: torch.device,
        record: Recorder,
    ) -> None:
        """`decode` takes seats and positions, and gives hidden states. `sizes` rise."""
        self._sizes = sizes
        self._seats = torch.zeros(self._sizes[-1], dtype=torch.int64, device=device)
        self._positions = torch.zeros(self._sizes[-1], dtype=torch.int32, device=device)
        self._replays = {}
        for size in reversed(self._sizes):  # the smaller ones then fit in the memory of the largest
            padding = Batch.of(Phase.DECODE, page_size, [], [], [], pad_to=size)
            forward = partial(decode, self._seats[:size], self._positions[:size])
            # Reading shared pages once takes another launch, which steps with none should not pay for.
            sharing = [replace(padding, shared_runs=())] if attention.can_share and size > 1 else []
            for batch in (padding, *sharing):
                shares = attention.plan([batch])
                self._replays[size, shares] = record(forward)

    def size_for(self, num_requests: int) -> int | None:
        """The size to pad to, or None if no graph is large enough."""
        place = bisect_left(self._sizes, num_requests)
        return self._sizes[place] if place < len(self._sizes) else None

    def replay(self, batch: Batch, seats: Sequence[int], shares: bool) -> tuple[torch.Tensor, torch.Tensor]:
        """Runs a padded batch that has been planned. Gives its real rows' hidden states and seats."""
        # Padding rows read whichever seats were there before, and nobody reads their results.
        device_seats = upload(np.array(seats, np.int64), self._seats)
        upload(batch.positions, self._positions)
        return self._replays[batch.num_requests, shares]()[: len(seats)], device_seats
