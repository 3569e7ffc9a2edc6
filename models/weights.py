"""Where the decoder's tensors come from: safetensors files, or random numbers."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from fmha_serve.core.errors import ConfigError

# Under `self_attn.`: modelopt's names, compressed-tensors', and its older one for both.
_KV_SCALE_NAMES = (("k_proj.k_scale", "v_proj.v_scale"), ("k_scale", "v_scale"), ("kv_scale", "kv_scale"))
_UNQUANTIZED = (torch.bfloat16, torch.float16, torch.float32)


class Weights(ABC):
    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype = dtype
        self.device = device

    def read(self, name: str, *shape: int) -> torch.Tensor:
        return self.read_fused({name: shape[0]}, *shape[1:])

    def read_fused(self, rows_by_name: Mapping[str, int], *row_shape: int) -> torch.Tensor:
        """The named tensors, one under another."""
        fused = torch.empty(sum(rows_by_name.values()), *row_shape, dtype=self.dtype, device=self.device)
        for name, part in zip(rows_by_name, fused.split_with_sizes(list(rows_by_name.values())), strict=True):
            self._fill(name, part)
        return fused

    @abstractmethod
    def kv_scales(self, attention: str) -> tuple[float, float] | None:
        """The key and value scales of the named attention module, if there are any."""

    @abstractmethod
    def _fill(self, name: str, target: torch.Tensor) -> None: ...


class Checkpoint(Weights):
    def __init__(self, files: Sequence[Path], dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(dtype, device)
        self._folder = files[0].parent
        self._file_of: dict[str, Any] = {}
        for path in files:
            try:
                file: Any = safe_open(path, "pt")
            except (SafetensorError, OSError) as error:
                raise ConfigError(f"Cannot read {path}: {error}. Copy or download it again.") from error
            self._file_of |= dict.fromkeys(file.keys(), file)

    def kv_scales(self, attention: str) -> tuple[float, float] | None:
        for key_name, value_name in _KV_SCALE_NAMES:
            if f"{attention}.{key_name}" in self._file_of:
                return self._scale(f"{attention}.{key_name}"), self._scale(f"{attention}.{value_name}")
        return None

    def _scale(self, name: str) -> float:
        scale = float(self._stored(name).float().max())  # of scales for each head, the largest clips none
        if not 0 < scale < math.inf:
            raise ConfigError(f"{name} in {self._folder} is {scale}. A scale must be positive and finite.")
        return scale

    def _fill(self, name: str, target: torch.Tensor) -> None:
        stored = self._stored(name)
        if stored.dtype not in _UNQUANTIZED:
            raise ConfigError(
                f"{name} in {self._folder} is stored as {stored.dtype}, not bf16, fp16 or fp32."
            )
        if stored.shape != target.shape:
            raise ConfigError(
                f"{name} in {self._folder} has the shape {list(stored.shape)}, but the model's configuration "
                f"calls for {list(target.shape)}. Check that config.json and model_kwargs match the weights."
            )
        target.copy_(stored)

    def _stored(self, name: str) -> torch.Tensor:
        if name not in self._file_of:
            raise ConfigError(
                f"The weights in {self._folder} lack {name}. Check that the checkpoint is complete, and that "
                "config.json and model_kwargs match it."
            )
        stored: torch.Tensor = self._file_of[name].get_tensor(name)
        return stored


class RandomWeights(Weights):
    """The same on every start. Each matrix keeps its input's magnitude, so any depth stays finite."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(dtype, device)
        self._generator = torch.Generator(device).manual_seed(0)

    def kv_scales(self, attention: str) -> None:
        return None

    def _fill(self, name: str, target: torch.Tensor) -> None:
        if target.dim() > 1:
            bound = math.sqrt(3 / target.shape[-1])
            target.uniform_(-bound, bound, generator=self._generator)
        else:
            target.fill_(0 if name.endswith(".bias") else 1)
