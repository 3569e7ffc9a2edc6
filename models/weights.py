"""Where the decoder's tensors come from: safetensors files, or random numbers."""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import DownloadColumn, Progress

from fmha_serve.core.errors import ConfigError
from fmha_serve.kvcache.codecs import E4M3_MAX
from fmha_serve.models.fp8_scales import BLOCK, FP8, Scales, block_grid, has_fp8_products
from fmha_serve.models.hub import weight_files
from fmha_serve.models.model_config import Quantization
from fmha_serve.models.tensor_files import FLOAT_DTYPES, INTEGER_DTYPES, Stored, TensorReader, list_tensors

logger = logging.getLogger(__name__)

# Under `self_attn.`: modelopt's names, compressed-tensors', and its older one for both.
_KV_SCALE_NAMES = (("k_proj.k_scale", "v_proj.v_scale"), ("k_scale", "v_scale"), ("kv_scale", "kv_scale"))
_UNQUANTIZED = ("BF16", "F16", "F32")
_FP8 = "F8_E4M3"
_SOURCES = {FP8: (_FP8,), torch.int64: tuple(INTEGER_DTYPES)}


class Weights(ABC):
    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype = dtype
        self.device = device

    def read(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        return self.read_fused({name: shape[0]}, *shape[1:], dtype=dtype)

    def read_fused(
        self, rows_by_name: Mapping[str, int], *row_shape: int, dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        """The named tensors, one under another, in the model's dtype unless another is given."""
        fused = torch.empty(
            sum(rows_by_name.values()), *row_shape, dtype=dtype or self.dtype, device=self.device
        )
        for name, part in zip(rows_by_name, fused.split_with_sizes(list(rows_by_name.values())), strict=True):
            self._fill(name, part)
        return fused

    def read_integers(self, name: str, size: int) -> torch.Tensor:
        return self.read(name, size, dtype=torch.int64)

    @abstractmethod
    def __contains__(self, name: str) -> bool:
        """Whether a tensor of this name is stored."""

    @abstractmethod
    def kv_scales(self, attention: str) -> tuple[float, float] | None:
        """The key and value scales of the named attention module, if there are any."""

    @abstractmethod
    def fp8_scales(self, projection: str, outputs: int, inputs: int) -> Scales | None:
        """The scales of the named projection's weight, if that is stored in FP8."""

    @abstractmethod
    def _fill(self, name: str, target: torch.Tensor) -> None: ...


class Checkpoint(Weights):
    def __init__(
        self,
        files: Sequence[Path],
        dtype: torch.dtype,
        device: torch.device,
        on_read: Callable[[int], object] | None = None,
    ) -> None:
        super().__init__(dtype, device)
        self._folder = files[0].parent
        self._tensors = {name: stored for path in files for name, stored in list_tensors(path).items()}
        self._reader = TensorReader(device, on_read)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def kv_scales(self, attention: str) -> tuple[float, float] | None:
        for key_name, value_name in _KV_SCALE_NAMES:
            if f"{attention}.{key_name}" in self:
                return self._kv_scale(f"{attention}.{key_name}"), self._kv_scale(f"{attention}.{value_name}")
        return None

    def fp8_scales(self, projection: str, outputs: int, inputs: int) -> Scales | None:
        if self._stored(f"{projection}.weight", (*_UNQUANTIZED, _FP8)).dtype != _FP8:
            return None
        name = f"{projection}.weight_scale"
        name += "_inv" if f"{name}_inv" in self else ""  # it multiplies all the same
        values, grid = self._read_scales(name).to(self.device), block_grid(outputs, inputs)
        if values.numel() == 1 or values.shape in ((outputs,), (outputs, 1)):
            return Scales(values.view(-1, 1).expand(outputs, 1), 1)
        if values.shape == grid:
            return Scales(values, BLOCK)
        raise ConfigError(
            f"{name} in {self._folder} has the shape {list(values.shape)}. A weight of {[outputs, inputs]} "
            f"takes one scale, one for each output, or {list(grid)} for blocks of {BLOCK} x {BLOCK}."
        )

    def _kv_scale(self, name: str) -> float:
        return float(self._read_scales(name).max())  # of scales for each head, the largest clips none

    def _read_scales(self, name: str) -> torch.Tensor:
        stored = self._stored(name, FLOAT_DTYPES)
        values = torch.empty(stored.shape, dtype=torch.float32)
        self._reader.read_into(values, stored)
        # A row or block of zeros may have a scale of zero.
        if not (values.isfinite().all() and (values >= 0).all() and values.any()):
            raise ConfigError(f"{name} in {self._folder} is not usable. A scale must be positive and finite.")
        return values

    def _fill(self, name: str, target: torch.Tensor) -> None:
        stored = self._stored(name, _SOURCES.get(target.dtype, _UNQUANTIZED))
        if stored.shape != target.shape:
            raise ConfigError(
                f"{name} in {self._folder} has the shape {list(stored.shape)}, but the model's configuration "
                f"calls for {list(target.shape)}. Check that config.json and model_kwargs match the weights."
            )
        self._reader.read_into(target, stored)

    def _stored(self, name: str, dtypes: Collection[str]) -> Stored:
        if name not in self:
            raise ConfigError(
                f"The weights in {self._folder} lack {name}. Check that the checkpoint is complete, and that "
                "config.json and model_kwargs match it."
            )
        stored = self._tensors[name]
        if stored.dtype not in dtypes:
            raise ConfigError(
                f"{name} in {self._folder} is stored as {stored.dtype}, not {' or '.join(dtypes)}."
            )
        return stored


class RandomWeights(Weights):
    """The same on every start. Each matrix keeps its input's magnitude, so any depth stays finite."""

    def __init__(
        self, dtype: torch.dtype, device: torch.device, quantization: Quantization | None = None
    ) -> None:
        super().__init__(dtype, device)
        self._quantization = quantization or Quantization()
        self._generator = torch.Generator(device).manual_seed(0)

    def __contains__(self, name: str) -> bool:
        return False

    def kv_scales(self, attention: str) -> None:
        return None

    def fp8_scales(self, projection: str, outputs: int, inputs: int) -> Scales | None:
        # `warm` builds a checkpoint's kernels from these, so the same layers have to be left out.
        if self._quantization.weights != "fp8" or self._quantization.leaves_out(projection):
            return None
        shape, rows = (
            (block_grid(outputs, inputs), BLOCK) if self._quantization.has_blocks else ((outputs, 1), 1)
        )
        return Scales(torch.full(shape, math.sqrt(3 / inputs) / E4M3_MAX, device=self.device), rows)

    def _fill(self, name: str, target: torch.Tensor) -> None:
        if target.dtype == FP8:
            wide = torch.empty_like(target, dtype=self.dtype)
            target.copy_(wide.uniform_(-E4M3_MAX, E4M3_MAX, generator=self._generator))
        elif target.dim() > 1:
            bound = math.sqrt(3 / target.shape[-1])
            target.uniform_(-bound, bound, generator=self._generator)
        else:
            target.fill_(1 if target.is_floating_point() and not name.endswith(".bias") else 0)


@contextmanager
def open_weights(
    model: str,
    revision: str | None,
    quantization: Quantization,
    dtype: torch.dtype,
    device: torch.device,
    *,
    is_dummy: bool,
) -> Iterator[Weights]:
    """A model's weights. On a terminal, a bar shows how much of them has been read."""
    if quantization.weights == "fp8" and not has_fp8_products(device):
        logger.warning(
            "FP8 matrix products need SM89 or later. On this GPU the FP8 weights of %s are expanded to %s, "
            "and take twice the memory.",
            model,
            dtype,
        )
    if is_dummy:
        yield RandomWeights(dtype, device, quantization)
        return
    files, console = weight_files(model, revision), Console(stderr=True)
    columns = *Progress.get_default_columns(), DownloadColumn()
    with Progress(
        *columns, console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal
    ) as progress:
        bar = progress.add_task("Reading the weights", total=sum(path.stat().st_size for path in files))
        yield Checkpoint(files, dtype, device, lambda size: progress.advance(bar, size))
