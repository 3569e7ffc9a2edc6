"""Captures CUDA graphs."""

from collections.abc import Callable
from typing import Protocol

import torch

Launch = Callable[[], torch.Tensor]


class Recorder(Protocol):
    def __call__(self, launch: Launch, *, is_warm: bool) -> Launch:
        """Turns launches into their replay. `is_warm` says that all of their kernels have run before."""


def cuda_recorder() -> Recorder:
    """Its graphs share one memory pool, so a replay's output lasts only until the next replay."""
    pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    # Not `torch.cuda.graph`, which waits for the device and empties both allocators for each graph.
    def record(launch: Launch, *, is_warm: bool) -> Launch:
        graph = torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            if not is_warm:
                launch()  # a capture is no place to load a kernel, or to make this stream's cuBLAS workspace
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                output = launch()
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(stream)

        def replay() -> torch.Tensor:
            graph.replay()
            return output

        return replay

    return record
