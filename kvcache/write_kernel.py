"""The write path on a GPU. `store_rows` scales, encodes and stores, here and in the decoder's RoPE kernel.

It gives the same bytes as `codecs`. E4M3 is rounded in FP32 arithmetic, since SM80 cannot convert to it.
Layouts are explicit, so that one thread holds a whole NVFP4 block.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fmha_serve.core.case import Dtype, ScaleOrder
from fmha_serve.core.tensors import TORCH_DTYPES
from fmha_serve.kvcache.codecs import PEAK_LEVELS
from fmha_serve.kvcache.layout import PoolLayout
from fmha_serve.kvcache.pools import LayerPages

HEADS_PER_PROGRAM = 8
_ROWS = gl.constexpr(HEADS_PER_PROGRAM)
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


def warps_for(layout: PoolLayout) -> int:
    return max(1, min(4, HEADS_PER_PROGRAM * triton.next_power_of_2(layout.head_dim) // 512))


def write_kv_fused(
    pages: LayerPages, slots: torch.Tensor, keys: torch.Tensor, values: torch.Tensor | None = None
) -> None:
    layout = pages.layout
    _write_kv[len(keys), triton.cdiv(layout.num_kv_heads, HEADS_PER_PROGRAM)](
        (keys, keys.stride(0), 1 / pages.keys.scale),
        (values, 0 if values is None else values.stride(0), 1 / pages.values.scale),
        pages.keys.as_pointers,
        pages.values.as_pointers,
        slots,
        F=page_format(layout),
        num_warps=warps_for(layout),
    )


@gluon.jit
def _write_kv(keys, values, key_pool, value_pool, slots, F: gl.constexpr):
    token, first_head = gl.program_id(0).to(gl.int64), gl.program_id(1) * _ROWS
    place = (gl.load(slots + token), first_head)
    store_rows(key_pool, load_rows(keys[0] + token * keys[1], first_head, F), keys[2], place, F, False)
    if values[0] is not None:
        x = load_rows(values[0] + token * values[1], first_head, F)
        store_rows(value_pool, x, values[2], place, F, F.INTERLEAVED)


@gluon.constexpr_function
def row_layout(columns, per_thread, warps):
    lanes = max(1, min(32, columns // per_thread))
    return gl.BlockedLayout([1, per_thread], [32 // lanes, lanes], [warps, 1], [1, 0])


@gluon.jit
def indices(COLUMNS: gl.constexpr, PER_THREAD: gl.constexpr):
    """A program's heads as [row, 1], and columns as [1, column], of which a thread holds adjacent ones."""
    LAYOUT: gl.constexpr = row_layout(COLUMNS, PER_THREAD, gl.num_warps())
    rows, columns = (
        gl.arange(0, _ROWS, gl.SliceLayout(1, LAYOUT)),
        gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT)),
    )
    return rows[:, None], columns[None, :]


@gluon.jit
def load_rows(heads, first_head, F: gl.constexpr):
    """Some of one token's KV heads."""
    rows, dims = indices(F.BLOCK_DIM, 16)
    rows += first_head
    return gl.load(heads + rows * F.HEAD_DIM + dims, (rows < F.KV_HEADS) & (dims < F.HEAD_DIM), other=0)


@gluon.jit
def store_rows(pool, x, factor, place, F: gl.constexpr, INTERLEAVED: gl.constexpr):
    """Stores `x` [head, channel] times `factor`. `place` is the token's slot and the first of the heads."""
    x = gl.convert_layout(x, row_layout(F.BLOCK_DIM, 16, gl.num_warps())).to(gl.float32) * factor
    x = in_range(x, F.LARGEST)
    if pool[1] is not None:
        codes, scales = _encode_nvfp4(x)
        _store(pool[1], scales, place, F, 16, INTERLEAVED)
        _store(pool[0], codes, place, F, 2, False)
    else:
        if pool[0].dtype.element_ty == gl.uint8:
            x = e4m3_bytes(x)
        _store(pool[0], x, place, F, 1, False)


@gluon.jit
def _store(pool, x, place, F: gl.constexpr, CHANNELS: gl.constexpr, INTERLEAVED: gl.constexpr):
    """Each column of `x` stands for CHANNELS channels."""
    WIDTH: gl.constexpr = F.HEAD_DIM // CHANNELS
    slot, first_head = place
    rows, columns = indices(x.shape[1], 16 // CHANNELS)
    heads, token = first_head + rows, (slot % F.PAGE).to(gl.int32)
    within = token // 4 * (4 * WIDTH) + 4 * columns + token % 4 if INTERLEAVED else token * WIDTH + columns
    page = pool + (slot - token) * (F.KV_HEADS * WIDTH)
    x = gl.convert_layout(x.to(pool.dtype.element_ty), rows.type.layout)
    gl.store(
        page + (heads * (F.PAGE * WIDTH) + within), x, (slot >= 0) & (heads < F.KV_HEADS) & (columns < WIDTH)
    )


@triton.jit
def in_range(x, LARGEST: tl.constexpr):
    return tl.clamp(tl.where(x == x, x, 0.0), -LARGEST, LARGEST)


@triton.jit
def e4m3_bytes(x):
    return _e4m3_bits(_round_to_e4m3(tl.abs(x))) | (x.to(tl.int32, bitcast=True) >> 24 & 0x80)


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
