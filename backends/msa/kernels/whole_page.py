"""Loads one head's page into registers and unpacks it, for the Gluon kernels."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fmha_serve.backends.native.kernels.unpack import pair_order, unpack_rows


@gluon.jit
def load_page(side, cache_row, last_key, PAIRS: gl.constexpr, LANES: gl.constexpr, G: gl.constexpr):
    """Its words and block scales, with zeros after `last_key`. LANES lanes share a key, by eights."""
    WORDS: gl.constexpr = G.HEAD_DIM // (2 * PAIRS)
    LAYOUT: gl.constexpr = gl.BlockedLayout(
        [1, 4 // PAIRS], [32 // LANES, LANES], [gl.num_warps(), 1], [1, 0]
    )
    keys = gl.arange(0, G.PAGE, gl.SliceLayout(1, LAYOUT))[:, None]
    offsets = keys * WORDS + gl.arange(0, WORDS, gl.SliceLayout(0, LAYOUT))[None, :]
    words = gl.load(
        side[0].to(gl.pointer_type(gl.int32)) + cache_row * WORDS + offsets, keys <= last_key, other=0
    )
    scales = words  # only NVFP4 has any
    if PAIRS == 4:
        scales = gl.load(side[1] + cache_row * (WORDS // 2) + offsets // 2, keys <= last_key, other=0)
    return words, scales


@gluon.jit
def unpack_page(page, dtype: gl.constexpr, PAIRS: gl.constexpr, G: gl.constexpr):
    """[key, channel], with channels in their own order. Quantized values are exact in BF16 and in FP16."""
    tile = unpack_rows(page[0], page[1], dtype if PAIRS == 1 else gl.float16, PAIRS, G.HAS_FP8)
    return pair_order(tile, PAIRS, True).to(dtype)
