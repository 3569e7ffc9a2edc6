"""Scores blocks: for each token and index head, its largest product with a block's index keys.

Only blocks before a token's own are ever compared, and those are full and wholly visible. So there is
no mask, and no page's unwritten tail is read. The rows of a tile are its tokens times the index heads.
"""

import triton
import triton.language as tl

from fmha_serve.backends.msa.plan import PROGRAM_FIELDS, TILE_FIELDS
from fmha_serve.backends.native.kernels import steps
from fmha_serve.backends.native.kernels.many_rows import load_tile
from fmha_serve.core import overlap

_PROGRAM_FIELDS, _TILE_FIELDS = tl.constexpr(PROGRAM_FIELDS), tl.constexpr(TILE_FIELDS)


@triton.jit(do_not_specialize=["programs_at"])
def score_blocks(
    index_heads, index_keys, scores, plan, programs_at, token_stride, width,
    G: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr, CAST: tl.constexpr = True,
):  # fmt: skip
    """Fills FP32 `scores` [token of the chunk, head, block]."""
    overlap.let_next_kernel_start(G.OVERLAPPED)
    fields = plan + programs_at + tl.program_id(0) * _PROGRAM_FIELDS
    tile, first_block, blocks_left = plan + tl.load(fields), tl.load(fields + 1), tl.load(fields + 2)
    rows, dims = tl.arange(0, ROWS), tl.arange(0, G.HEAD_DIM)[None, :]
    overlap.wait_for_earlier_kernels(G.OVERLAPPED)
    while blocks_left > 0:
        real = rows < tl.load(tile + 2) * G.KV_HEADS
        end_block = tl.minimum(tl.load(tile + 3), first_block + blocks_left)
        page_ids = plan + tl.load(tile + 4)
        # Pages are looked up a step early, or the pipeline would spend half of its stages on them.
        page = tl.load(page_ids + first_block)
        tokens = (tl.load(tile) + rows // G.KV_HEADS).to(tl.int64)
        heads = index_heads + (tokens * token_stride + rows % G.KV_HEADS * G.HEAD_DIM)
        q = steps.as_operand(tl.load(heads[:, None] + dims, real[:, None], other=0), G)
        row_starts = (tl.load(tile + 1) * G.KV_HEADS + rows) * width
        for block in tl.range(first_block, end_block, num_stages=STAGES):
            cache_rows = page.to(tl.int64) * G.PAGE + tl.arange(0, G.PAGE)[:, None]
            page = tl.load(page_ids + block + 1)
            if G.KEY_PAIRS == 2 and G.HAS_FP8 and CAST:
                k = tl.load(index_keys[0].to(tl.pointer_type(tl.float8e4nv)) + cache_rows * G.HEAD_DIM + dims)
            else:
                k = load_tile(index_keys, cache_rows, True, G.KEY_PAIRS, G)
            tl.store(scores + row_starts + block, tl.max(tl.dot(q, k.to(q.dtype).T), 1), real)
        blocks_left -= end_block - first_block
        tile, first_block = tile + _TILE_FIELDS, 0
