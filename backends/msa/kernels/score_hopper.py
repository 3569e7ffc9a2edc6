"""Scores blocks for many rows on SM90 (see `score.py`). It is bound by arithmetic.

The rows stay in registers, in two halves. While the tensor cores multiply one half by a block, the
threads take the maxima of the other, and unpack the next block into shared memory.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from fmha_serve.backends.msa.kernels import score
from fmha_serve.backends.msa.kernels.whole_page import load_page, unpack_page
from fmha_serve.backends.native.kernels.renamed import barrier

SLOTS = gl.constexpr(3)
"""One is being written, one is being read, and the slower warpgroup may still read the one before."""


@gluon.jit(do_not_specialize=["programs_at"])
def score_blocks_on_hopper(
    index_heads, index_keys, scores, plan, programs_at, token_stride, width,
    G: gl.constexpr, ROWS: gl.constexpr,
):  # fmt: skip
    HALF: gl.constexpr = ROWS // 2
    DTYPE: gl.constexpr = index_heads.dtype.element_ty if G.KEY_PAIRS == 1 else gl.float16
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, G.PAGE, 16])
    LEFT: gl.constexpr = gl.DotOperandLayout(0, MMA, 2)
    blocks = gl.allocate_shared_memory(
        DTYPE, [SLOTS, G.PAGE, G.HEAD_DIM], gl.NVMMASharedLayout(128, 16, rank=2)
    )
    rows, head_rows = (
        gl.arange(0, HALF, gl.SliceLayout(1, MMA)),
        gl.arange(0, HALF, gl.SliceLayout(1, LEFT))[:, None],
    )
    dims = gl.arange(0, G.HEAD_DIM, gl.SliceLayout(0, LEFT))[None, :]
    zeros = gl.zeros([HALF, G.PAGE], gl.float32, MMA)

    cursor = score.start_program(plan, programs_at, G)
    while cursor.blocks_left > 0:
        tile, cursor = score.take_tile(plan, cursor)
        words = _load_block(index_keys, _find_page(tile, tile.first_block), G)
        upper_heads = score.load_heads(index_heads, token_stride, tile, head_rows, dims, G)
        lower_heads = score.load_heads(index_heads, token_stride, tile, HALF + head_rows, dims, G)
        slot = 0
        keys = _publish(blocks.index(slot), words, G)
        words = _load_block(index_keys, _find_page(tile, tile.first_block + 1), G)
        page = _find_page(tile, tile.first_block + 2)
        upper = warpgroup_mma_wait(
            0, deps=[warpgroup_mma(upper_heads, keys, zeros, use_acc=False, is_async=True)]
        )
        for block in range(tile.first_block, tile.end_block):
            keys = blocks.index(slot).permute((1, 0))
            lower = warpgroup_mma(lower_heads, keys, zeros, use_acc=False, is_async=True)
            slot = gl.where(slot == SLOTS - 1, 0, slot + 1)
            best = gl.max(upper, 1)
            keys = _publish(blocks.index(slot), words, G)
            # After the fence, which would wait for them.
            words, page = _load_block(index_keys, page, G), _find_page(tile, block + 3)
            score.store_scores(best, scores, width, tile, rows, block, G)
            lower = warpgroup_mma_wait(0, deps=[lower])
            upper = warpgroup_mma(upper_heads, keys, zeros, use_acc=False, is_async=True)
            score.store_scores(gl.max(lower, 1), scores, width, tile, HALF + rows, block, G)
            upper = warpgroup_mma_wait(0, deps=[upper])
        barrier()


@gluon.jit
def _find_page(tile, block):
    """Past the end, the last one is loaded again and not used."""
    return gl.load(tile.page_ids + gl.minimum(block, tile.end_block - 1))


@gluon.jit
def _load_block(index_keys, page, G: gl.constexpr):
    return load_page(index_keys, page.to(gl.int64) * G.PAGE, G.PAGE - 1, G.KEY_PAIRS, 16, G)


@gluon.jit
def _publish(buffer, words, G: gl.constexpr):
    """Gives the block as the right side of a product."""
    buffer.store(unpack_page(words, buffer.dtype, G.KEY_PAIRS, G))
    fence_async_shared()
    barrier()
    return buffer.permute((1, 0))
