"""Matrix products, each with the steps around it that a kernel may fuse."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from types import ModuleType
from typing import NamedTuple

import torch
import torch.nn.functional as F

from fmha_serve.models import torch_ops
from fmha_serve.models.weights import Weights


def ops_for(device: torch.device) -> ModuleType:
    if device.type == "cpu":
        return torch_ops
    from fmha_serve.models import triton_ops  # a CPU install has no Triton

    return triton_ops


class Norm(NamedTuple):
    """An RMS norm."""

    weight: torch.Tensor
    eps: float

    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        normed: torch.Tensor = ops_for(self.weight.device).rms_norm(values, self.weight, self.eps)
        return normed


class Linear(ABC):
    """A format of weights gives `__call__`, and overrides what it can do in fewer launches.

    Values are contiguous [token, input].
    """

    @abstractmethod
    def __call__(self, values: torch.Tensor) -> torch.Tensor: ...

    def normed(self, values: torch.Tensor, norm: Norm | None) -> torch.Tensor:
        return self(norm(values) if norm else values)

    def gated(self, values: torch.Tensor, norm: Norm | None) -> torch.Tensor:
        """silu(gate) * up, where the outputs of `normed` are the gates and then the ups."""
        gated: torch.Tensor = ops_for(values.device).silu_and_mul(self.normed(values, norm))
        return gated

    def add_to(self, residual: torch.Tensor, values: torch.Tensor) -> None:
        residual += self(values)


class PlainLinear(Linear):
    """Weights [output, input] in the model's own dtype."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None = None) -> None:
        self.weight = weight
        self.bias = bias

    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        return F.linear(values, self.weight, self.bias)

    def add_to(self, residual: torch.Tensor, values: torch.Tensor) -> None:
        if self.bias is not None:
            residual += self.bias
        residual.addmm_(values, self.weight.T)


def plain_linear(weight: torch.Tensor, bias: torch.Tensor | None = None) -> PlainLinear:
    if weight.is_cuda and weight.element_size() == 2 and torch.cuda.get_device_capability() == (9, 0):
        from fmha_serve.models.hopper_linear import HopperLinear

        return HopperLinear(weight, bias)
    return PlainLinear(weight, bias)


def load_linear(weights: Weights, outputs: Mapping[str, int], inputs: int, has_bias: bool = False) -> Linear:
    """Fuses the named projections, which take one input, into one matrix product."""
    from fmha_serve.models.fp8 import load_fp8_linear  # it builds on this module

    bias = weights.read_fused({f"{name}.bias": size for name, size in outputs.items()}) if has_bias else None
    rows_by_name = {f"{name}.weight": size for name, size in outputs.items()}
    return load_fp8_linear(weights, outputs, inputs, bias) or plain_linear(
        weights.read_fused(rows_by_name, inputs), bias
    )
