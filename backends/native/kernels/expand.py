"""Copies quantized pages into 16-bit ones. Every value stays exact, in the unit that it unpacks to."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fmha_serve.backends.native.kernels.unpack import pair_order, unpack_rows
from fmha_serve.core import overlap


@gluon.jit
def expand_pages(keys, values, wide_keys, wide_values, page_ids, G: gl.constexpr, SIZE: gl.constexpr):
    """Page `page_ids[n]` becomes wide page n. A program takes SIZE adjacent values of each side."""
    PROGRAMS_PER_PAGE: gl.constexpr = G.KV_HEADS * G.PAGE * G.HEAD_DIM // SIZE
    page = gl.load(page_ids + gl.program_id(0) // PROGRAMS_PER_PAGE).to(gl.int64)
    first = (page * PROGRAMS_PER_PAGE + gl.program_id(0) % PROGRAMS_PER_PAGE) * SIZE
    overlap.let_next_kernel_start(G.OVERLAPPED)
    overlap.wait_for_earlier_kernels(G.OVERLAPPED)
    key_eights = _load_eights(keys, first, SIZE, G.KEY_PAIRS, G)
    value_eights = _load_eights(values, first, SIZE, G.VALUE_PAIRS, G)
    _, offsets = _offsets(SIZE, 8)
    gl.store(wide_keys + gl.program_id(0) * SIZE + offsets, key_eights)
    gl.store(wide_values + gl.program_id(0) * SIZE + offsets, value_eights)


@gluon.jit
def _offsets(SIZE: gl.constexpr, COLUMNS: gl.constexpr):
    """A thread holds whole rows, each of which stands for eight values. Gives rows, and places in them."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, COLUMNS], [32, 1], [4, 1], [1, 0])
    rows = gl.arange(0, SIZE // 8, gl.SliceLayout(1, LAYOUT))[:, None]
    return rows, rows * COLUMNS + gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def _load_eights(side, first, SIZE: gl.constexpr, PAIRS: gl.constexpr, G: gl.constexpr):
    rows, offsets = _offsets(SIZE, 4 // PAIRS)
    words = gl.load(side[0].to(gl.pointer_type(gl.int32)) + first // 8 * (4 // PAIRS) + offsets)
    scales = gl.load(side[1] + first // 16 + rows // 2) if PAIRS == 4 else words
    eights = pair_order(unpack_rows(words, scales, gl.float16, PAIRS, G.HAS_FP8), PAIRS, True)
    _, places = _offsets(SIZE, 8)
    return gl.convert_layout(eights, places.type.layout, assert_trivial=True)
