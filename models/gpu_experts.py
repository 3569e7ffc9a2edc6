"""`TorchExperts` on a GPU. No step waits for the host, so it runs under CUDA graphs.

A lone token takes three launches: norm and logits, gates and ups, and the last product with the sum.
More tokens join their experts' queues first, so that each expert's weights are read once.
"""

from collections.abc import Iterator
from itertools import starmap
from typing import Any, NamedTuple

import torch
import triton

from fmha_serve.core import overlap
from fmha_serve.core.errors import ConfigError
from fmha_serve.models.experts import Stack
from fmha_serve.models.feed_forward_spec import Activation, ExpertsSpec, Groups
from fmha_serve.models.kernels.router import add_shares, lone_logits, tiled_logits
from fmha_serve.models.kernels.routing import Choice, Queues, Rule, choose_experts
from fmha_serve.models.products.linear import Norm
from fmha_serve.models.products.packed_products import (
    MOST_LONE_TOKENS,
    constants,
    multiply_lone,
    multiply_tiled,
)
from fmha_serve.models.products.packed_tilings import MOST_WARPS
from fmha_serve.models.products.packing import Packed, pack
from fmha_serve.models.routing import Router

QUICK_CHOICE = 1024
"""Up to this many experts times slots, choosing in every program costs less than a launch for it."""

_TILE = 64
_PARTS, _MOST_TOKENS_IN_PARTS = 8, 1024
"""Few tokens give the router too few tiles, so its inputs are shared out as well."""

_CHANNELS = 1024
"""That one program of the weighted sum takes."""


class _Queued(NamedTuple):
    queues: Queues
    shares: torch.Tensor


class GpuExperts:
    def __init__(
        self,
        router: Router,
        gate_up: Packed,
        down: Packed,
        activation: Activation,
        dtype: torch.dtype,
        held: range | None = None,
    ) -> None:
        """The router knows all experts. The weights are of those that are `held`."""
        every = range(len(router.weight))
        held = held or every
        routing, groups = router.routing, router.routing.groups or Groups(1, 1)
        weighing = routing.scores == "softmax", routing.renormalises, float(routing.scale)
        grouping = groups.count, groups.kept, groups.ranked_by
        self._rule = Rule(len(every), routing.top_k, *weighing, *grouping, len(held))
        # Not compiled in, so that the ranks share their kernels.
        self._first_held = (
            None if held == every else router.weight.new_tensor([held.start], dtype=torch.int32)
        )
        self._constant_rule = constants(self._rule)
        self._terms = _as_terms(router.weight, dtype)
        self._bias = router.bias
        self._correction = router.correction
        self._gate_up = gate_up
        self._down = down
        self._activation = activation

    def route(self, values: torch.Tensor, norm: Norm | None) -> tuple[torch.Tensor, Any]:
        if not len(values):
            return values, None
        if len(values) <= MOST_LONE_TOKENS and self._rule.TOP_K <= MOST_WARPS:
            return self._route_lone(values, norm)
        normed = norm(values) if norm else values
        return normed, self._queue(normed)

    def add_to(self, residual: torch.Tensor, values: torch.Tensor, choice: Any) -> None:
        rule, (num_tokens, width) = self._rule, residual.shape
        inner = values.new_empty(num_tokens * rule.TOP_K, self._down.coding.inputs)
        if isinstance(choice, _Queued):
            results = values.new_empty(len(inner), width)
            multiply_tiled(values, self._gate_up, inner, self._activation, False, choice.queues, rule)
            multiply_tiled(inner, self._down, results, None, False, choice.queues, rule)
            add_shares[num_tokens, triton.cdiv(width, _CHANNELS)](
                results, choice.shares, residual, width, rule.TOP_K, rule.HELD < rule.EXPERTS, _CHANNELS,
                **overlap.launch_options(),
            )  # fmt: skip
        elif num_tokens:
            multiply_lone(values, self._gate_up, inner, self._activation, False, choice, rule)
            multiply_lone(inner, self._down, residual, None, True, choice, rule)

    def _route_lone(self, values: torch.Tensor, norm: Norm | None) -> tuple[torch.Tensor, Choice]:
        terms, experts, inputs = self._terms.shape
        normed, (gains, eps) = torch.empty_like(values) if norm else values, norm or (None, 0.0)
        choice, block = self._new_choice(len(values), 1), triton.next_power_of_2(inputs)
        rows = triton.next_power_of_2(triton.cdiv(experts, 256))
        lone_logits[triton.cdiv(experts, rows), len(values)](
            values, gains, normed, self._terms, self._bias, choice.logits,
            eps, experts, inputs, terms, rows, block,
            num_warps=min(max(block // 512, 1), 8), **overlap.launch_options(),
        )  # fmt: skip
        if experts * self._rule.TOP_K <= QUICK_CHOICE:
            return normed, choice
        return normed, self._choose(choice, None)

    def _queue(self, normed: torch.Tensor) -> _Queued:
        num_tokens, (terms, experts, inputs) = len(normed), self._terms.shape
        parts = min(_PARTS, triton.cdiv(inputs, _TILE)) if num_tokens <= _MOST_TOKENS_IN_PARTS else 1
        choice = self._new_choice(num_tokens, parts)
        queues = Queues(
            normed.new_empty(experts, dtype=torch.int32),
            normed.new_empty(experts, num_tokens, dtype=torch.int32),
        )
        tiled_logits[triton.cdiv(experts, _TILE), parts, triton.cdiv(num_tokens, _TILE)](
            normed, self._terms, self._bias, choice.logits, queues.counts, num_tokens,
            experts, inputs, terms, _TILE, num_stages=4, **overlap.launch_options(),
        )  # fmt: skip
        return _Queued(queues, self._choose(choice, queues).shares)

    def _new_choice(self, num_tokens: int, parts: int) -> Choice:
        values = self._terms.new_empty(num_tokens, parts, self._rule.EXPERTS, dtype=torch.float32)
        return Choice(values, self._correction, self._first_held)

    def _choose(self, choice: Choice, queues: Queues | None) -> Choice:
        num_tokens, parts, _ = choice.logits.shape
        shares = choice.logits.new_empty(num_tokens, self._rule.TOP_K)
        choice = choice._replace(experts=torch.empty_like(shares, dtype=torch.int32), shares=shares)
        choose_experts[(num_tokens,)](
            choice, queues, parts, _PARTS if queues else 1, self._constant_rule,
            num_warps=1, **overlap.launch_options(),
        )  # fmt: skip
        return choice


def load_gpu_experts(
    router: Router,
    stacks: Iterator[Stack],
    spec: ExpertsSpec,
    outer: int,
    dtype: torch.dtype,
    held: range | None = None,
) -> GpuExperts:
    """`stacks` reads each when it is asked, so only one is ever held twice."""
    if dtype.itemsize != 2:
        raise ConfigError(f"On a GPU, experts compute in 16 bits, not {dtype}. Set dtype to bfloat16.")
    if outer % 8 or spec.width % 8:
        raise ConfigError(
            f"On a GPU, the widths of experts must be multiples of 8, but config.json gives {outer} and "
            f"{spec.width}. Serve this model with --device cpu."
        )
    gate_up, down = starmap(pack, stacks)
    return GpuExperts(router, gate_up, down, spec.activation, dtype, held)


def _as_terms(weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Tensor cores take an FP32 router as its rounding and the rest, which hold 16 bits or more of it."""
    rounded = weight.to(dtype)
    return rounded[None] if weight.dtype == dtype else torch.stack([rounded, (weight - rounded).to(dtype)])
