"""Reads safetensors files onto a device: several threads, each with one small pinned buffer.

The library checks a file, but maps it to read it. Page faults are slow on network disks, and a mapped
checkpoint counts as the process's memory, so the bytes are read here.
"""

import json
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from fmha_serve.core.errors import ConfigError

THREADS = 8
CHUNK_BYTES = 4 * 2**20

FLOAT_DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
}
INTEGER_DTYPES = {"I32": torch.int32, "I64": torch.int64}
_DTYPES = FLOAT_DTYPES | INTEGER_DTYPES


@dataclass(frozen=True)
class Stored:
    path: Path
    start: int
    dtype: str
    """As safetensors spells it."""

    shape: tuple[int, ...]


def list_tensors(path: Path) -> dict[str, Stored]:
    try:
        with safe_open(path, "pt") as checked, path.open("rb") as file:
            names = checked.keys()
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            data_start = file.tell()
    except (SafetensorError, OSError) as error:
        raise _unreadable(path, error) from error
    entries = ((name, header[name]) for name in names)
    return {
        name: Stored(path, data_start + entry["data_offsets"][0], entry["dtype"], tuple(entry["shape"]))
        for name, entry in entries
    }


class TensorReader:
    def __init__(self, device: torch.device, on_read: Callable[[int], object] | None = None) -> None:
        """`on_read` is told the bytes of each tensor that has arrived."""
        self._buffers = torch.empty(THREADS, CHUNK_BYTES, dtype=torch.uint8, pin_memory=device.type == "cuda")
        self._threads = ThreadPoolExecutor(THREADS, "read-weights")  # they end when this object is freed
        self._on_read = on_read

    def read_into(self, target: torch.Tensor, stored: Stored) -> None:
        """`target` is contiguous, of any dtype, and complete on return."""
        dtype = _DTYPES[stored.dtype]
        chunks = list(enumerate(target.view(-1).split(CHUNK_BYTES // dtype.itemsize)))
        shares = [chunks[first::THREADS] for first in range(min(THREADS, len(chunks)))]
        list(self._threads.map(_read_chunks, [stored] * len(shares), shares, self._buffers))
        if self._on_read:
            self._on_read(target.numel() * dtype.itemsize)


@torch.inference_mode()  # the caller's mode does not reach this thread, and this one may write any tensor
def _read_chunks(stored: Stored, chunks: Sequence[tuple[int, torch.Tensor]], buffer: torch.Tensor) -> None:
    dtype = _DTYPES[stored.dtype]
    try:
        with stored.path.open("rb") as file:
            for number, target in chunks:
                staged = buffer[: len(target) * dtype.itemsize]
                file.seek(stored.start + number * CHUNK_BYTES)
                if file.readinto(staged.numpy().data) < len(staged):
                    raise _unreadable(stored.path, "it ends early")
                target.copy_(staged.view(dtype).to(target.device))  # waits, so the buffer is free again
    except OSError as error:
        raise _unreadable(stored.path, error) from error


def _unreadable(path: Path, cause: object) -> ConfigError:
    return ConfigError(f"Cannot read {path}: {cause}. Copy or download it again.")
