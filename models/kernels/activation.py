"""The activations of `feed_forward_spec`, for any kernel that holds gates and ups in FP32."""

from dataclasses import astuple
from functools import cache

import triton
import triton.language as tl

from fmha_serve.models.feed_forward_spec import Activation


@cache
def as_constant(activation: Activation) -> tuple[object, ...]:
    """The ACTIVATION of `activated`: the class's name, and then its fields."""
    return tuple(map(tl.constexpr, (type(activation).__name__, *astuple(activation))))


@triton.jit
def activated(gate, up, ACTIVATION: tl.constexpr, QUICKLY: tl.constexpr = False):
    """QUICKLY, a sigmoid takes one special function and not two, and is right to 11 bits."""
    if ACTIVATION[0] == "ClampedSwiGlu":
        LIMIT: tl.constexpr = ACTIVATION[1]
        gate = tl.minimum(gate, LIMIT, tl.PropagateNan.ALL)
        up = tl.clamp(up, -LIMIT, LIMIT, tl.PropagateNan.ALL)
        return gate * _sigmoid(gate * ACTIVATION[2], QUICKLY) * (up + 1)
    elif ACTIVATION[0] == "Situ":
        capped = _capped(gate, ACTIVATION[1], QUICKLY) * _capped(up, ACTIVATION[2], QUICKLY)
        return capped * _sigmoid(gate, QUICKLY)
    elif QUICKLY:
        half = gate * 0.5
        return (half * _quick_tanh(half) + half) * up
    else:
        return gate * tl.sigmoid(gate) * up


@triton.jit
def _quick_tanh(x):
    return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)


@triton.jit
def _sigmoid(x, QUICKLY: tl.constexpr):
    return _quick_tanh(x * 0.5) * 0.5 + 0.5 if QUICKLY else tl.sigmoid(x)


@triton.jit
def _capped(x, LIMIT: tl.constexpr, QUICKLY: tl.constexpr):
    return LIMIT * (_quick_tanh(x * (1 / LIMIT)) if QUICKLY else _tanh(x * (1 / LIMIT)))


@triton.jit
def _tanh(x):
    """Near zero the sigmoid's form loses its leading bits, and the series is exact to FP32."""
    squared = x * x
    return tl.where(squared < 0.01, x + x * squared * (squared * (2 / 15) - 1 / 3), 2 * tl.sigmoid(2 * x) - 1)
