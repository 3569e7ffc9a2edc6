"""Launches the products over packed weights, for one matrix or for each token's experts."""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl

from fmha_serve.core import overlap
from fmha_serve.models.feed_forward_spec import SWIGLU, Activation
from fmha_serve.models.kernels.activation import as_constant
from fmha_serve.models.kernels.lone_product import lone_product
from fmha_serve.models.kernels.routing import Choice, Queues, Rule
from fmha_serve.models.kernels.tiled_product import tiled_product
from fmha_serve.models.kernels.tiles import Shape
from fmha_serve.models.products.linear import Linear, Norm
from fmha_serve.models.products.matrix import Matrix
from fmha_serve.models.products.packed_tilings import Tiling, is_hopper, lone_tiling, tiled_tiling
from fmha_serve.models.products.packing import TILE_ROWS, Coding, Packed, pack

MOST_LONE_TOKENS = 2
"""Up to here each token reads the weights by itself. What they share comes from L2."""


def multiply_lone(
    values: torch.Tensor,
    weight: Packed,
    out: torch.Tensor,
    activation: Activation | None = None,
    adds: bool = False,
    choice: Choice | None = None,
    rule: Rule | None = None,
) -> None:
    tiling, options = _lone_options(weight.coding, activation, adds, rule)
    lone_product[len(out), weight.coding.tiles * tiling.slices](
        values.view(torch.int32), weight.tensors, out, choice, **options
    )


def multiply_tiled(
    values: torch.Tensor,
    weight: Packed,
    out: torch.Tensor,
    activation: Activation | None = None,
    adds: bool = False,
    queues: Queues | None = None,
    rule: Rule | None = None,
) -> None:
    num_tokens = len(values) if queues is None else queues.members.shape[1]
    tiling, options = _tiled_options(
        weight.coding, triton.next_power_of_2(num_tokens), activation, adds, rule
    )
    # Each queue may end in a tile with just one token.
    queue_count = min(len(out), rule.HELD if rule else 1)
    height = queue_count + (len(out) - queue_count) // tiling.tokens
    grid = (height * triton.cdiv(weight.coding.tiles, tiling.tiles),)
    tiled_product[grid](values, weight.tensors, out, queues, num_tokens, **options)


def constants(values: Any) -> Any:
    """A named tuple, to be compiled into a kernel."""
    return values and type(values)(*map(tl.constexpr, values))


@cache
def _lone_options(
    coding: Coding, activation: Activation | None, adds: bool, rule: Rule | None
) -> tuple[Tiling, dict[str, Any]]:
    top_k = rule.TOP_K if rule else 1
    rows, experts = (1, triton.next_power_of_2(top_k)) if adds else (top_k, 1)
    tiling = lone_tiling(coding, rows, experts)
    return tiling, {"SPLITS": tiling.warps // experts, **_options(coding, tiling, activation, adds, rule)}


@cache
def _tiled_options(
    coding: Coding, num_tokens: int, activation: Activation | None, adds: bool, rule: Rule | None
) -> tuple[Tiling, dict[str, Any]]:
    if rule:
        twice_the_mean = triton.cdiv(2 * num_tokens * rule.TOP_K, rule.EXPERTS)  # queues differ in length
        tiling = tiled_tiling(coding, min(num_tokens, twice_the_mean), rule.HELD)
    else:
        tiling = tiled_tiling(coding, num_tokens, 1)
    options = _options(coding, tiling, activation, adds, rule)
    return tiling, {"TOKENS": tiling.tokens, "ON_HOPPER": is_hopper(), **options}


def _options(
    coding: Coding, tiling: Tiling, activation: Activation | None, adds: bool, rule: Rule | None
) -> dict[str, Any]:
    sizes = tiling.tiles, tiling.units, tiling.slices, tiling.stages, tiling.stages + tiling.spare_stages
    return {
        "S": constants(Shape(*coding, coding.tiles, coding.units, *sizes)),
        "R": constants(rule),
        "ACTIVATION": activation and as_constant(activation),
        "ADDS": adds,
        "num_warps": tiling.warps,
        **overlap.launch_options(),
    }


class GpuPackedLinear(Linear):
    """`PackedLinear` on a GPU, for 16-bit activations."""

    def __init__(self, matrix: Matrix, bias: torch.Tensor | None = None) -> None:
        self._weight = pack(matrix, bias)
        self._outputs = self._weight.coding.outputs

    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        return self._multiply(values, values.new_empty(len(values), self._outputs))

    def gated(self, values: torch.Tensor, norm: Norm | None, activation: Activation = SWIGLU) -> torch.Tensor:
        if self._outputs % TILE_ROWS:  # the halves of a tile are then no gates and their ups
            return super().gated(values, norm, activation)
        out = values.new_empty(len(values), self._outputs // 2)
        return self._multiply(norm(values) if norm else values, out, activation)

    def add_to(self, residual: torch.Tensor, values: torch.Tensor) -> None:
        self._multiply(values, residual, adds=True)

    def _multiply(
        self,
        values: torch.Tensor,
        out: torch.Tensor,
        activation: Activation | None = None,
        adds: bool = False,
    ) -> torch.Tensor:
        if len(values):
            multiply = multiply_lone if len(values) <= MOST_LONE_TOKENS else multiply_tiled
            multiply(values, self._weight, out, activation, adds)
        return out
