"""Where the decoder's tensors come from: safetensors files, or random numbers."""

import logging
import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import DownloadColumn, Progress

from fmha_serve.core.collectives import Ranks, connect
from fmha_serve.core.mapping import Size, extent
from fmha_serve.models.checkpoint.hub import weight_files
from fmha_serve.models.checkpoint.random_matrices import random_fp8, random_in_groups
from fmha_serve.models.checkpoint.stored_matrices import read_blocks, read_quantized, stored_format
from fmha_serve.models.checkpoint.tensor_files import Target, TensorFiles, by_rows
from fmha_serve.models.model_config import Quantization, of_first_expert
from fmha_serve.models.products.fp8_scales import has_fp8_products
from fmha_serve.models.products.matrix import Matrix, WeightFormat

logger = logging.getLogger(__name__)

# Under `self_attn.`: modelopt's names, compressed-tensors', and its older one for both.
_KV_SCALE_NAMES = (("k_proj.k_scale", "v_proj.v_scale"), ("k_scale", "v_scale"), ("kv_scale", "kv_scale"))


class Weights(ABC):
    """Of an axis that is given as a `Share`, only that part is read."""

    def __init__(self, dtype: torch.dtype, device: torch.device, ranks: Ranks | None = None) -> None:
        self.dtype = dtype
        self.device = device
        self.ranks = ranks or connect()
        """Whose shares are read, and with whom the model that is made of them works."""

    def read(self, name: str, *shape: Size, dtype: torch.dtype | None = None) -> torch.Tensor:
        return self.read_fused({name: shape[0]}, *shape[1:], dtype=dtype)

    def read_fused(
        self, rows_by_name: Mapping[str, Size], *row_shape: Size, dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        """The named tensors, one under another, in the model's dtype unless another is given."""
        fused = self._empty(rows_by_name, *row_shape, dtype=dtype)
        self._fill(by_rows(fused, rows_by_name, *row_shape))
        return fused

    def read_matrix(self, outputs: Mapping[str, Size], inputs: Size) -> Matrix:
        """The weights of the named projections, one under another. If their formats differ, it is plain."""
        format, *others = self._formats(outputs)
        if others:
            whole = self._empty(outputs, inputs)
            for name, part in by_rows(whole, outputs).items():
                part.tensor.copy_(self.read_matrix({name: outputs[name]}, inputs).decode())
            return Matrix(WeightFormat.PLAIN, whole)
        if format is WeightFormat.PLAIN:
            rows_by_name = {f"{name}.weight": size for name, size in outputs.items()}
            return Matrix(format, self.read_fused(rows_by_name, inputs))
        return self._read_quantized(format, outputs, inputs)

    def read_experts(self, experts: Sequence[Mapping[str, Size]], inputs: Size) -> Matrix:
        """A stack of experts, each of which is made as in `read_matrix`."""
        outputs = {name: size for expert in experts for name, size in expert.items()}
        return self.read_matrix(outputs, inputs).stacked(len(experts))

    def _empty(
        self, rows_by_name: Mapping[str, Size], *row_shape: Size, dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        shape = sum(map(extent, rows_by_name.values())), *map(extent, row_shape)
        return torch.empty(shape, dtype=dtype or self.dtype, device=self.device)

    @abstractmethod
    def read_stacked(self, name: str, experts: Size, outputs: Size, inputs: Size) -> Matrix:
        """A stack of experts that is stored as one tensor, as in gpt-oss."""

    @abstractmethod
    def __contains__(self, name: str) -> bool:
        """Whether a tensor of this name is stored."""

    @abstractmethod
    def kv_scales(self, attention: str) -> tuple[float, float] | None:
        """The key and value scales of the named attention module, if there are any."""

    @abstractmethod
    def _formats(self, projections: Collection[str]) -> set[WeightFormat]: ...

    @abstractmethod
    def _read_quantized(self, format: WeightFormat, outputs: Mapping[str, Size], inputs: Size) -> Matrix: ...

    @abstractmethod
    def _fill(self, targets: Mapping[str, Target]) -> None: ...


class Checkpoint(Weights):
    def __init__(
        self,
        files: Sequence[Path],
        dtype: torch.dtype,
        device: torch.device,
        on_read: Callable[[int], object] | None = None,
        ranks: Ranks | None = None,
    ) -> None:
        super().__init__(dtype, device, ranks)
        self._files = TensorFiles(files, device, on_read)
        self.folder = self._files.folder

    def read_stacked(self, name: str, experts: Size, outputs: Size, inputs: Size) -> Matrix:
        if f"{name}_blocks" in self:
            return read_blocks(self._files, name, experts, outputs, inputs)
        return Matrix(WeightFormat.PLAIN, self.read(name, experts, inputs, outputs).mT.contiguous())

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def kv_scales(self, attention: str) -> tuple[float, float] | None:
        for names in _KV_SCALE_NAMES:
            if f"{attention}.{names[0]}" in self:
                keys, values = self._files.read_scales([f"{attention}.{name}" for name in names])
                return float(keys.max()), float(values.max())  # of scales for each head, this clips none
        return None

    def _formats(self, projections: Collection[str]) -> set[WeightFormat]:
        return {stored_format(self._files, name) for name in projections}

    def _read_quantized(self, format: WeightFormat, outputs: Mapping[str, Size], inputs: Size) -> Matrix:
        return read_quantized(self._files, format, outputs, inputs)

    def _fill(self, targets: Mapping[str, Target]) -> None:
        self._files.fill(targets)


class RandomWeights(Weights):
    """The same on every start. Each matrix keeps its input's magnitude, so any depth stays finite.

    A rank draws only its shares, so each layout has another model.
    """

    def __init__(
        self,
        dtype: torch.dtype,
        device: torch.device,
        quantization: Quantization | None = None,
        ranks: Ranks | None = None,
    ) -> None:
        super().__init__(dtype, device, ranks)
        self._quantization = quantization or Quantization()
        self._generator = torch.Generator(device).manual_seed(0)

    def read_stacked(self, name: str, experts: Size, outputs: Size, inputs: Size) -> Matrix:
        return self.read_matrix({name: extent(experts) * extent(outputs)}, inputs).stacked(extent(experts))

    def __contains__(self, name: str) -> bool:
        return False

    def kv_scales(self, attention: str) -> None:
        return None

    def _formats(self, projections: Collection[str]) -> set[WeightFormat]:
        # `warm` builds a checkpoint's kernels from these, so the same layers have to be left out.
        return set(map(self._quantization.format_of, set(map(of_first_expert, projections))))

    def _read_quantized(self, format: WeightFormat, outputs: Mapping[str, Size], inputs: Size) -> Matrix:
        self._agree_on(outputs, inputs)
        sizes, width = list(map(extent, outputs.values())), extent(inputs)
        if format is WeightFormat.FP8:
            return random_fp8(sizes, width, self._quantization.has_blocks, self._generator)
        return random_in_groups(format, sum(sizes), width, self._generator)

    def _agree_on(self, *part: object) -> None:
        """Ranks that hold the same part of a tensor draw the same, whatever each has drawn before."""
        if self.ranks.mapping.world_size > 1:
            self._generator.manual_seed(zlib.crc32(repr(part).encode()))

    def _fill(self, targets: Mapping[str, Target]) -> None:
        for name, (target, shape) in targets.items():
            self._agree_on(name, shape)
            if name.endswith((".bias", "_bias")) or not target.is_floating_point():
                target.zero_()
            elif target.dim() > 1:
                bound = math.sqrt(3 / target.shape[-1])
                target.uniform_(-bound, bound, generator=self._generator)
            else:
                target.fill_(1)


@contextmanager
def open_weights(
    model: str,
    revision: str | None,
    quantization: Quantization,
    dtype: torch.dtype,
    device: torch.device,
    *,
    is_dummy: bool,
    ranks: Ranks | None = None,
) -> Iterator[Weights]:
    """A model's weights. On a terminal, a bar shows how much of them has been read."""
    if WeightFormat.FP8 in quantization.formats and not has_fp8_products(device):
        logger.warning(
            "FP8 matrix products need SM89 or later. On this GPU the FP8 weights of %s are expanded to %s, "
            "and take twice the memory.",
            model,
            dtype,
        )
    if is_dummy:
        yield RandomWeights(dtype, device, quantization, ranks)
        return
    files, console = weight_files(model, revision), Console(stderr=True)
    columns = *Progress.get_default_columns(), DownloadColumn()
    is_shown = console.is_terminal and not (ranks and ranks.mapping.world_size > 1)  # ranks share a terminal
    with Progress(
        *columns, console=console, transient=True, redirect_stdout=False, disable=not is_shown
    ) as progress:
        bar = progress.add_task("Reading the weights", total=sum(path.stat().st_size for path in files))
        yield Checkpoint(files, dtype, device, lambda size: progress.advance(bar, size), ranks)
