"""Moves a step's inputs and results between host and device without making the host wait."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from fmha_serve.core.tensors import upload

_NUMPY_DTYPES = {torch.int64: np.int64, torch.float32: np.float32}


def to_device(values: ArrayLike, device: torch.device, dtype: torch.dtype = torch.int64) -> torch.Tensor:
    array = np.ascontiguousarray(values, _NUMPY_DTYPES[dtype])
    return upload(array, torch.empty(array.size, dtype=dtype, device=device))


class Download:
    """Tensors on their way to the host. Work that is launched later does not delay them."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        # With non_blocking, torch copies into pinned memory.
        self._copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        self._arrived = torch.cuda.current_stream().record_event() if tensors[0].is_cuda else None

    def wait(self) -> list[list[Any]]:
        if self._arrived is not None:
            self._arrived.synchronize()
        return [copy.tolist() for copy in self._copies]
