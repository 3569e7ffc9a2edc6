"""What a recurrent layer hands to its kernel.

For each head, with a state S [value, key] that starts as zero:

    q, k, v = silu(conv(inputs)), with q and k scaled to length 1
    S = S diag(exp(g));  S += sigmoid(strength) (v - S k) k^T
    out = rms_norm(S q / sqrt(dim)) * sigmoid(gate)

The kernel also updates the request's page: S, and the convolution's last inputs.
"""

from dataclasses import dataclass

import torch

LENGTH_EPS = 1e-6
"""Added to the squared length of a query or key."""


@dataclass(frozen=True)
class DeltaWeights:
    """The tensors are contiguous and FP32."""

    conv: torch.Tensor
    """[tap, query | key | value, head, dim]. The last tap meets the current token."""

    decay_bias: torch.Tensor
    """[head, dim]. With z = forget + decay_bias, g = -decay_rate * softplus(z)."""

    decay_rate: torch.Tensor
    """[head]."""

    decay_floor: float | None
    """If it is given, g = decay_floor * sigmoid(decay_rate * z) instead."""

    norm_gain: torch.Tensor
    """[dim]."""

    norm_eps: float


@dataclass(frozen=True)
class DeltaQuery:
    """The tensors are raw projections in the layer's dtype, each with any token stride."""

    inputs: torch.Tensor
    """[token, query | key | value, head, dim]."""

    forget: torch.Tensor
    """[token, head, dim]."""

    strength: torch.Tensor
    """[token, head]."""

    gate: torch.Tensor
    """[token, head, dim]."""

    weights: DeltaWeights

    def __getitem__(self, tokens: slice) -> "DeltaQuery":
        return DeltaQuery(
            self.inputs[tokens], self.forget[tokens], self.strength[tokens], self.gate[tokens], self.weights
        )
