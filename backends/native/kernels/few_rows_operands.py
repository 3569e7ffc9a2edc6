"""Turns the words that a thread has read, in the layouts of `few_rows_layouts`, into operands of `mma`."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fmha_serve.backends.native.kernels.few_rows_layouts import run_length
from fmha_serve.backends.native.kernels.unpack import (
    e4m3_pairs,
    halves,
    interleave,
    pick_bytes,
    unpack_pairs,
    unpack_rows,
)


@gluon.constexpr_function
def query_layout(warps, channels, pairs):
    """For [warp, row, channel]. A lane takes the runs of channels that it takes of the keys."""
    run = run_length(channels // (2 * pairs), False) * 2 * pairs
    return gl.BlockedLayout([1, 1, run], [1, 8, 4], [warps, 1, 1], [2, 1, 0])


@gluon.jit
def key_operand(words, scales, dtype: gl.constexpr, G: gl.constexpr):
    """[warp, token, channel]."""
    if G.KEY_PAIRS == 4:
        scales = gl.convert_layout(interleave(scales, scales), words.type.layout, assert_trivial=True)
    return key_order(unpack_rows(words, scales, dtype, G.KEY_PAIRS, G.HAS_FP8), G)


@gluon.jit
def value_operand(words, scales, dtype: gl.constexpr, G: gl.constexpr):
    """[warp, channel, token]. A pair is one channel of two tokens, so their words are shuffled together."""
    even, odd = _even_and_odd_tokens(words)
    if G.VALUE_PAIRS == 2:
        words = interleave(pick_bytes(even, odd, 0x5140), pick_bytes(even, odd, 0x7362))
    else:
        words = interleave(pick_bytes(even, odd, 0x5410), pick_bytes(even, odd, 0x7632))
    if G.VALUE_PAIRS == 4:
        even, odd = _even_and_odd_tokens(scales.to(gl.int32))
        scales, _ = e4m3_pairs(pick_bytes(even, odd, 0x4040), G.HAS_FP8)
        scales = interleave(scales, scales)
        scales = gl.convert_layout(interleave(scales, scales), words.type.layout)
    even, odd = halves(unpack_pairs(words, scales, G.VALUE_PAIRS, G.HAS_FP8), dtype)
    return interleave(
        value_order(even, G, False).permute(0, 2, 1), value_order(odd, G, False).permute(0, 2, 1)
    )


@gluon.jit
def _even_and_odd_tokens(tile):
    return tile.reshape(tile.shape[0], tile.shape[1] // 2, 2, tile.shape[2]).permute(0, 1, 3, 2).split()


@gluon.jit
def key_order(tile, G: gl.constexpr):
    """Deals lane c's runs of channels (the last axis) to places 2c and 2c + 1 of every 8."""
    PAIRS: gl.constexpr = run_length(tile.shape[2] // (2 * G.KEY_PAIRS), False) * G.KEY_PAIRS
    return tile.reshape(tile.numel // (8 * PAIRS), 4, PAIRS, 2).permute(0, 2, 1, 3).reshape(tile.shape)


@gluon.jit
def value_order(tile, G: gl.constexpr, UNDO: gl.constexpr):
    """Deals lane g's runs of channels (the last axis) to place g of every 8, or gathers them back."""
    RUN: gl.constexpr = run_length(tile.shape[2] // (2 * G.VALUE_PAIRS), True) * 2 * G.VALUE_PAIRS
    FIRST: gl.constexpr = RUN if UNDO else 8
    return tile.reshape(tile.numel // (8 * RUN), FIRST, 8 * RUN // FIRST).permute(0, 2, 1).reshape(tile.shape)
