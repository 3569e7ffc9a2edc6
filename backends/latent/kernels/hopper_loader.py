"""The warpgroup that fills the rings of the SM90 kernel for absorbed attention."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from fmha_serve.backends.native.kernels import paging, steps
from fmha_serve.backends.native.kernels.hopper_loader import await_room, report_filled
from fmha_serve.backends.native.kernels.unpack import unpack_rows
from fmha_serve.core import overlap


class Latents(NamedTuple):
    """Each half of the latent has its own ring, so that it is refilled as soon as its group is done."""

    left: Any
    rotary: Any  # tiles under the barriers of `left`
    right: Any


@gluon.jit
def load_latents(latents, pool, plan, G: gl.constexpr):
    """Each warp takes a quarter of a tile's tokens, which lies within one page."""
    TILE: gl.constexpr = latents.rotary.shape[1]
    LAYOUT: gl.constexpr = paging.row_layout([4, 1, 32], 4, 1)
    runs = gl.arange(0, 4, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT))) * (TILE // 4)
    segment = steps.first_segment(plan, G)
    count = 0
    while segment.num_tokens > 0:
        following = steps.next_segment(plan, segment, G)
        if G.KEY_PAIRS == 1:
            count = _copy_segment(latents, count, pool, segment, runs, G)
        else:
            count = _unpack_segment(latents, count, pool, segment, runs, G)
        segment = following
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _copy_segment(latents, count, pool, segment, runs, G: gl.constexpr):
    left, rotary, right = latents
    pages = steps.find_pages(segment, segment.first_key + runs, G)
    overlap.wait_for_earlier_kernels(G.OVERLAPPED)
    for start in range(segment.first_key, segment.end_key, rotary.shape[1]):
        place = paging.locate(pages, start + runs, segment, G)
        pages = steps.find_pages(segment, start + rotary.shape[1] + runs, G)
        slot = await_room(left, count)
        _copy(left.tiles.index(slot), pool, place, G)
        _copy(rotary.index(slot), pool + G.HEAD_DIM, place, G)
        async_copy.mbarrier_arrive(left.filled.index(slot), increment_count=False)
        await_room(right, count)
        _copy(right.tiles.index(slot), pool + G.HEAD_DIM // 2, place, G)
        async_copy.mbarrier_arrive(right.filled.index(slot), increment_count=False)
        count += 1
    return count


@gluon.jit
def _copy(tile, first, place, G: gl.constexpr):
    runs = tile.reshape([4, tile.shape[0] // 4, tile.shape[1]])
    paging.start_copy(runs, first, place, G.HEAD_DIM + G.EXTRA_DIM)


@gluon.jit
def _unpack_segment(latents, count, pool, segment, runs, G: gl.constexpr):
    """Shared memory has no room for packed tiles, so the next one waits in registers. A fence here would
    wait for it too, and is left to the group that reads the tile first."""
    left, rotary, right = latents
    TILE: gl.constexpr = rotary.shape[1]
    HALF: gl.constexpr = G.HEAD_DIM // 2
    starts = segment.first_key + runs
    place = paging.locate(steps.find_pages(segment, starts, G), starts, segment, G)
    pages = steps.find_pages(segment, starts + TILE, G)
    overlap.wait_for_earlier_kernels(G.OVERLAPPED)
    left_words = _load_words(left.tiles, pool, place, G)
    rotary_words = _load_words(rotary, pool + G.HEAD_DIM, place, G)
    right_words = _load_words(right.tiles, pool + HALF, place, G)
    for start in range(segment.first_key, segment.end_key, TILE):
        place = paging.locate(pages, start + TILE + runs, segment, G)
        pages = steps.find_pages(segment, start + 2 * TILE + runs, G)
        slot = await_room(left, count)
        _unpack(left.tiles.index(slot), left_words, G)
        _unpack(rotary.index(slot), rotary_words, G)
        report_filled(left, slot)
        left_words = _load_words(left.tiles, pool, place, G)
        rotary_words = _load_words(rotary, pool + G.HEAD_DIM, place, G)
        await_room(right, count)
        _unpack(right.tiles.index(slot), right_words, G)
        report_filled(right, slot)
        right_words = _load_words(right.tiles, pool + HALF, place, G)
        count += 1
    return count


@gluon.jit
def _load_words(tiles, first, place, G: gl.constexpr):
    """[run, token, word] for one of these tiles, and zero past the end."""
    # Eight lanes take 64 channels of a token, so that a warp's stores fall on different banks.
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1, 2], [1, 4, 8], [4, 1, 1], [2, 1, 0])
    tokens = paging.along(1, tiles.shape[1] // 4, LAYOUT)
    rows = paging.per_run(place[0], LAYOUT) + tokens
    words = first.to(gl.pointer_type(gl.int32)) + rows * ((G.HEAD_DIM + G.EXTRA_DIM) // 4)
    columns = paging.along(2, tiles.shape[2] // 4, LAYOUT)
    return gl.load(words + columns, tokens < paging.per_run(place[1], LAYOUT), other=0)


@gluon.jit
def _unpack(tile, words, G: gl.constexpr):
    tile.store(unpack_rows(words, None, gl.float16, G.KEY_PAIRS, G.HAS_FP8).reshape(tile.shape))
