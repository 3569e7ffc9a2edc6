"""The half of a layer that works on each token alone, as a `feed_forward_spec` describes it.

Each class adds this rank's part of the result, which the layer sums over the TENSOR group.
"""

from dataclasses import replace

import torch

from fmha_serve.models.checkpoint.weights import Weights
from fmha_serve.models.experts import Experts, Held, TorchExperts, read_down, read_gate_up
from fmha_serve.models.feed_forward_spec import DenseSpec, ExpertsSpec, Latent
from fmha_serve.models.gathered_experts import GatheredExperts
from fmha_serve.models.model_config import ModelConfig
from fmha_serve.models.parts import FeedForward, load_norm
from fmha_serve.models.products.linear import Norm, load_linear
from fmha_serve.models.products.split_products import of_columns
from fmha_serve.models.routing import load_router
from fmha_serve.models.sharding import column_unit


class Mlp:
    def __init__(self, config: ModelConfig, weights: Weights, layer: str, spec: DenseSpec) -> None:
        name, outer = f"{layer}.{spec.name}", config.hidden_size
        inner = weights.ranks.mapping.columns(spec.width, column_unit(config))
        sizes = {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}
        self._gate_up = load_linear(weights, sizes, outer, spec.has_bias)
        self._activation = spec.activation
        self.down = load_linear(weights, {f"{name}.down_proj": outer}, inner, spec.has_bias)

    def inner(self, values: torch.Tensor, norm: Norm | None) -> torch.Tensor:
        return self._gate_up.gated(values, norm, self._activation)

    def add_to(self, residual: torch.Tensor, values: torch.Tensor, norm: Norm | None) -> None:
        self.down.add_to(residual, self.inner(values, norm))


class MixtureOfExperts:
    def __init__(self, config: ModelConfig, weights: Weights, layer: str, spec: ExpertsSpec) -> None:
        name = f"{layer}.{spec.name}"
        self._experts = _load_experts(config, weights, name, spec)
        if weights.ranks.data.size > 1:
            self._experts = GatheredExperts(self._experts, weights.ranks)
        if spec.latent:
            self._experts = _LatentExperts(config, weights, name, spec.latent, self._experts)
        self._shared = Mlp(config, weights, layer, spec.shared) if spec.shared else None

    def add_to(self, residual: torch.Tensor, values: torch.Tensor, norm: Norm | None) -> None:
        normed, choice = self._experts.route(values, norm)
        if self._shared is None:
            self._experts.add_to(residual, normed, choice)
            return
        # First, since its weights can be fetched while the router runs, and `normed` may be `residual`.
        inner = self._shared.inner(normed, None)
        self._experts.add_to(residual, normed, choice)
        self._shared.down.add_to(residual, inner)


class _LatentExperts:
    """Experts that work at another width than the stream's."""

    def __init__(
        self, config: ModelConfig, weights: Weights, name: str, latent: Latent, experts: Experts
    ) -> None:
        self._experts = experts
        self._down = load_linear(weights, {f"{name}.{latent.down}": latent.width}, config.hidden_size)
        self._norm = (
            load_norm(config, weights, f"{name}.{latent.norm}", latent.width) if latent.norm else None
        )
        own = weights.ranks.mapping.columns(latent.width, column_unit(config))
        self._up = of_columns(load_linear(weights, {f"{name}.{latent.up}": config.hidden_size}, own), own)
        self._group = weights.ranks.tensor

    def route(self, values: torch.Tensor, norm: Norm | None) -> tuple[torch.Tensor, object]:
        return self._experts.route(values, norm)

    def add_to(self, residual: torch.Tensor, values: torch.Tensor, choice: object) -> None:
        narrow = self._down(values)
        total = torch.zeros_like(narrow)
        self._experts.add_to(total, narrow, choice)
        self._group.sum(total)  # the norm is of the whole sum
        self._up.add_to(residual, self._norm(total) if self._norm else total)


def _load_experts(config: ModelConfig, weights: Weights, name: str, spec: ExpertsSpec) -> Experts:
    router, mapping = load_router(weights, name, spec, config.hidden_size), weights.ranks.mapping
    outer = spec.latent.width if spec.latent else config.hidden_size
    held = Held(mapping.experts(spec.num_experts), mapping.expert_columns(spec.width, column_unit(config)))
    stacks = (read(weights, f"{name}.experts", spec, held, outer) for read in (read_gate_up, read_down))
    if weights.device.type == "cpu":
        gate_up, down = stacks
        return TorchExperts(router, gate_up, down, spec.activation, held.experts.members)
    from fmha_serve.models.gpu_experts import load_gpu_experts  # a CPU install has no Triton

    own = replace(spec, width=len(held.columns))
    return load_gpu_experts(router, stacks, own, outer, weights.dtype, held.experts.members)


def load_feed_forward(config: ModelConfig, weights: Weights, layer: str, number: int) -> FeedForward:
    """`layer` is the start of its tensors' names, and `number` its place in the checkpoint."""
    spec = config.feed_forward(number)
    if isinstance(spec, DenseSpec):
        return Mlp(config, weights, layer, spec)
    return MixtureOfExperts(config, weights, layer, spec)
