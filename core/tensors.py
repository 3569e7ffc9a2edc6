"""Where the shared nouns meet torch. Modules that `check` loads must not import this one."""

from typing import Any

import torch
from numpy.typing import NDArray

from fmha_serve.core.case import Dtype

TORCH_DTYPES = {
    Dtype.BF16: torch.bfloat16,
    Dtype.FP16: torch.float16,
    Dtype.FP32: torch.float32,
    Dtype.FP8: torch.float8_e4m3fn,
    Dtype.NVFP4: torch.uint8,  # two values to a byte
}


def upload(values: NDArray[Any], buffer: torch.Tensor) -> torch.Tensor:
    """Copies `values` to the start of a flat buffer without waiting, and gives that part back."""
    source = torch.from_numpy(values)
    if buffer.is_cuda:
        # torch reuses a pinned block only once the copy from it has ended.
        source = source.pin_memory()
    return buffer[: values.size].view(values.shape).copy_(source, non_blocking=True)


def on_device(values: NDArray[Any], device: str) -> torch.Tensor:
    """A new tensor, filled without waiting. A graph cannot read it."""
    return upload(values, torch.empty(values.size, dtype=torch.from_numpy(values).dtype, device=device))
