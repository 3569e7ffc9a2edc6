"""Reads safetensors files onto a device: several threads, each with one small pinned buffer.

The library checks a file, but maps it to read it. Page faults are slow on network disks, and a mapped
checkpoint counts as the process's memory, so the bytes are read here. Only a rank's columns of a matrix
come from a mapping, of a few rows at a time: a read for each row would be millions of system calls.
"""

import json
import math
import mmap
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from io import BufferedReader
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError, safe_open

from fmha_serve.core.errors import ConfigError
from fmha_serve.core.mapping import Share, Size, extent
from fmha_serve.models.model_config import TEXT_MODEL_PREFIX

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
UNQUANTIZED = ("BF16", "F16", "F32")
_DTYPES = FLOAT_DTYPES | INTEGER_DTYPES
_SOURCES = {
    torch.float8_e4m3fn: ("F8_E4M3",),
    torch.uint8: ("U8", "F8_E8M0"),  # as bytes
    torch.int64: tuple(INTEGER_DTYPES),
}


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


class Target(NamedTuple):
    """A contiguous tensor, and the part of the stored one that goes into it.

    The first axis and one other may be cut.
    """

    tensor: torch.Tensor
    shape: tuple[Size, ...]


def by_rows(fused: torch.Tensor, rows_by_name: Mapping[str, Size], *row_shape: Size) -> dict[str, Target]:
    """The place of each named tensor, where they lie one under another."""
    parts = fused.split_with_sizes(list(map(extent, rows_by_name.values())))
    named = zip(rows_by_name.items(), parts, strict=True)
    return {name: Target(part, (rows, *row_shape)) for (name, rows), part in named}


class _Chunk(NamedTuple):
    path: Path
    start: int
    dtype: torch.dtype
    target: torch.Tensor
    """[run, value]."""

    stride: int = 0
    """The bytes from the start of one run to the next, if there are several."""


class TensorFiles:
    """The tensors of a checkpoint, by name. Those of a text model are also found without its prefix."""

    def __init__(
        self, files: Sequence[Path], device: torch.device, on_read: Callable[[int], object] | None = None
    ) -> None:
        """`on_read` is told the bytes that have arrived."""
        self.folder, self.device, self._on_read = files[0].parent, device, on_read
        listed = {name: stored for path in files for name, stored in list_tensors(path).items()}
        self._tensors = listed | {name.removeprefix(TEXT_MODEL_PREFIX): each for name, each in listed.items()}
        self._buffers = torch.empty(THREADS, CHUNK_BYTES, dtype=torch.uint8, pin_memory=device.type == "cuda")
        self._threads = ThreadPoolExecutor(THREADS, "read-weights")  # they end when this object is freed

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def stored(self, name: str, dtypes: Collection[str] | None = None) -> Stored:
        if name not in self:
            raise ConfigError(
                f"The weights in {self.folder} lack {name}. Check that the checkpoint is complete, and that "
                "config.json and model_kwargs match it."
            )
        stored = self._tensors[name]
        if dtypes is not None and stored.dtype not in dtypes:
            raise ConfigError(
                f"{name} in {self.folder} is stored as {stored.dtype}, not {' or '.join(dtypes)}."
            )
        return stored

    def fill(self, targets: Mapping[str, Target]) -> None:
        """Reads the named tensors together, so that many small ones keep all threads busy."""
        pairs = []
        for name, target in targets.items():
            stored = self.stored(name, _SOURCES.get(target.tensor.dtype, UNQUANTIZED))
            whole = [Share.of(size).whole for size in target.shape]
            if list(stored.shape) != whole:
                raise ConfigError(
                    f"{name} in {self.folder} has the shape {list(stored.shape)}, but the model's "
                    f"configuration calls for {whole}. Check that config.json and model_kwargs "
                    "match the weights."
                )
            pairs.append((stored, target))
        self._read(pairs)

    def read_scales(
        self,
        names: Collection[str],
        max_values: float = float("inf"),
        parts: Sequence[tuple[Size, ...]] | None = None,
    ) -> list[torch.Tensor]:
        """In FP32 on the CPU, and in the shapes in which they are stored, or the given parts of those."""
        sources = [self.stored(name, FLOAT_DTYPES) for name in names]
        targets = [
            Target(torch.empty(tuple(map(extent, shape)), dtype=torch.float32), shape)
            for shape in parts or [stored.shape for stored in sources]
        ]
        self._read(zip(sources, targets, strict=True))
        for name, stored, (values, _) in zip(names, sources, targets, strict=True):
            if not 0 < values.numel() <= max_values:
                raise ConfigError(f"{name} in {self.folder} has the wrong shape, {list(values.shape)}.")
            least, most = map(float, values.aminmax())
            # A row or block of zeros may have a scale of zero, and a rank may hold only such.
            if not (least >= 0 and most < torch.inf and (most > 0 or values.shape != stored.shape)):
                raise self.unusable_scale(name)
        return [target.tensor for target in targets]

    def unusable_scale(self, name: str) -> ConfigError:
        return ConfigError(f"{name} in {self.folder} is not usable. A scale must be positive and finite.")

    def _read(self, pairs: Iterable[tuple[Stored, Target]]) -> None:
        """The targets are complete on return."""
        chunks = [chunk for stored, target in pairs for chunk in _chunks_of(stored, target)]
        shares = [chunks[first::THREADS] for first in range(min(THREADS, len(chunks)))]
        list(self._threads.map(_read_chunks, shares, self._buffers))
        if self._on_read:
            self._on_read(sum(chunk.target.numel() * chunk.dtype.itemsize for chunk in chunks))


def _chunks_of(stored: Stored, target: Target) -> Iterator[_Chunk]:
    if not target.tensor.numel():
        return
    dtype = torch.uint8 if target.tensor.dtype == torch.uint8 else _DTYPES[stored.dtype]
    shares = list(map(Share.of, target.shape))
    strides = [math.prod(stored.shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shares))]
    start = stored.start + sum(share.start * stride for share, stride in zip(shares, strides, strict=True))
    # All from the inner cut on lies together, and the axes before it count such runs.
    (cut,) = [axis for axis, share in enumerate(shares) if axis and not share.is_whole] or [0]
    runs, stride = target.tensor.view(math.prod(map(len, shares[:cut])), -1), strides[cut - 1] if cut else 0
    most = CHUNK_BYTES // dtype.itemsize
    height = max(1, most // runs.shape[1])
    for row in range(0, len(runs), height):
        for column in range(0, runs.shape[1], most):
            piece = runs[row : row + height, column : column + most]
            yield _Chunk(stored.path, start + row * stride + column * dtype.itemsize, dtype, piece, stride)


@torch.inference_mode()  # the caller's mode does not reach this thread, and this one may write any tensor
def _read_chunks(chunks: Sequence[_Chunk], buffer: torch.Tensor) -> None:
    for path, run in groupby(chunks, lambda chunk: chunk.path):
        try:
            with path.open("rb") as file:
                for _, start, dtype, target, stride in run:
                    staged = buffer[: target.numel() * dtype.itemsize].view(len(target), -1)
                    if not _stage(file, start, stride, staged):
                        raise _unreadable(path, "it ends early")
                    target.copy_(staged.view(dtype).to(target.device))  # waits, so the buffer is free again
        except OSError as error:
            raise _unreadable(path, error) from error


def _stage(file: BufferedReader, start: int, stride: int, staged: torch.Tensor) -> bool:
    """Fills the bytes [run, byte], and gives whether the file holds them all."""
    count, length = staged.shape
    if count == 1:
        file.seek(start)
        return file.readinto(staged.numpy().data) == length
    lead, end = start % mmap.ALLOCATIONGRANULARITY, start + (count - 1) * stride + length
    if file.seek(0, 2) < end:
        return False
    with mmap.mmap(file.fileno(), end - start + lead, access=mmap.ACCESS_READ, offset=start - lead) as window:
        np.copyto(staged.numpy(), np.ndarray((count, length), np.uint8, window, lead, (stride, 1)))
    return True


def _unreadable(path: Path, cause: object) -> ConfigError:
    return ConfigError(f"Cannot read {path}: {cause}. Copy or download it again.")
