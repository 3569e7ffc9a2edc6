"""The write path on a GPU. `store_rows` scales, encodes and stores, here and in the decoder's RoPE kernel.

It gives the same bytes as `codecs`. E4M3 is rounded in FP32 arithmetic, since SM80 cannot convert to it.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fmha_serve.core.case import Dtype, ScaleOrder
from fmha_serve.core.tensors import TORCH_DTYPES
from fmha_serve.kvcache.codecs import PEAK_LEVELS
from fmha_serve.kvcache.layout import PoolLayout
from fmha_serve.kvcache.pools import LayerPages

VALUES_PER_PROGRAM = 1024
_PLAIN, _WIDE, _CLIPPED = (tl.constexpr(1 / level) for level in PEAK_LEVELS)


class PageFormat(NamedTuple):
    """What a kernel that writes pages is compiled for."""

    KV_HEADS: int
    HEAD_DIM: int
    BLOCK_DIM: int  # HEAD_DIM, padded to a power of two
    PAGE: int
    LARGEST: float
    INTERLEAVED: bool  # the block scales of values


@cache
def page_format(layout: PoolLayout) -> PageFormat:
    largest = torch.finfo(TORCH_DTYPES[Dtype.FP32 if layout.kv_dtype.is_quantized else layout.kv_dtype]).max
    sizes = layout.num_kv_heads, layout.head_dim, triton.next_power_of_2(layout.head_dim), layout.page_size
    return PageFormat(*map(tl.constexpr, (*sizes, largest, layout.scale_order is ScaleOrder.INTERLEAVED)))


def write_kv_fused(pages: LayerPages, slots: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> None:
    layout = pages.layout
    rows = max(1, VALUES_PER_PROGRAM // triton.next_power_of_2(layout.head_dim))
    num_rows = len(keys) * layout.num_kv_heads
    _write_kv[(triton.cdiv(num_rows, rows), 2)](
        (keys, keys.stride(0), 1 / pages.keys.scale),
        (values, values.stride(0), 1 / pages.values.scale),
        pages.keys.as_pointers,
        pages.values.as_pointers,
        slots,
        num_rows,
        F=page_format(layout),
        ROWS=rows,
    )


@triton.jit(do_not_specialize=["num_rows"])
def _write_kv(keys, values, key_pool, value_pool, slots, num_rows, F: tl.constexpr, ROWS: tl.constexpr):
    """A row is one head of one token. A program takes some rows of the keys, or of the values."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    tokens, heads = (rows // F.KV_HEADS).to(tl.int64), rows % F.KV_HEADS
    slot = tl.load(slots + tokens, rows < num_rows, other=-1)
    if tl.program_id(1) == 0:
        x = load_rows(keys[0] + tokens * keys[1] + heads * F.HEAD_DIM, rows < num_rows, F)
        store_rows(key_pool, x, keys[2], slot, heads, F, False)
    else:
        x = load_rows(values[0] + tokens * values[1] + heads * F.HEAD_DIM, rows < num_rows, F)
        store_rows(value_pool, x, values[2], slot, heads, F, F.INTERLEAVED)


@triton.jit
def load_rows(starts, real, F: tl.constexpr):
    dims = tl.arange(0, F.BLOCK_DIM)[None, :]
    return tl.load(starts + dims, real & (dims < F.HEAD_DIM), other=0)


@triton.jit
def store_rows(pool, x, factor, slot, heads, F: tl.constexpr, INTERLEAVED: tl.constexpr):
    """Stores `x` [row, channel] times `factor`. It skips rows with no slot, or past the last head."""
    HEAD_DIM: tl.constexpr = F.HEAD_DIM
    first_row, place = (slot // F.PAGE * F.KV_HEADS + heads) * F.PAGE, slot % F.PAGE
    real = (slot >= 0) & (heads < F.KV_HEADS)
    x = x.to(tl.float32) * factor
    x = tl.clamp(tl.where(x == x, x, 0.0), -F.LARGEST, F.LARGEST)
    WIDTH: tl.constexpr = HEAD_DIM if pool[1] is None else HEAD_DIM // 2
    if pool[1] is not None:
        x, scales = _encode_nvfp4(x)
        BLOCKS: tl.constexpr = HEAD_DIM // 16
        blocks = tl.arange(0, scales.shape[1])[None, :]
        offsets = (
            place // 4 * (4 * BLOCKS) + 4 * blocks + place % 4 if INTERLEAVED else place * BLOCKS + blocks
        )
        tl.store(pool[1] + first_row * BLOCKS + offsets, scales, real & (blocks < BLOCKS))
    elif pool[0].dtype.element_ty == tl.uint8:
        x = _e4m3_bits(_round_to_e4m3(tl.abs(x))) | (x.to(tl.int32, bitcast=True) >> 24 & 0x80)
    columns = tl.arange(0, x.shape[1])[None, :]
    tl.store(pool[0] + (first_row + place) * WIDTH + columns, x, real & (columns < WIDTH))


@triton.jit
def _encode_nvfp4(x):
    blocks = x.reshape(x.shape[0], x.shape[1] // 16, 16)
    sizes = tl.abs(blocks)
    scales = _best_scales(tl.minimum(sizes, 6 * 448.0))
    unit = scales[:, :, None]
    # Counts the midpoints between E2M1 magnitudes that a value has passed. Ties go to even codes.
    codes = (blocks < 0).to(tl.int32) * 8
    codes += (sizes > 0.25 * unit).to(tl.int32) + (sizes >= 0.75 * unit).to(tl.int32)
    codes += (sizes > 1.25 * unit).to(tl.int32) + (sizes >= 1.75 * unit).to(tl.int32)
    codes += (sizes > 2.5 * unit).to(tl.int32) + (sizes >= 3.5 * unit).to(tl.int32)
    codes += (sizes > 5 * unit).to(tl.int32)
    even, odd = codes.reshape(x.shape[0], x.shape[1] // 2, 2).split()
    return even | odd << 4, _e4m3_bits(scales)


@triton.jit
def _best_scales(sizes):
    peaks = tl.max(sizes, 2)
    sizes = _keep_bits(sizes, peaks[:, :, None], 9)
    plain, plain_error = _try_scale(sizes, peaks * _PLAIN)
    wide, wide_error = _try_scale(sizes, peaks * _WIDE)
    clipped, clipped_error = _try_scale(sizes, peaks * _CLIPPED)
    better = tl.where(wide_error < plain_error, wide, plain)
    return tl.where(clipped_error < tl.minimum(plain_error, wide_error), clipped, better)


@triton.jit
def _try_scale(sizes, unrounded):
    scales = _round_to_e4m3(unrounded)
    # An inexact reciprocal can only move a value across a midpoint, where both errors are equal.
    levels = tl.minimum(sizes * (1 / tl.maximum(scales, 2.0**-9))[:, :, None], 6.0)
    errors = sizes - _keep_bits(levels, tl.maximum(levels, 1.0), 1) * scales[:, :, None]
    return scales, tl.sum(errors * errors, 2)


@triton.jit
def _round_to_e4m3(sizes):
    sizes = tl.minimum(sizes, 448.0)
    return _keep_bits(sizes, tl.maximum(sizes, 2.0**-6), 3)


@triton.jit
def _keep_bits(sizes, leader, BITS: tl.constexpr):
    """Rounds to even, `BITS` bits below the leading bit of `leader`. The rest fall out of an FP32 sum."""
    power = (leader.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    shift = power * 2.0 ** (23 - BITS)
    return (sizes + shift) - shift


@triton.jit
def _e4m3_bits(sizes):
    """The byte of a magnitude that E4M3 holds exactly. FP16 has the same bits, 2^8 lower."""
    return (sizes * 2.0**-8).to(tl.float16).to(tl.int16, bitcast=True).to(tl.int32) >> 7
