"""Brings the tiles of `packing` into shared memory, and from there into an operand of the tensor cores.

Warp w of W takes a program's tiles w, w + W and so on. Each thread copies and reads only its own words.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fmha_serve.backends.native.kernels.paging import along, per_run
from fmha_serve.backends.native.kernels.renamed import async_load
from fmha_serve.backends.native.kernels.unpack import halves, interleave, pick_bytes
from fmha_serve.models.products import packing

UNIT = gl.constexpr(packing.UNIT)
_SCALE_BITS, _SCALE_BASE, _UNIT_SCALE = (
    gl.constexpr(half * 0x10001) for half in (packing.SCALE_BITS, packing.SCALE_BASE, packing.UNIT_SCALE)
)

# SM80 has no `mul` for BF16. Adding -0 changes nothing.
_TIMES = gl.constexpr("fma.rn.bf16x2 $0, $1, $2, $3;")
# This costs nothing: ptxas folds it into the multiplication that follows.
_EACH_TWICE = gl.constexpr("""{
.reg .b16 low, high;
mov.b32 {low, high}, $2;
mov.b32 $0, {low, low};
mov.b32 $1, {high, high};
}""")


class Shape(NamedTuple):
    """What a product is compiled for."""

    OUTPUTS: int
    INPUTS: int
    BITS: int
    GROUP: int
    ALL_TILES: int  # of one expert
    ALL_UNITS: int
    TILES: int  # that a program holds
    UNITS: int  # of each, in a step
    SLICES: int  # 2 if a program takes half of a tile's g, and the other lanes take the UNITS that follow
    STAGES: int
    INPUT_STAGES: int  # those past STAGES only take up room


@gluon.constexpr_function
def by_warp(warps, per_thread, lanes):
    """For [tile, run, word], where `lanes` threads share a run."""
    return gl.BlockedLayout([1, 1, per_thread], [1, 32 // lanes, lanes], [warps, 1, 1], [2, 1, 0])


@gluon.constexpr_function
def shared_by_lanes(warps, tiles, runs, words, *lane_steps):
    """For [tile, run, word], where the bits of a lane's number make these steps along the words."""

    def doubling(first, end):
        return [first << bit for bit in range((end // first).bit_length() - 1)]

    registers = [[0, 0, step] for step in doubling(1, words) if step not in lane_steps]
    registers += [[0, step, 0] for step in doubling(1, runs)] + [
        [step, 0, 0] for step in doubling(warps, tiles)
    ]
    lanes, by_warps = [[0, 0, step] for step in lane_steps], [[step, 0, 0] for step in doubling(1, warps)]
    return gl.DistributedLinearLayout(registers, lanes, by_warps, [], [tiles, runs, words])


@gluon.jit
def allocate(STAGES: gl.constexpr, RUNS: gl.constexpr, WORDS: gl.constexpr, S: gl.constexpr):
    LAYOUT: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [2, 1, 0])
    return gl.allocate_shared_memory(gl.int32, [STAGES, S.TILES, RUNS, WORDS], LAYOUT)


@gluon.jit
def tile_numbers(S: gl.constexpr):
    return gl.arange(0, S.TILES, gl.SliceLayout(1, gl.SliceLayout(2, by_warp(gl.num_warps(), 4, 32))))


@gluon.jit
def open_streams(weight, tiles, first_units, own_slice, S: gl.constexpr):
    """The words of these tiles, each from its own first unit on, and their scales if they have any.

    A stream is buffers [stage, tile, run, word], the first step's addresses, and the unit that each lies in.
    """
    RUNS: gl.constexpr = S.BITS // 4
    LAYOUT: gl.constexpr = by_warp(gl.num_warps(), 4, 32)
    tiles = tiles.to(gl.int64)
    firsts, words = _sliced(first_units, own_slice, 128, LAYOUT, S)
    runs = firsts * RUNS + along(1, S.UNITS * RUNS, LAYOUT)
    pointers = weight.words + per_run(tiles, LAYOUT) * (S.ALL_UNITS * RUNS * 128) + (runs * 128 + words)
    streams = ((allocate(S.STAGES, S.UNITS * RUNS, 128, S), pointers, runs // RUNS),)
    if S.GROUP:
        WORDS: gl.constexpr = 16 if S.GROUP == 16 else 8
        SHARING: gl.constexpr = 2 if S.GROUP > UNIT else 1
        SCALES: gl.constexpr = by_warp(gl.num_warps(), 4, WORDS // 4)
        firsts, words = _sliced(first_units, own_slice, WORDS, SCALES, S)
        units = firsts + along(1, S.UNITS, SCALES)
        spans = per_run(tiles, SCALES) * ((S.ALL_UNITS + SHARING - 1) // SHARING) + units // SHARING
        streams += ((allocate(S.STAGES, S.UNITS, WORDS, S), weight.scales + spans * WORDS + words, units),)
    return streams


@gluon.jit
def _sliced(first_units, own_slice, WORDS: gl.constexpr, LAYOUT: gl.constexpr, S: gl.constexpr):
    """For each word of a buffer's run: the first unit that it takes, and its place in the run there."""
    firsts, words = per_run(first_units, LAYOUT), along(2, WORDS, LAYOUT)
    if S.SLICES > 1:
        SHARE: gl.constexpr = WORDS // S.SLICES
        firsts, words = firsts + words // SHARE * S.UNITS, own_slice * SHARE + words % SHARE
    return firsts, words


@gluon.jit
def start_copy(streams, stage, passed, S: gl.constexpr):
    """Of the step that lies `passed` units on. Units past the end become zeros."""
    _start_copy(streams[0], stage, passed * (S.BITS * 32), S.ALL_UNITS - passed)
    if S.GROUP:
        spans = passed >> 1 if S.GROUP > UNIT else passed
        _start_copy(streams[1], stage, spans * (16 if S.GROUP == 16 else 8), S.ALL_UNITS - passed)


@gluon.jit
def _start_copy(stream, stage, offset, units_left):
    buffers, pointers, units = stream
    async_load(buffers.index(stage), pointers + offset, units < units_left)


@gluon.jit
def read(streams, stage, S: gl.constexpr):
    """A step's words and scales, in registers."""
    words = streams[0][0].index(stage).load(by_warp(gl.num_warps(), 4, 32))
    scales = words
    if S.GROUP:
        WORDS: gl.constexpr = 2 if S.GROUP == 16 else 1
        LAYOUT: gl.constexpr = shared_by_lanes(
            gl.num_warps(), S.TILES, S.UNITS, 8 * WORDS, 0, 0, WORDS, 2 * WORDS, 4 * WORDS
        )
        scales = streams[1][0].index(stage).load(LAYOUT)
    return words, scales


@gluon.jit
def unpack(step, dtype: gl.constexpr, S: gl.constexpr):
    """What `read` gave, as [tile * 16, input], but for the rows' scales."""
    pairs, scales = step
    pairs = _as_pairs(pairs, S.BITS)
    pairs = pairs.reshape(S.TILES, S.UNITS * S.BITS // 4, 8, 4, 32 // S.BITS, 2).permute(0, 5, 2, 1, 4, 3)
    ROWS: gl.constexpr = S.TILES * 16
    if S.BITS < 16:
        if S.GROUP:
            GROUP: gl.constexpr = min(S.GROUP, UNIT)
            pairs = pairs.reshape(ROWS, S.UNITS * UNIT // GROUP, GROUP // 2)
            factors = _scale_pairs(scales, S)
            factors = gl.convert_layout(factors, gl.SliceLayout(2, pairs.type.layout), assert_trivial=True)
            pairs = _times(pairs, factors[:, :, None])
        else:
            pairs = _times(pairs, _UNIT_SCALE)
    pairs = pairs.reshape(ROWS, S.UNITS * UNIT // 2)
    if S.BITS < 16 and dtype == gl.float16:
        low = (pairs << 16).to(gl.float32, bitcast=True).to(dtype)
        high = (pairs & -0x10000).to(gl.float32, bitcast=True).to(dtype)
    else:
        low, high = halves(pairs, dtype)
    return interleave(low, high)


@gluon.jit
def _as_pairs(words, BITS: gl.constexpr):
    """Makes the moves of `packing.MOVES`, in both halves of a word at once."""
    if BITS == 8:
        words = interleave(_kept(words, 0x87F0), _kept(words << 4, 0x80F0) | _kept(words >> 4, 0x0700))
    elif BITS == 4:
        # One multiplication makes the last pair's three shifts. No two bits meet, so nothing is carried.
        last = _kept(words >> 10, 0x001B) * (1 << 2 | 1 << 7 | 1 << 12)
        words = _kept(interleave(interleave(words, words << 6), interleave(words << 3, last)), 0x81C0)
    return words


@gluon.jit
def _kept(words, MASK: gl.constexpr):
    return words & (MASK * 0x10001 - (MASK >> 15 << 32))


@gluon.jit
def _times(pairs, factors):
    return gl.inline_asm_elementwise(_TIMES, "=r,r,r,r", [pairs, factors, -0x7FFF8000], gl.int32, True, 1)


@gluon.jit
def _scale_pairs(words, S: gl.constexpr):
    """[tile * 16, group], each scale twice in its register."""
    WORDS: gl.constexpr = words.shape[2] // 8
    if S.GROUP <= UNIT:
        words = gl.join(words, pick_bytes(words, words, 0x2103)) & _SCALE_BITS | _SCALE_BASE
    low, high = gl.inline_asm_elementwise(_EACH_TWICE, "=r,=r,r", [words], (gl.int32,) * 2, True, 1)
    HALVES: gl.constexpr = 2 if S.GROUP <= UNIT else 1
    pairs = gl.join(low, high).reshape(S.TILES, S.UNITS, 8, WORDS, 2, HALVES).permute(0, 4, 2, 1, 3, 5)
    return pairs.reshape(S.TILES * 16, S.UNITS * WORDS * HALVES)
