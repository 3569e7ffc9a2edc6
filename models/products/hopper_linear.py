"""Picks, for each number of tokens, the fastest product on SM90. The rules come from an H100."""

import torch

from fmha_serve.models.feed_forward_spec import SWIGLU, Activation
from fmha_serve.models.kernels.gated_product import MIN_TOKENS, gated_product
from fmha_serve.models.kernels.thin_products import most_tokens, thin_product
from fmha_serve.models.products.linear import Norm, PlainLinear


class HopperLinear(PlainLinear):
    """For 16-bit weights. Between few tokens and many, cuBLAS is the fastest."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None = None) -> None:
        super().__init__(weight, bias)
        self._most_thin = most_tokens(len(weight))
        self._fuses_gate = bias is None and len(weight) % 16 == 0 and weight.shape[1] % 8 == 0

    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        if len(values) <= self._most_thin:
            return thin_product(values, self.weight, self.bias)
        return super().__call__(values)

    def normed(self, values: torch.Tensor, norm: Norm | None) -> torch.Tensor:
        if len(values) <= self._most_thin:
            return thin_product(values, self.weight, self.bias, norm)
        return super().normed(values, norm)

    def gated(self, values: torch.Tensor, norm: Norm | None, activation: Activation = SWIGLU) -> torch.Tensor:
        if len(values) <= self._most_thin:
            return thin_product(values, self.weight, self.bias, norm, activation)
        if len(values) >= MIN_TOKENS and self._fuses_gate:
            return gated_product(norm(values) if norm else values, self.weight, activation)
        return super().gated(values, norm, activation)

    def add_to(self, residual: torch.Tensor, values: torch.Tensor) -> None:
        if len(values) <= self._most_thin:
            thin_product(values, self.weight, self.bias, add_to=residual)
        else:
            super().add_to(residual, values)
