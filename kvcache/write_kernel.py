"""The write path on a GPU: one launch scales, encodes and stores a step's keys and values.

It gives the same bytes as `codecs`. E4M3 is rounded in FP32 arithmetic, since SM80 cannot convert to it.
"""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents
from triton.language.target_info import cuda_capability_geq

from fmha_serve.core.case import ScaleOrder
from fmha_serve.kvcache.codecs import PEAK_LEVELS
from fmha_serve.kvcache.pools import LayerPages

VALUES_PER_PROGRAM = 1024
_PLAIN, _WIDE, _CLIPPED = (tl.constexpr(1 / level) for level in PEAK_LEVELS)


def write_kv_fused(pages: LayerPages, slots: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> None:
    layout = pages.layout
    block_dim = triton.next_power_of_2(layout.head_dim)
    rows = max(1, VALUES_PER_PROGRAM // block_dim)
    num_rows = len(slots) * layout.num_kv_heads
    _write_kv[(triton.cdiv(num_rows, rows), 2)](
        (keys, keys.stride(0), 1 / pages.keys.scale),
        (values, values.stride(0), 1 / pages.values.scale),
        pages.keys.as_pointers,
        pages.values.as_pointers,
        slots,
        num_rows,
        KV_HEADS=layout.num_kv_heads,
        HEAD_DIM=layout.head_dim,
        BLOCK_DIM=block_dim,
        PAGE=layout.page_size,
        ROWS=rows,
        LARGEST=torch.finfo(torch.float32 if layout.kv_dtype.is_quantized else pages.keys.data.dtype).max,
        INTERLEAVED=layout.scale_order is ScaleOrder.INTERLEAVED,
    )


@triton.jit(do_not_specialize=["num_rows"])
def _write_kv(
    keys, values, key_pool, value_pool, slots, num_rows,
    KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_DIM: tl.constexpr, PAGE: tl.constexpr,
    ROWS: tl.constexpr, LARGEST: tl.constexpr, INTERLEAVED: tl.constexpr,
):  # fmt: skip
    """A row is one head of one token. A program takes some rows of the keys, or of the values."""
    if cuda_capability_geq(9):
        gdc_launch_dependents()  # the attention kernel may read its plan while this one runs
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    tokens, heads = (rows // KV_HEADS).to(tl.int64), rows % KV_HEADS
    slot = tl.load(slots + tokens, rows < num_rows, other=-1)
    target = ((slot // PAGE * KV_HEADS + heads) * PAGE, slot % PAGE, slot >= 0)
    if tl.program_id(1) == 0:
        x = _load_scaled(keys, tokens, heads, rows < num_rows, HEAD_DIM, BLOCK_DIM, LARGEST)
        _store(key_pool, x, target, HEAD_DIM, False)
    else:
        x = _load_scaled(values, tokens, heads, rows < num_rows, HEAD_DIM, BLOCK_DIM, LARGEST)
        _store(value_pool, x, target, HEAD_DIM, INTERLEAVED)


@triton.jit
def _load_scaled(
    source, tokens, heads, real, HEAD_DIM: tl.constexpr, BLOCK_DIM: tl.constexpr, LARGEST: tl.constexpr
):
    pointer, stride, factor = source
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    x = tl.load(pointer + tokens * stride + heads * HEAD_DIM + dims, real & (dims < HEAD_DIM), other=0)
    x = x.to(tl.float32) * factor
    return tl.clamp(tl.where(x == x, x, 0.0), -LARGEST, LARGEST)


@triton.jit
def _store(pool, x, target, HEAD_DIM: tl.constexpr, INTERLEAVED: tl.constexpr):
    first_row, place, real = target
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
