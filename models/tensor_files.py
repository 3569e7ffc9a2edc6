"""Reads safetensors files onto a device: several threads, each with one small pinned buffer.

The library checks a file, but maps it to read it. Page faults are slow on network disks, and a mapped
checkpoint counts as the process's memory, so the bytes are read here.
"""

import json
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from fmha_serve.core.errors import ConfigError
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


def by_rows(fused: torch.Tensor, rows_by_name: Mapping[str, int]) -> dict[str, torch.Tensor]:
    """The place of each named tensor, where they lie one under another."""
    return dict(zip(rows_by_name, fused.split_with_sizes(list(rows_by_name.values())), strict=True))


class _Chunk(NamedTuple):
    path: Path
    start: int
    dtype: torch.dtype
    target: torch.Tensor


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

    def fill(self, targets: Mapping[str, torch.Tensor]) -> None:
        """Reads the named tensors together, so that many small ones keep all threads busy."""
        pairs = []
        for name, target in targets.items():
            stored = self.stored(name, _SOURCES.get(target.dtype, UNQUANTIZED))
            if stored.shape != target.shape:
                raise ConfigError(
                    f"{name} in {self.folder} has the shape {list(stored.shape)}, but the model's "
                    f"configuration calls for {list(target.shape)}. Check that config.json and model_kwargs "
                    "match the weights."
                )
            pairs.append((stored, target))
        self._read(pairs)

    def read_scales(self, names: Collection[str], max_values: float = float("inf")) -> list[torch.Tensor]:
        """In FP32 on the CPU, and in the shapes in which they are stored."""
        sources = [self.stored(name, FLOAT_DTYPES) for name in names]
        scales = [torch.empty(stored.shape, dtype=torch.float32) for stored in sources]
        self._read(zip(sources, scales, strict=True))
        for name, values in zip(names, scales, strict=True):
            if not 0 < values.numel() <= max_values:
                raise ConfigError(f"{name} in {self.folder} has the wrong shape, {list(values.shape)}.")
            least, most = map(float, values.aminmax())
            if not (least >= 0 and 0 < most < torch.inf):  # a row or block of zeros may have a scale of zero
                raise self.unusable_scale(name)
        return scales

    def unusable_scale(self, name: str) -> ConfigError:
        return ConfigError(f"{name} in {self.folder} is not usable. A scale must be positive and finite.")

    def _read(self, pairs: Iterable[tuple[Stored, torch.Tensor]]) -> None:
        """The targets are contiguous, and complete on return."""
        chunks = []
        for stored, target in pairs:
            dtype = torch.uint8 if target.dtype == torch.uint8 else _DTYPES[stored.dtype]
            for number, piece in enumerate(target.view(-1).split(CHUNK_BYTES // dtype.itemsize)):
                chunks.append(_Chunk(stored.path, stored.start + number * CHUNK_BYTES, dtype, piece))
        shares = [chunks[first::THREADS] for first in range(min(THREADS, len(chunks)))]
        list(self._threads.map(_read_chunks, shares, self._buffers))
        if self._on_read:
            self._on_read(sum(len(chunk.target) * chunk.dtype.itemsize for chunk in chunks))


@torch.inference_mode()  # the caller's mode does not reach this thread, and this one may write any tensor
def _read_chunks(chunks: Sequence[_Chunk], buffer: torch.Tensor) -> None:
    for path, run in groupby(chunks, lambda chunk: chunk.path):
        try:
            with path.open("rb") as file:
                for _, start, dtype, target in run:
                    staged = buffer[: len(target) * dtype.itemsize]
                    file.seek(start)
                    if file.readinto(staged.numpy().data) < len(staged):
                        raise _unreadable(path, "it ends early")
                    target.copy_(staged.view(dtype).to(target.device))  # waits, so the buffer is free again
        except OSError as error:
            raise _unreadable(path, error) from error


def _unreadable(path: Path, cause: object) -> ConfigError:
    return ConfigError(f"Cannot read {path}: {cause}. Copy or download it again.")
