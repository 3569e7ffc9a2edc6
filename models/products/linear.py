"""Matrix products, each with the steps around it that a kernel may fuse."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from types import ModuleType
from typing import NamedTuple

import torch
import torch.nn.functional as F

from fmha_serve.core.mapping import Share, Size
from fmha_serve.models import torch_ops
from fmha_serve.models.checkpoint.weights import Weights
from fmha_serve.models.feed_forward_spec import SWIGLU, Activation
from fmha_serve.models.products.matrix import Matrix, WeightFormat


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

    def gated(self, values: torch.Tensor, norm: Norm | None, activation: Activation = SWIGLU) -> torch.Tensor:
        """The outputs of `normed` are the gates and then the ups."""
        gated: torch.Tensor = ops_for(values.device).activate(self.normed(values, norm), activation)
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


class PackedLinear(Linear):
    """MXFP8, MXFP4 or NVFP4 weights, decoded at each use. Activations are not rounded."""

    def __init__(self, matrix: Matrix, bias: torch.Tensor | None = None) -> None:
        self.matrix = matrix
        self.bias = bias

    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        return F.linear(values, self.matrix.decode(values.dtype), self.bias)


def plain_linear(weight: torch.Tensor, bias: torch.Tensor | None = None) -> PlainLinear:
    if weight.is_cuda and weight.element_size() == 2 and torch.cuda.get_device_capability() == (9, 0):
        from fmha_serve.models.products.hopper_linear import HopperLinear

        return HopperLinear(weight, bias)
    return PlainLinear(weight, bias)


def linear_of(matrix: Matrix, bias: torch.Tensor | None, dtype: torch.dtype) -> Linear:
    """`dtype` is that of the activations."""
    if matrix.format is WeightFormat.PLAIN:
        return plain_linear(matrix.values, bias)
    if matrix.format is WeightFormat.FP8:
        from fmha_serve.models.products.fp8 import fp8_linear  # it builds on this module

        return fp8_linear(matrix, bias, dtype)
    if not matrix.values.is_cuda or dtype.itemsize != 2:
        return PackedLinear(matrix, bias)
    from fmha_serve.models.products.packed_products import GpuPackedLinear  # a CPU install has no Triton

    return GpuPackedLinear(matrix, bias)


def load_linear(
    weights: Weights, outputs: Mapping[str, Size], inputs: Size, has_bias: bool = False
) -> Linear:
    """Fuses the named projections, which take one input, into one matrix product.

    Where ranks share the inputs out, their results are summed, so only the first has the bias.
    """
    has_bias = has_bias and not Share.of(inputs).start
    bias = weights.read_fused({f"{name}.bias": size for name, size in outputs.items()}) if has_bias else None
    return linear_of(weights.read_matrix(outputs, inputs), bias, weights.dtype)
