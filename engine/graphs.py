"""Captures a pass as a CUDA graph, or as several with the calls that no graph can hold between them."""

from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from functools import partial
from operator import methodcaller
from types import SimpleNamespace
from typing import Any, Protocol

import torch

from fmha_serve.selector.attention import Outside

Replay = Callable[[], torch.Tensor]


class Launch(Protocol):
    def __call__(self, outside: Outside | None = None) -> torch.Tensor:
        """Launches a pass. The calls that no graph can hold go to `outside`, if it is given."""


class Recorder(Protocol):
    def __call__(self, launch: Launch, *, is_warm: bool) -> Replay:
        """Turns launches into their replay. `is_warm` says that all of their kernels have run before."""


def cuda_recorder() -> Recorder:
    """Its graphs share one memory pool, so a replay's output lasts only until the next replay."""
    pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    # Not `torch.cuda.graph`, which waits for the device and empties both allocators for each graph.
    def record(launch: Launch, *, is_warm: bool) -> Replay:
        graphs: list[torch.cuda.CUDAGraph] = []
        pieces: list[Callable[[], object]] = []

        def begin_graph() -> None:
            graphs.append(torch.cuda.CUDAGraph())
            pieces.append(partial(methodcaller("replay"), graphs[-1]))
            graphs[-1].capture_begin(pool, capture_error_mode="thread_local")

        def between_graphs(call: Callable[..., None], *arguments: Any) -> None:
            graphs[-1].capture_end()
            try:
                pieces.append(partial(call, *map(_borrowed, arguments)))
            finally:
                begin_graph()

        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            if not is_warm:
                launch()  # a capture is no place to load a kernel, or to make this stream's cuBLAS workspace
            begin_graph()
            try:
                output = launch(between_graphs)
            finally:
                graphs[-1].capture_end()
        torch.cuda.current_stream().wait_stream(stream)

        def replay() -> torch.Tensor:
            for piece in pieces:
                piece()
            return output

        return replay

    return record


def _borrowed(value: Any) -> Any:
    """The same, with views that do not own their memory in place of its tensors.

    The graphs' pool keeps that memory. If it were owned too, no later layer or graph could use it again.
    """
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{each.name: _borrowed(getattr(value, each.name)) for each in fields(value)})
    if not isinstance(value, torch.Tensor) or not value.numel():
        return value
    storage = value.untyped_storage()
    interface = {
        "shape": (storage.nbytes(),),
        "typestr": "|u1",
        "data": (storage.data_ptr(), False),
        "version": 2,
    }
    memory = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=value.device)
    return value.new_empty(0).set_(
        memory.untyped_storage(), value.storage_offset(), value.shape, value.stride()
    )
