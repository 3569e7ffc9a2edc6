"""Turns the 32-bit words of a page into *pairs*: two 16-bit floats in a register, as tensor cores take them.

A word holds one pair of a 16-bit cache, two of an FP8 cache and four of an NVFP4 cache: PAIRS names
the format. Quantized values become FP16, exactly. NVFP4 pairs are channels (0, 4), (1, 5), (2, 6) and
(3, 7) of their word. Sorting them would cost as much as unpacking, so the queries are reordered instead.
"""

import triton
import triton.language as tl

NVFP4_UNIT = 2.0**-14
"""What an unpacked NVFP4 value has been multiplied by. FP16 still holds code * scale exactly."""

# Moves each nibble's sign to bit 15 and its other bits to 11..9, then applies the block scale.
_NVFP4 = tl.constexpr("""{
.reg .b32 sign, rest, even, odd, bits;
shl.b32 sign, $4, 4;
shl.b32 rest, $4, 1;
lop3.b32 even, sign, rest, 0x80808080, 0xe4;
shr.b32 rest, $4, 3;
lop3.b32 odd, $4, rest, 0x80808080, 0xe4;
shl.b32 bits, even, 8;
and.b32 bits, bits, 0x8e008e00;
mul.f16x2 $0, bits, $5;
shl.b32 bits, odd, 8;
and.b32 bits, bits, 0x8e008e00;
mul.f16x2 $1, bits, $5;
and.b32 bits, even, 0x8e008e00;
mul.f16x2 $2, bits, $5;
and.b32 bits, odd, 0x8e008e00;
mul.f16x2 $3, bits, $5;
}""")

_E4M3 = tl.constexpr("""{
.reg .b16 low, high;
mov.b32 {low, high}, $2;
cvt.rn.f16x2.e4m3x2 $0, low;
cvt.rn.f16x2.e4m3x2 $1, high;
}""")

# This costs nothing: ptxas folds it into the multiplication that follows.
_LOW_TWICE = tl.constexpr("""{
.reg .b16 low, high;
mov.b32 {low, high}, $1;
mov.b32 $0, {low, low};
}""")


@triton.jit
def unpack_pairs(words, scale_pairs, PAIRS: tl.constexpr, HAS_FP8: tl.constexpr):
    """Each word of [..., word] becomes PAIRS pairs. `scale_pairs` are NVFP4's, one for each word."""
    if PAIRS == 2:
        low, high = e4m3_pairs(words, HAS_FP8)
        words = interleave(low, high)
    elif PAIRS == 4:
        first, second, third, fourth = tl.inline_asm_elementwise(
            _NVFP4, "=&r,=&r,=&r,=&r,r,r", [words, scale_pairs], (tl.int32,) * 4, True, 1
        )
        words = interleave(interleave(first, third), interleave(second, fourth))
    return words


@triton.jit
def unpack_rows(words, block_scales, dtype: tl.constexpr, PAIRS: tl.constexpr, HAS_FP8: tl.constexpr):
    """[..., word] as [..., channel] in `pair_order`. `block_scales` are NVFP4's bytes, one for each word."""
    if PAIRS == 4:
        block_scales, _ = e4m3_pairs(block_scales.to(tl.int32), HAS_FP8)
        block_scales = tl.inline_asm_elementwise(_LOW_TWICE, "=r,r", [block_scales], tl.int32, True, 1)
    low, high = halves(unpack_pairs(words, block_scales, PAIRS, HAS_FP8), dtype)
    return interleave(low, high)


@triton.jit
def pair_order(tile, PAIRS: tl.constexpr, UNDO: tl.constexpr = False):
    """Puts the channels of [row, channel] in the order in which words unpack, or takes them out of it."""
    if PAIRS == 4:
        FIRST: tl.constexpr = 4 if UNDO else 2
        tile = tile.reshape(tile.numel // 8, FIRST, 8 // FIRST).permute(0, 2, 1).reshape(tile.shape)
    return tile


@triton.jit
def e4m3_pairs(words, HAS_FP8: tl.constexpr):
    """Bytes 0 and 1 of each word as a pair, and bytes 2 and 3."""
    if HAS_FP8:
        low, high = tl.inline_asm_elementwise(_E4M3, "=r,=r,r", [words], (tl.int32,) * 2, True, 1)
    else:
        low, high = (
            _widen_e4m3(pick_bytes(words, words, 0x1100)),
            _widen_e4m3(pick_bytes(words, words, 0x3322)),
        )
    return low, high


@triton.jit
def _widen_e4m3(words):
    """Bytes 1 and 3 as a pair, for SM80 and SM86. One bit lower they are FP16 numbers, 2^8 too small."""
    bits = words & -0x7FFF8000 | words >> 1 & 0x3F803F80
    return tl.inline_asm_elementwise("mul.f16x2 $0, $1, $2;", "=r,r,r", [bits, 0x5C005C00], tl.int32, True, 1)


@triton.jit
def pick_bytes(first, second, PICKS: tl.constexpr):
    """Each hex digit of PICKS takes a byte: 0 to 3 from `first`, 4 to 7 from `second`."""
    return tl.inline_asm_elementwise(
        "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [first, second, PICKS], tl.int32, True, 1
    )


@triton.jit
def halves(pairs, dtype: tl.constexpr):
    """The two floats of each pair. This costs nothing once they meet again in a product."""
    low, high = tl.inline_asm_elementwise(
        "mov.b32 {$0, $1}, $2;", "=h,=h,r", [pairs], (tl.int16,) * 2, True, 1
    )
    return low.to(dtype, bitcast=True), high.to(dtype, bitcast=True)


@triton.jit
def as_pairs(tile):
    """Adjacent 16-bit floats of [row, column] as pairs."""
    low, high = tile.to(tl.int16, bitcast=True).reshape(tile.shape[0], tile.shape[1] // 2, 2).split()
    return tl.inline_asm_elementwise("mov.b32 $0, {$1, $2};", "=r,h,h", [low, high], tl.int32, True, 1)


@triton.jit
def interleave(even, odd):
    both = tl.join(even, odd)
    return both.reshape(both.shape[:-2] + [2 * both.shape[-2]])  # noqa: RUF005 - Triton has no `*`
