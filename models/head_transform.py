"""A change of basis within each head, which spreads outliers over all channels before they are quantized."""

from dataclasses import dataclass
from functools import cache

import torch


@dataclass(frozen=True)
class HeadTransform:
    """Both tensors are contiguous FP32 [heads, dim]."""

    centre: torch.Tensor
    gain: torch.Tensor

    def __call__(self, heads: torch.Tensor) -> torch.Tensor:
        return hadamard((heads - self.centre) * self.gain)


def hadamard(heads: torch.Tensor) -> torch.Tensor:
    """Sums and differences of the channels of FP32 [..., dim]: a rotation, but for a constant factor.

    Channel i is mixed with i + dim / 2, and both with the rest of their run of `mixed_pairs` channels.
    Where the head size is a power of two, that is all of them.
    """
    return heads @ _hadamard_matrix(heads.shape[-1], heads.device)


def inverse_gain(gain: torch.Tensor) -> torch.Tensor:
    """The gain for the other side of a dot product, such that `hadamard` of both leaves it as it was."""
    return (2 * mixed_pairs(gain.shape[-1]) * gain).reciprocal()


def mixed_pairs(head_dim: int) -> int:
    """The largest power of two that divides half of the head size."""
    half = head_dim // 2
    return half & -half


@cache
def _hadamard_matrix(head_dim: int, device: torch.device) -> torch.Tensor:
    butterfly, run = torch.tensor([[1.0, 1.0], [1.0, -1.0]]), mixed_pairs(head_dim)
    matrix = torch.kron(butterfly, torch.eye(head_dim // 2 // run))
    while len(matrix) < head_dim:
        matrix = torch.kron(matrix, butterfly)
    return matrix.to(device)
