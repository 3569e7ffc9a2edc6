"""Matrix products for a few tokens, which are bound by reading the weights.

No kernel writes weights, so a program asks for its share of them before it waits for its input. Memory
then stays busy across launches, and while small kernels such as a lone request's attention run.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fmha_serve.core import overlap
from fmha_serve.models.feed_forward_spec import Activation
from fmha_serve.models.kernels.activation import activated, as_constant
from fmha_serve.models.triton_ops import rms_norm

_LINES_AHEAD = tl.constexpr(16)
"""Of each row, this many runs of 64 bytes go to L2 before a program for several tokens waits."""


class Shape(NamedTuple):
    """What a kernel is compiled for."""

    OUTPUTS: int
    INPUTS: int
    GATED: bool  # the weights have OUTPUTS gates, and then OUTPUTS ups
    ADDS: bool  # the result is added to what `out` holds
    ROWS: int  # of the weights, for each program
    COLUMNS: int  # of the weights, for each step


def most_tokens(height: int) -> int:
    """Up to here we beat cuBLAS. Every program reads all tokens, so a short matrix has too few for more."""
    return 64 if height >= 6144 else 32


def thin_product(
    values: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    norm: tuple[torch.Tensor, float] | None = None,
    activation: Activation | None = None,
    add_to: torch.Tensor | None = None,
) -> torch.Tensor:
    """Norms `values`, multiplies, adds the bias, gates, and adds the result to `add_to`."""
    num_tokens, outputs = len(values), len(weight) // (2 if activation else 1)
    out = values.new_empty(num_tokens, outputs) if add_to is None else add_to
    tokens = 1 if num_tokens == 1 else max(32, triton.next_power_of_2(num_tokens))
    num_programs, options = _launch(*weight.shape, activation, add_to is not None, tokens == 1)
    if num_tokens == 1:
        _one_token_product[(num_programs,)](values, weight, bias, out, *(norm or (None, 0.0)), **options)
    else:
        values = rms_norm(values, *norm) if norm else values
        _few_tokens_product[(num_programs,)](values, weight, bias, out, num_tokens, TOKENS=tokens, **options)
    return out


@cache
def _launch(
    height: int, inputs: int, activation: Activation | None, adds: bool, is_one: bool
) -> tuple[int, dict[str, object]]:
    width, gated = max(16, triton.next_power_of_2(inputs)), activation is not None
    rows, columns, options = 64, min(128, width), {"num_warps": 4, "num_stages": 5}
    if is_one:  # 64 weights for each thread
        rows = max((8192 if width <= 2048 else 16384) // width, 1 + gated)
        warps = min(16, rows * width // 2048)
        columns, options = min(256 * warps, width), {"num_warps": warps}
    shape = Shape(*map(tl.constexpr, (height // (1 + gated), inputs, gated, adds, rows, columns)))
    compiled_in = {"S": shape, "ACTIVATION": activation and as_constant(activation)}
    return -(-height // rows), {**compiled_in, **options, **overlap.launch_options()}


@triton.jit
def _one_token_product(
    values, weight, bias, out, gains,
    EPS: tl.constexpr, S: tl.constexpr, ACTIVATION: tl.constexpr, OVERLAPPED: tl.constexpr,
):  # fmt: skip
    """A program holds all of its weights in registers."""
    STEPS: tl.constexpr = (S.INPUTS + S.COLUMNS - 1) // S.COLUMNS
    overlap.let_next_kernel_start(OVERLAPPED)
    rows, columns = _weight_rows(S), tl.arange(0, S.COLUMNS)[None, :]
    starts = weight + rows[:, None].to(tl.int64) * S.INPUTS
    tiles, factors, xs = (), (), ()
    for step in tl.static_range(STEPS):
        tiles += (_load_columns(starts, step * S.COLUMNS + columns, S, "evict_first"),)
        if gains is not None:
            factors += (_load_columns(gains, step * S.COLUMNS + columns, S, ""),)
    overlap.wait_for_earlier_kernels(OVERLAPPED)
    for step in tl.static_range(STEPS):
        xs += (_load_columns(values, step * S.COLUMNS + columns, S, ""),)
    earlier = _earlier_outputs(out, 1, 1, S)
    sums = tl.zeros([S.ROWS, S.COLUMNS // 8], tl.float32)
    squares = tl.zeros([1, S.COLUMNS], tl.float32)
    for step in tl.static_range(STEPS):
        x = xs[step].to(tl.float32)
        if gains is not None:
            squares += x * x
            x *= factors[step].to(tl.float32)
        sums += tl.sum((tiles[step].to(tl.float32) * x).reshape(S.ROWS, S.COLUMNS // 8, 8), 2)
    totals = tl.sum(sums, 1)[None, :]
    if gains is not None:
        totals *= tl.rsqrt(tl.sum(squares, 1) / S.INPUTS + EPS)[:, None]
    _finish(totals, rows, bias, earlier, S, ACTIVATION)


@triton.jit(do_not_specialize=["num_tokens"])
def _few_tokens_product(
    values, weight, bias, out, num_tokens,
    S: tl.constexpr, ACTIVATION: tl.constexpr, TOKENS: tl.constexpr, OVERLAPPED: tl.constexpr,
):  # fmt: skip
    """A program streams its rows through the tensor cores."""
    overlap.let_next_kernel_start(OVERLAPPED)
    rows, columns = _weight_rows(S), tl.arange(0, S.COLUMNS)[None, :]
    starts = weight + rows[:, None].to(tl.int64) * S.INPUTS
    overlap.prefetch(starts + tl.minimum(tl.arange(0, _LINES_AHEAD)[None, :] * 32, S.INPUTS - 1))
    tokens = tl.minimum(tl.arange(0, TOKENS), num_tokens - 1)[:, None]
    overlap.wait_for_earlier_kernels(OVERLAPPED)
    earlier = _earlier_outputs(out, num_tokens, TOKENS, S)
    totals = tl.zeros([S.ROWS, TOKENS], tl.float32)
    for first in range(0, S.INPUTS, S.COLUMNS):
        x = _load_columns(values + tokens * S.INPUTS, first + columns, S, "")
        tile = _load_columns(starts, first + columns, S, "evict_first")
        totals = tl.dot(tile, x.T, totals)
    _finish(totals.T, rows, bias, earlier, S, ACTIVATION)


@triton.jit
def _weight_rows(S: tl.constexpr):
    """With gating, each gate is followed by its up. Rows past the end repeat the last."""
    rows = tl.program_id(0) * S.ROWS + tl.arange(0, S.ROWS)
    if S.GATED:
        return tl.minimum(rows // 2, S.OUTPUTS - 1) + rows % 2 * S.OUTPUTS
    else:
        return tl.minimum(rows, S.OUTPUTS - 1)


@triton.jit
def _load_columns(starts, columns, S: tl.constexpr, EVICTION: tl.constexpr):
    if S.INPUTS % S.COLUMNS:
        return tl.load(starts + columns, columns < S.INPUTS, 0.0, eviction_policy=EVICTION)
    else:
        return tl.load(starts + columns, eviction_policy=EVICTION)


@triton.jit
def _earlier_outputs(out, num_tokens, TOKENS: tl.constexpr, S: tl.constexpr):
    """Where the program's outputs go, which of them exist, and what they are added to."""
    WIDTH: tl.constexpr = S.ROWS // 2 if S.GATED else S.ROWS
    tokens, outputs = tl.arange(0, TOKENS)[:, None], tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)[None, :]
    at, real = out + tokens * S.OUTPUTS + outputs, (tokens < num_tokens) & (outputs < S.OUTPUTS)
    return at, real, tl.load(at, real) if S.ADDS else 0.0


@triton.jit
def _finish(totals, rows, bias, earlier, S: tl.constexpr, ACTIVATION: tl.constexpr):
    """Stores `totals` [token, row]."""
    at, real, addends = earlier
    if bias is not None:
        totals += tl.load(bias + rows)[None, :].to(tl.float32)
    if S.GATED:
        gate, up = totals.reshape(totals.shape[0], S.ROWS // 2, 2).split()
        totals = activated(gate, up, ACTIVATION)
    tl.store(at, totals + addends, real)
