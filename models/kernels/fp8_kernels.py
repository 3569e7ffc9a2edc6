"""`Fp8Linear` on SM89 and later: one kernel rounds the activations, after a norm if any, and one multiplies.

The product is computed transposed. The weights then fill the tensor core's 64 rows, and a few tokens only
its narrow side. On Hopper, cuBLAS takes over where there are many tokens and it has the layout.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fmha_serve.core import overlap
from fmha_serve.kvcache.codecs import E4M3_MAX
from fmha_serve.models.products.fp8 import Fp8Linear
from fmha_serve.models.products.fp8_scales import BLOCK, FP8, SMALLEST_PEAK, Scales
from fmha_serve.models.products.linear import Norm

_BLOCK, _E4M3_MAX, _SMALLEST_PEAK = map(tl.constexpr, (BLOCK, E4M3_MAX, SMALLEST_PEAK))

_TOKEN_MULTIPLE = 16
"""Rounded activations are padded with zeros to this. cuBLAS wants its scales' rows 16 bytes apart."""


class Tile(NamedTuple):
    tokens: int
    outputs: int
    blocks_per_step: int
    num_warps: int
    num_stages: int


TILES = (Tile(16, 64, 2, 4, 4), Tile(64, 64, 1, 4, 5), Tile(128, 128, 1, 8, 3))
"""A step takes the first that holds all its tokens, or else the last."""

CUBLAS_ABOVE_TOKENS = 64


@triton.jit(do_not_specialize=["num_tokens"])
def round_to_fp8(
    values, gain, rounded, scales, num_tokens,
    EPS: tl.constexpr, WIDTH: tl.constexpr, BLOCKS: tl.constexpr, HAS_SPANS: tl.constexpr,
    OVERLAPPED: tl.constexpr,
):  # fmt: skip
    """One program for each token. `scales` is [span, token]."""
    overlap.let_next_kernel_start(OVERLAPPED)
    token, blocks = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCKS)
    channels = blocks[:, None] * _BLOCK + tl.arange(0, _BLOCK)[None, :]
    live = channels < WIDTH
    overlap.wait_for_earlier_kernels(OVERLAPPED)
    x = tl.load(values + token * WIDTH + channels, live & (token < num_tokens), 0.0).to(tl.float32)
    if gain is not None:
        x *= tl.load(gain + channels, live, 0.0).to(tl.float32) * tl.rsqrt(tl.sum(x * x) / WIDTH + EPS)
    if HAS_SPANS:
        peaks = tl.maximum(tl.max(tl.abs(x), 1), _SMALLEST_PEAK)
        tl.store(scales + blocks * tl.num_programs(0) + token, peaks / _E4M3_MAX, blocks * _BLOCK < WIDTH)
        x = x * (_E4M3_MAX / peaks[:, None])
    else:
        peak = tl.maximum(tl.max(tl.abs(x)), _SMALLEST_PEAK)
        tl.store(scales + token, peak / _E4M3_MAX)
        x *= _E4M3_MAX / peak
    tl.store(rounded + token * WIDTH + channels, x.to(tl.float8e4nv), live)


@triton.jit(do_not_specialize=["num_tokens", "num_spans", "accumulates"])
def multiply_fp8(
    rounded, token_scales, weight, weight_scales, bias, out,
    num_tokens, padded_tokens, num_outputs, num_inputs, num_spans, accumulates,
    HAS_SPANS: tl.constexpr, ROWS_PER_SCALE: tl.constexpr, TOKENS: tl.constexpr, OUTPUTS: tl.constexpr,
    BLOCKS_PER_STEP: tl.constexpr, STAGES: tl.constexpr, OVERLAPPED: tl.constexpr,
):  # fmt: skip
    """The sizes are not compiled in, so the projections of a model share their compilations."""
    overlap.let_next_kernel_start(OVERLAPPED)
    tokens = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    outputs = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    # Past an edge, rows are read again and their results dropped.
    read_tokens, read_outputs = tokens % padded_tokens, outputs % num_outputs
    channels = tl.arange(0, _BLOCK)
    weight += read_outputs[:, None].to(tl.int64) * num_inputs + channels[None, :]
    rounded += read_tokens[None, :].to(tl.int64) * num_inputs + channels[:, None]
    weight_scales += read_outputs // ROWS_PER_SCALE * num_spans
    token_scales += read_tokens
    total = tl.zeros((OUTPUTS, TOKENS), tl.float32)
    overlap.wait_for_earlier_kernels(OVERLAPPED)
    for step in tl.range(tl.cdiv(num_inputs, BLOCKS_PER_STEP * _BLOCK), num_stages=STAGES):
        for within in tl.static_range(BLOCKS_PER_STEP):
            block = step * BLOCKS_PER_STEP + within
            live = block * _BLOCK + channels < num_inputs
            w = tl.load(weight + block * _BLOCK, live[None, :], 0.0)
            x = tl.load(rounded + block * _BLOCK, live[:, None], 0.0)
            if HAS_SPANS:
                span = tl.minimum(block, num_spans - 1)
                scale = (
                    tl.load(weight_scales + span)[:, None]
                    * tl.load(token_scales + span * padded_tokens)[None, :]
                )
                total += tl.dot(w, x) * scale
            else:  # Hopper's tensor cores add FP8 products with fewer bits than FP32 has
                total = tl.dot(w, x, total, max_num_imprecise_acc=_BLOCK)
    if not HAS_SPANS:
        total *= tl.load(weight_scales)[:, None] * tl.load(token_scales)[None, :]
    if bias is not None:
        total += tl.load(bias + read_outputs).to(tl.float32)[:, None]
    out += tokens[None, :].to(tl.int64) * num_outputs + outputs[:, None]
    is_inside = (tokens < num_tokens)[None, :] & (outputs < num_outputs)[:, None]
    total += tl.load(out, is_inside & (accumulates != 0), 0.0).to(tl.float32)
    tl.store(out, total, is_inside)


class GpuFp8Linear(Fp8Linear):
    def __init__(self, weight: torch.Tensor, scales: Scales, bias: torch.Tensor | None) -> None:
        super().__init__(weight, scales, bias)
        self._suits_cublas = _suits_cublas(weight, scales)

    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        return self._multiply(values)

    def normed(self, values: torch.Tensor, norm: Norm | None) -> torch.Tensor:
        return self._multiply(values, norm)

    def add_to(self, residual: torch.Tensor, values: torch.Tensor) -> None:
        self._multiply(values, residual=residual)

    def _multiply(
        self, values: torch.Tensor, norm: Norm | None = None, residual: torch.Tensor | None = None
    ) -> torch.Tensor:
        num_tokens, (outputs, inputs), spans = len(values), self.weight.shape, self.scales.num_spans
        rounded, token_scales = _round(values, norm, spans)
        if self._suits_cublas and num_tokens > CUBLAS_ABOVE_TOKENS and values.dtype == torch.bfloat16:
            by_token = token_scales.T if spans > 1 else token_scales.view(-1, 1)
            by_output = self.scales.values.T if spans > 1 else self.scales.values.view(1, -1)
            out = torch._scaled_mm(rounded, self.weight.T, by_token, by_output, out_dtype=values.dtype)[
                :num_tokens
            ]
            if self.bias is not None:
                out += self.bias
            return out if residual is None else residual.add_(out)
        out = values.new_empty(num_tokens, outputs) if residual is None else residual
        tile = next((each for each in TILES if num_tokens <= each.tokens), TILES[-1])
        multiply_fp8[triton.cdiv(num_tokens, tile.tokens), triton.cdiv(outputs, tile.outputs)](
            rounded, token_scales, self.weight, self.scales.values, self.bias, out,
            num_tokens, len(rounded), outputs, inputs, spans, int(residual is not None),
            spans > 1, self.scales.rows_per_scale, tile.tokens, tile.outputs, tile.blocks_per_step,
            tile.num_stages, num_warps=tile.num_warps, **overlap.launch_options(),
        )  # fmt: skip
        return out


def _round(values: torch.Tensor, norm: Norm | None, spans: int) -> tuple[torch.Tensor, torch.Tensor]:
    num_tokens, width = values.shape
    padded = num_tokens + -num_tokens % _TOKEN_MULTIPLE
    rounded, scales = (
        values.new_empty(padded, width, dtype=FP8),
        values.new_empty(spans, padded, dtype=torch.float32),
    )
    gain, eps = norm or (None, 0.0)
    blocks = triton.next_power_of_2(triton.cdiv(width, BLOCK))
    round_to_fp8[(padded,)](
        values, gain, rounded, scales, num_tokens, eps, width, blocks, spans > 1,
        num_warps=min(max(blocks // 4, 1), 16), **overlap.launch_options(),
    )  # fmt: skip
    return rounded, scales


def _suits_cublas(weight: torch.Tensor, scales: Scales) -> bool:
    """It has these layouts on SM90 alone, from CUDA 12.9 on."""
    if not weight.is_cuda or torch.cuda.get_device_capability(weight.device) != (9, 0):
        return False
    if tuple(map(int, str(torch.version.cuda).split("."))) < (12, 9):
        return False
    outputs, inputs = weight.shape
    if scales.num_spans == 1:
        return scales.rows_per_scale == 1 and outputs % 16 == inputs % 16 == 0
    # It reads block scales four at a time. torch does not check that, and the result would be wrong.
    return scales.rows_per_scale == BLOCK and inputs % (4 * BLOCK) == 0
