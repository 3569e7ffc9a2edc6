"""The decoder's steps between its matrix products, in plain torch. `triton_ops` is the GPU's twin."""

import torch
import torch.nn.functional as F

from fmha_serve.kvcache.write import Destination, value_heads, write_kv
from fmha_serve.models.activation import activate as activate
from fmha_serve.models.head_transform import HeadTransform


def rms_norm(values: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    return (F.rms_norm(values.float(), values.shape[-1:], eps=eps) * weight).to(values.dtype)


def rotate(heads: torch.Tensor, turns: torch.Tensor) -> torch.Tensor:
    """RoPE of `heads` [token, head, dim]. The turns that `Rotary` gives may reach only the first channels."""
    pairs = turns.shape[1]
    low, high, rest = heads.split([pairs, pairs, heads.shape[2] - 2 * pairs], dim=-1)
    cos, sin = turns.real[:, None], turns.imag[:, None]
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1)


def rotate_and_write(
    heads: torch.Tensor,
    turns: torch.Tensor,
    norm_weights: torch.Tensor | None,
    eps: float,
    transform: HeadTransform | None,
    destination: Destination,
) -> None:
    """Takes queries, keys and values as one [token, head, dim]. Queries change in place; the rest is cached.

    Each query and key is normed by its row of `norm_weights`, if given, then turned, then transformed.
    `heads` may have any token stride. A cache of index keys has no values.
    """
    layout = destination.pages.layout
    end = heads.shape[1] - value_heads(layout)
    turned = heads[:, :end].float()
    turned = rotate(turned if norm_weights is None else rms_norm(turned, norm_weights, eps), turns)
    heads[:, :end] = turned if transform is None else transform(turned)
    write_kv(*destination, heads[:, end - layout.num_kv_heads : end], heads[:, end:])
