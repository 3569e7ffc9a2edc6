"""Sinks and softmax statistics for libraries that give only the log of each softmax's sum."""

import torch


def finish_softmax(
    out: torch.Tensor,
    value_scale: float,
    log_sums: torch.Tensor,
    sinks: torch.Tensor | None,
    stats: torch.Tensor | None,
) -> None:
    """Scales `out` and gives the sinks their share of it, in one rounding, and fills `stats`.

    `log_sums` is [token, head], in natural units.
    """
    if sinks is None:
        out *= value_scale
    else:
        out *= (torch.sigmoid(log_sums - sinks) * value_scale)[..., None]
        log_sums = torch.logaddexp(log_sums, sinks)
    if stats is not None:
        stats[..., 0] = log_sums
        stats[..., 1] = 1
