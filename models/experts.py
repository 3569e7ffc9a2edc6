"""The routed experts of one layer: their weights, and what they compute, in plain torch."""

from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F

from fmha_serve.core.mapping import Share, Size
from fmha_serve.models.activation import activate
from fmha_serve.models.checkpoint.weights import Weights
from fmha_serve.models.feed_forward_spec import Activation, ExpertsSpec
from fmha_serve.models.products.linear import Norm
from fmha_serve.models.products.matrix import Matrix
from fmha_serve.models.routing import Router


class Stack(NamedTuple):
    """One projection of every expert."""

    matrix: Matrix
    bias: torch.Tensor | None = None

    def multiply(self, expert: int, values: torch.Tensor) -> torch.Tensor:
        bias = None if self.bias is None else self.bias[expert]
        return F.linear(values, self.matrix[expert].decode(values.dtype), bias)


class Held(NamedTuple):
    """What a rank has of a layer's experts."""

    experts: Share
    columns: Share
    """Of each one's intermediate width."""


class Experts(Protocol):
    def route(self, values: torch.Tensor, norm: Norm | None) -> tuple[torch.Tensor, Any]:
        """The normed values, and the tokens' choice in the form that `add_to` takes."""

    def add_to(self, residual: torch.Tensor, values: torch.Tensor, choice: Any) -> None:
        """Adds each token's weighted sum of those that are held. `values` may be `residual` itself."""


class TorchExperts:
    def __init__(
        self, router: Router, gate_up: Stack, down: Stack, activation: Activation, held: range | None = None
    ) -> None:
        """The router knows all experts. The stacks have those that are `held`."""
        self._held = held or range(len(router.weight))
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
        outputs = [self._apply(expert, rows) for expert, rows in zip(used.tolist(), inputs, strict=True)]
        if outputs:
            by_token = torch.cat(outputs)[order.argsort()].unflatten(0, experts.shape)
            residual += (by_token * weights[:, :, None]).sum(1)

    def _apply(self, expert: int, rows: torch.Tensor) -> torch.Tensor:
        if expert not in self._held:
            return torch.zeros_like(rows)
        place = expert - self._held.start
        return self._down.multiply(place, activate(self._gate_up.multiply(place, rows), self._activation))


def read_gate_up(weights: Weights, name: str, spec: ExpertsSpec, held: Held, outer: int) -> Stack:
    """Each expert's gates, and then its ups."""
    experts, columns = held
    if not spec.is_fused:
        names = spec.projections.gate, spec.projections.up
        return _read_one_by_one(weights, name, experts, names, columns, outer)
    matrix = weights.read_stacked(f"{name}.gate_up_proj", experts, columns * 2, outer)
    bias = weights.read(f"{name}.gate_up_proj_bias", experts, columns * 2)
    order = torch.arange(2 * len(columns), device=weights.device).view(-1, 2).T.flatten()
    return Stack(matrix.with_rows(order), bias[:, order])


def read_down(weights: Weights, name: str, spec: ExpertsSpec, held: Held, outer: int) -> Stack:
    """An expert's bias goes with its first columns, so that the ranks' sum has it once."""
    experts, columns = held
    if not spec.is_fused:
        return _read_one_by_one(weights, name, experts, (spec.projections.down,), outer, columns)
    matrix = weights.read_stacked(f"{name}.down_proj", experts, outer, columns)
    return Stack(matrix, None if columns.start else weights.read(f"{name}.down_proj_bias", experts, outer))


def _read_one_by_one(
    weights: Weights, name: str, experts: Share, projections: tuple[str, ...], outputs: Size, inputs: Size
) -> Stack:
    names = [{f"{name}.{expert}.{each}": outputs for each in projections} for expert in experts.members]
    return Stack(weights.read_experts(names, inputs))
