"""The layouts in which an FP8 weight [output, input] is scaled."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

FP8 = torch.float8_e4m3fn
BLOCK = 128

SMALLEST_PEAK = 1e-12
"""Gives activations that are all zero a scale."""


@dataclass(frozen=True)
class Scales:
    values: torch.Tensor
    """FP32 [outputs / rows_per_scale, spans], where a span is 128 inputs or else all of them."""

    rows_per_scale: int

    @property
    def num_spans(self) -> int:
        return self.values.shape[-1]

    def by_row(self, outputs: int) -> torch.Tensor:
        return self.values.repeat_interleave(self.rows_per_scale, dim=-2)[..., :outputs, :]

    def apply(self, weight: torch.Tensor) -> torch.Tensor:
        """The FP32 matrix that an FP8 `weight` stands for."""
        return weight.float().mul_(by_input(self.by_row(weight.shape[-2]), weight.shape[-1]))


def by_input(scales: torch.Tensor, inputs: int) -> torch.Tensor:
    """From [rows, spans] to what broadcasts over [rows, inputs]."""
    return scales if scales.shape[-1] == 1 else scales.repeat_interleave(BLOCK, dim=-1)[..., :inputs]


def block_grid(outputs: int, inputs: int) -> tuple[int, int]:
    return -(-outputs // BLOCK), -(-inputs // BLOCK)


def fuse_scales(parts: Sequence[Scales], outputs: Sequence[int]) -> Scales:
    """The scales of several weights, one under another. Each keeps its own, so nothing is rounded again."""
    pairs = list(zip(parts, outputs, strict=True))
    if all(part.rows_per_scale == BLOCK and size % BLOCK == 0 for part, size in pairs):
        return Scales(torch.cat([part.values for part in parts]), BLOCK)
    spans = max(part.num_spans for part in parts)
    return Scales(torch.cat([part.by_row(size).expand(size, spans) for part, size in pairs]), 1)


def has_fp8_products(device: torch.device) -> bool:
    """The CPU counts, since it computes the same."""
    return device.type == "cpu" or torch.cuda.get_device_capability(device) >= (8, 9)
