"""Sinks and softmax statistics for libraries that give only the log of each softmax's sum."""

import torch


def finish_softmax(
    out: torch.Tensor, log_sums: torch.Tensor, sinks: torch.Tensor | None, stats: torch.Tensor | None
) -> None:
    """Gives the sinks their share of `out`, and fills `stats`. `log_sums` is natural, [token, head]."""
    if sinks is not None:
        out *= torch.sigmoid(log_sums - sinks)[..., None]
        log_sums = torch.logaddexp(log_sums, sinks)
    if stats is not None:
        stats[..., 0] = log_sums
        stats[..., 1] = 1
