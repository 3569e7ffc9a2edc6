"""The routed experts of one layer: their weights, and what they compute, in plain torch."""

from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F

from fmha_serve.models.activation import activate
from fmha_serve.models.feed_forward_spec import Activation, ExpertsSpec
from fmha_serve.models.linear import Norm
from fmha_serve.models.matrix import Matrix
from fmha_serve.models.routing import Router
from fmha_serve.models.weights import Weights


class Stack(NamedTuple):
    """One projection of every expert."""

    matrix: Matrix
    bias: torch.Tensor | None = None

    def multiply(self, expert: int, values: torch.Tensor) -> torch.Tensor:
        bias = None if self.bias is None else self.bias[expert]
        return F.linear(values, self.matrix[expert].decode(values.dtype), bias)


class Experts(Protocol):
    def route(self, values: torch.Tensor, norm: Norm | None) -> tuple[torch.Tensor, Any]:
        """The normed values, and the tokens' choice in the form that `add_to` takes."""

    def add_to(self, residual: torch.Tensor, values: torch.Tensor, choice: Any) -> None:
        """Adds each token's weighted sum of its experts. `values` may be `residual` itself."""


class TorchExperts:
    def __init__(self, router: Router, gate_up: Stack, down: Stack, activation: Activation) -> None:
        self._router = router
        self._gate_up = gate_up
        self._down = down
        self._activation = activation

    def route(self, values: torch.Tensor, norm: Norm | None) -> tuple[torch.Tensor, Any]:
        normed = norm(values) if norm else values
        return normed, self._router(normed)

    def add_to(self, residual: torch.Tensor, values: torch.Tensor, choice: Any) -> None:
        experts, weights = choice
        in_order, order = experts.flatten().sort()
        used, counts = in_order.unique_consecutive(return_counts=True)
        inputs = values[order // experts.shape[1]].split(counts.tolist())
        outputs = [
            self._down.multiply(expert, activate(self._gate_up.multiply(expert, rows), self._activation))
            for expert, rows in zip(used.tolist(), inputs, strict=True)
        ]
        if outputs:
            by_token = torch.cat(outputs)[order.argsort()].unflatten(0, experts.shape)
            residual += (by_token * weights[:, :, None]).sum(1)


def read_gate_up(weights: Weights, name: str, spec: ExpertsSpec, outer: int) -> Stack:
    """Each expert's gates, and then its ups."""
    if not spec.is_fused:
        names = spec.projections.gate, spec.projections.up
        return _read_one_by_one(weights, name, spec, names, spec.width, outer)
    matrix, bias = _read_fused(weights, f"{name}.gate_up_proj", spec, 2 * spec.width, outer)
    order = torch.arange(2 * spec.width, device=weights.device).view(-1, 2).T.flatten()
    return Stack(matrix.with_rows(order), bias[:, order])


def read_down(weights: Weights, name: str, spec: ExpertsSpec, outer: int) -> Stack:
    if spec.is_fused:
        return Stack(*_read_fused(weights, f"{name}.down_proj", spec, outer, spec.width))
    return _read_one_by_one(weights, name, spec, (spec.projections.down,), outer, spec.width)


def _read_one_by_one(
    weights: Weights, name: str, spec: ExpertsSpec, projections: tuple[str, ...], outputs: int, inputs: int
) -> Stack:
    names = [
        {f"{name}.{expert}.{each}": outputs for each in projections} for expert in range(spec.num_experts)
    ]
    return Stack(weights.read_experts(names, inputs))


def _read_fused(
    weights: Weights, name: str, spec: ExpertsSpec, outputs: int, inputs: int
) -> tuple[Matrix, torch.Tensor]:
    matrix = weights.read_stacked(name, spec.num_experts, outputs, inputs)
    return matrix, weights.read(f"{name}_bias", spec.num_experts, outputs)
