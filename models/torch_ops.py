"""The decoder's steps between its matrix products, in plain torch. `triton_ops` is the GPU's twin."""

import torch
import torch.nn.functional as F

from fmha_serve.models.head_transform import HeadTransform


def add_rms_norm(hidden: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float) -> None:
    """Adds `hidden` [tokens, width] to `residual`, then overwrites it with the norm of the sum."""
    residual += hidden
    hidden.copy_(_rms_norm(residual, weight, eps))


def norm_and_rotate(
    heads: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    norm_weights: torch.Tensor | None,
    eps: float,
    transform: HeadTransform | None = None,
) -> None:
    """Applies RoPE in place to the query and key `heads` [tokens, heads, dim], after a norm of each.

    `cos` and `sin` are FP32 [tokens, dim / 2]. `norm_weights` is [heads, dim], or None for no norm.
    `transform` comes last.
    """
    normed = heads.float() if norm_weights is None else _rms_norm(heads, norm_weights, eps)
    low, high = normed.chunk(2, dim=-1)
    cos, sin = cos[:, None], sin[:, None]
    rotated = torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)
    heads.copy_(rotated if transform is None else transform(rotated))


def silu_and_mul(gate_up: torch.Tensor) -> torch.Tensor:
    """silu(gate) * up, from [tokens, gate | up]."""
    gate, up = gate_up.chunk(2, dim=-1)
    return F.silu(gate) * up


def _rms_norm(values: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    return F.rms_norm(values.float(), values.shape[-1:], eps=eps) * weight
