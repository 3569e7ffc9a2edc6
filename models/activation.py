"""What an MLP makes of its gates and ups. `kernels.activation` computes the same inside kernels."""

import torch
import torch.nn.functional as F

from fmha_serve.models.feed_forward_spec import Activation, ClampedSwiGlu, Situ


def activate(gate_up: torch.Tensor, activation: Activation) -> torch.Tensor:
    """From [token, gate | up], computed in FP32."""
    gate, up = gate_up.float().chunk(2, dim=-1)
    match activation:
        case ClampedSwiGlu(limit, alpha):
            gate = gate.clamp(max=limit)
            result = gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + 1)
        case Situ(gate_limit, up_limit):
            result = _capped(gate, gate_limit) * torch.sigmoid(gate) * _capped(up, up_limit)
        case _:
            result = F.silu(gate) * up
    return result.to(gate_up.dtype)


def _capped(values: torch.Tensor, limit: float) -> torch.Tensor:
    return limit * torch.tanh(values / limit)
