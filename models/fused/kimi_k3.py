"""Kimi K3's target: `attention_residuals.mix_and_norm` as one kernel."""

import torch

from fmha_serve.models.families.kimi import KERNELS
from fmha_serve.models.kernels import residual_mix
from fmha_serve.models.products.linear import Norm


def _results_like(
    snapshots: torch.Tensor, residual: torch.Tensor, addend: torch.Tensor | None, *_: object
) -> list[torch.Tensor]:
    return [torch.empty_like(residual) for _ in range(1 if addend is None else 2)]


@KERNELS.op(fake=_results_like)
def mix_residuals(
    snapshots: torch.Tensor,
    residual: torch.Tensor,
    addend: torch.Tensor | None,
    scorer: torch.Tensor,
    score_eps: float,
    gain: torch.Tensor,
    eps: float,
    is_persistent: bool,
) -> list[torch.Tensor]:
    """Gives the normed mix, and then the new sum if there is an addend. An op may not give back its input."""
    updated, out = residual_mix.mix_and_norm(
        snapshots, residual, addend, Norm(scorer, score_eps), Norm(gain, eps), is_persistent
    )
    return [out] if addend is None else [out, updated]


def mix_and_norm(
    snapshots: torch.Tensor,
    residual: torch.Tensor,
    addend: torch.Tensor | None,
    scorer: Norm,
    norm: Norm,
    *,
    is_persistent: bool = True,
) -> tuple[torch.Tensor, torch.Tensor]:
    out, *updated = mix_residuals(snapshots, residual, addend, *scorer, *norm, is_persistent)
    return updated[0] if updated else residual, out
