"""Scores blocks: for each token and index head, its largest product with a block's index keys.

Only blocks before a token's own are ever compared, and those are full and wholly visible. So there is
no mask, and no page's unwritten tail is read. The rows of a tile are its tokens times the index heads.
`scores` is FP32 [token of the chunk, head, block].
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fmha_serve.backends.msa.plan import PROGRAM_FIELDS, TILE_FIELDS
from fmha_serve.backends.native.kernels import steps
from fmha_serve.backends.native.kernels.many_rows import load_tile
from fmha_serve.core import overlap

_PROGRAM_FIELDS, _TILE_FIELDS = tl.constexpr(PROGRAM_FIELDS), tl.constexpr(TILE_FIELDS)


class Cursor(NamedTuple):
    tile: Any
    first_block: Any
    blocks_left: Any


class Tile(NamedTuple):
    first_row: Any
    first_token: Any
    num_tokens: Any
    first_block: Any
    end_block: Any
    page_ids: Any


@triton.jit(do_not_specialize=["programs_at"])
def score_blocks(
    index_heads, index_keys, scores, plan, programs_at, token_stride, width,
    G: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    rows, dims = tl.arange(0, ROWS), tl.arange(0, G.HEAD_DIM)[None, :]
    cursor = start_program(plan, programs_at, G)
    while cursor.blocks_left > 0:
        tile, cursor = take_tile(plan, cursor)
        # Pages are looked up a step early, or the pipeline would spend half of its stages on them.
        page = tl.load(tile.page_ids + tile.first_block)
        q = load_heads(index_heads, token_stride, tile, rows[:, None], dims, G)
        for block in range(tile.first_block, tile.end_block):
            cache_rows = page.to(tl.int64) * G.PAGE + tl.arange(0, G.PAGE)[:, None]
            page = tl.load(tile.page_ids + block + 1)
            if G.KEY_PAIRS == 2 and G.HAS_FP8:  # Triton converts these in the registers of the product
                k = tl.load(index_keys[0].to(tl.pointer_type(tl.float8e4nv)) + cache_rows * G.HEAD_DIM + dims)
            else:
                k = load_tile(index_keys, cache_rows, True, G.KEY_PAIRS, G)
            store_scores(tl.max(tl.dot(q, k.to(q.dtype).T), 1), scores, width, tile, rows, block, G)


@triton.jit
def start_program(plan, programs_at, G: tl.constexpr):
    overlap.let_next_kernel_start(G.OVERLAPPED)
    fields = plan + programs_at + tl.program_id(0) * _PROGRAM_FIELDS
    cursor = Cursor(plan + tl.load(fields), tl.load(fields + 1), tl.load(fields + 2))
    overlap.wait_for_earlier_kernels(G.OVERLAPPED)
    return cursor


@triton.jit
def take_tile(plan, cursor):
    """The program's share of the cursor's tile, and the cursor after it."""
    fields, first, left = cursor.tile, cursor.first_block, cursor.blocks_left
    end = tl.minimum(tl.load(fields + 3), first + left)
    tile = Tile(
        tl.load(fields), tl.load(fields + 1), tl.load(fields + 2), first, end, plan + tl.load(fields + 4)
    )
    return tile, Cursor(fields + _TILE_FIELDS, first * 0, left - (end - first))


@triton.jit
def load_heads(index_heads, token_stride, tile, rows, dims, G: tl.constexpr):
    tokens = (tile.first_row + rows // G.KV_HEADS).to(tl.int64)
    heads = index_heads + (tokens * token_stride + rows % G.KV_HEADS * G.HEAD_DIM)
    return steps.as_operand(tl.load(heads + dims, rows < tile.num_tokens * G.KV_HEADS, other=0), G)


@triton.jit
def store_scores(best, scores, width, tile, rows, block, G: tl.constexpr):
    places = (tile.first_token * G.KV_HEADS + rows) * width + block
    tl.store(scores + places, best, rows < tile.num_tokens * G.KV_HEADS)
