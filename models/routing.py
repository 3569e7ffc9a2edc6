"""Which experts a token takes, and how much each counts. `kernels.routing` computes the same."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from fmha_serve.models.checkpoint.weights import Weights
from fmha_serve.models.feed_forward_spec import ExpertsSpec, Groups, Routing

SMALLEST_SUM = 1e-20
"""Sigmoids may all round to zero."""


@dataclass(frozen=True)
class Router:
    routing: Routing
    weight: torch.Tensor
    """[expert, hidden]."""

    bias: torch.Tensor | None = None
    correction: torch.Tensor | None = None

    def __call__(self, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The experts and their FP32 weights, each [token, top_k]."""
        routing = self.routing
        logits = F.linear(values.float(), self.weight.float(), self.bias)
        scores = logits.softmax(1) if routing.scores == "softmax" else logits.sigmoid()
        merits = scores if self.correction is None else scores + self.correction
        if routing.groups:
            merits = _within_best_groups(merits, routing.groups)
        experts = merits.topk(routing.top_k).indices
        weights = scores.gather(1, experts)
        if routing.renormalises:
            weights = weights / (weights.sum(1, keepdim=True) + SMALLEST_SUM)
        return experts, weights * routing.scale


def _within_best_groups(merits: torch.Tensor, groups: Groups) -> torch.Tensor:
    grouped = merits.unflatten(1, (groups.count, -1))
    ranks = grouped.topk(groups.ranked_by).values.sum(2)
    is_dropped = torch.ones_like(ranks, dtype=torch.bool).scatter_(1, ranks.topk(groups.kept).indices, False)
    return torch.where(is_dropped[:, :, None], -torch.inf, grouped).flatten(1)


def load_router(weights: Weights, name: str, spec: ExpertsSpec, hidden_size: int) -> Router:
    routing, count = spec.routing, spec.num_experts

    def by_expert(tensor: str) -> torch.Tensor:
        return weights.read(f"{name}.{tensor}", count, dtype=torch.float32)

    dtype = torch.float32 if routing.in_fp32 else None
    return Router(
        routing,
        weights.read(f"{name}.{routing.router}.weight", count, hidden_size, dtype=dtype),
        by_expert(f"{routing.router}.bias") if routing.has_bias else None,
        by_expert(routing.correction) if routing.correction else None,
    )
