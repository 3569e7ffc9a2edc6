"""What the kernels share: their tables of work, and the steps from raw projections to the delta rule's terms.

Rows and channels are index tensors of any shapes that broadcast, so Triton and Gluon kernels both call these.
A channel counts across heads.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fmha_serve.backends.recurrent.query import LENGTH_EPS
from fmha_serve.backends.recurrent.spans import FIELDS
from fmha_serve.core.batch import NULL_PAGE

_FIELDS = tl.constexpr(FIELDS)
_LENGTH_EPS = tl.constexpr(LENGTH_EPS)
_LOG2_E = tl.constexpr(1.4426950408889634)
_NULL_PAGE = tl.constexpr(NULL_PAGE)

QUERY, KEY, VALUE = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


class Shape(NamedTuple):
    HEADS: tl.constexpr
    DIM: tl.constexpr
    TAPS: tl.constexpr


class Layer(NamedTuple):
    """A `DeltaQuery` but for its strengths, and the layer's pages. `decay_floor` is 0 where there is none."""

    inputs: tl.tensor
    inputs_stride: tl.tensor
    forget: tl.tensor
    forget_stride: tl.tensor
    gate: tl.tensor
    gate_stride: tl.tensor
    conv: tl.tensor
    decay_bias: tl.tensor
    decay_rate: tl.tensor
    decay_floor: tl.tensor
    norm_gain: tl.tensor
    norm_eps: tl.tensor
    states: tl.tensor
    histories: tl.tensor


class Span(NamedTuple):
    """A row of a table from `spans`."""

    first_row: tl.tensor
    length: tl.tensor
    page: tl.tensor
    reads_page: tl.tensor
    writes_page: tl.tensor
    place: tl.tensor


@triton.jit
def read_span(table, number):
    at = table + (1 + number) * _FIELDS
    first_row, page = tl.load(at).to(tl.int64), tl.load(at + 2).to(tl.int64)
    is_real = page != _NULL_PAGE
    return Span(first_row, tl.load(at + 1), page, is_real & (tl.load(at + 3) > 0), is_real, tl.load(at + 4))


@triton.jit
def sigmoid(values):
    root = tl.rsqrt(1 + tl.exp2(values * -_LOG2_E))  # a division would also check its range
    return root * root


@triton.jit
def _history_at(layer, span, tap, S: tl.constexpr):
    return layer.histories + (span.page * (S.TAPS - 1) + tap) * (3 * S.HEADS * S.DIM)


@triton.jit
def _load_inputs(layer, span, tokens, part, channels, is_live, S: tl.constexpr):
    """Tokens count from the span's first. Those before it are in the page, or else zero."""
    in_step = layer.inputs + (span.first_row + tokens) * layer.inputs_stride
    rows = tl.where(tokens >= 0, in_step, _history_at(layer, span, tokens + (S.TAPS - 1), S))
    return tl.load(rows + channels + part * S.HEADS * S.DIM, is_live & ((tokens >= 0) | span.reads_page), 0.0)


@triton.jit
def convolve(layer, span, tokens, part, channels, S: tl.constexpr):
    """Queries, keys or values in FP32, and zero beyond the span's end."""
    total = 0.0
    for tap in tl.static_range(S.TAPS):
        inputs = _load_inputs(
            layer, span, tokens + (tap + 1 - S.TAPS), part, channels, tokens < span.length, S
        )
        total += inputs.to(tl.float32) * tl.load(layer.conv + (tap * 3 + part) * S.HEADS * S.DIM + channels)
    return total * sigmoid(total)


@triton.jit
def inverse_length(squares):
    return tl.rsqrt(squares + _LENGTH_EPS)


@triton.jit
def log2_decay(layer, span, tokens, head, channels):
    """Zero beyond the span's end."""
    is_live = tokens < span.length
    raw = tl.load(layer.forget + (span.first_row + tokens) * layer.forget_stride + channels, is_live, 0.0)
    z = raw.to(tl.float32) + tl.load(layer.decay_bias + channels)
    rate = tl.load(layer.decay_rate + head)
    if layer.decay_floor < 0:
        decay = layer.decay_floor * _LOG2_E * sigmoid(rate * z)
    else:
        z *= _LOG2_E
        decay = -rate * (tl.maximum(z, 0) + tl.log2(1 + tl.exp2(-tl.abs(z))))
    return tl.where(is_live, decay, 0)


@triton.jit
def load_gate(layer, span, tokens, channels):
    at = layer.gate + (span.first_row + tokens) * layer.gate_stride + channels
    return tl.load(at, tokens < span.length, 0.0)


@triton.jit
def output_scale(squares, layer, S: tl.constexpr):
    """What norms S q, from its sum of squares. It holds the query's factor of 1 / sqrt(dim) too."""
    return tl.rsqrt(squares / S.DIM + layer.norm_eps * S.DIM)


@triton.jit
def state_at(layer, span, head, value_dims, key_dims, S: tl.constexpr):
    return layer.states + (span.page * S.HEADS + head) * (S.DIM * S.DIM) + (value_dims * S.DIM + key_dims)


@triton.jit
def load_last_inputs(layer, span, channels, S: tl.constexpr):
    """Some may come from the page, so a barrier belongs between this and `store_last_inputs`."""
    last_inputs = ()
    for row in tl.static_range((S.TAPS - 1) * 3):
        token = span.length + (row // 3 + 1 - S.TAPS)
        last_inputs += (_load_inputs(layer, span, token, row % 3, channels, span.writes_page, S),)
    return last_inputs


@triton.jit
def store_last_inputs(last_inputs, layer, span, channels, S: tl.constexpr):
    for row in tl.static_range((S.TAPS - 1) * 3):
        at = _history_at(layer, span, row // 3, S) + channels + row % 3 * S.HEADS * S.DIM
        tl.store(at, last_inputs[row], span.writes_page)
