"""Attention over runs of picks (see `runs.py`) on SM90.

Queries go from memory straight into the registers that the tensor cores read, and parts straight back.
A thread's adjacent channels then stand for scattered ones, so keys and values are put in that order, once
for each run. The loop has no barrier, and only the page takes shared memory, so three programs fit an SM.
"""

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from fmha_serve.backends.msa.kernels import runs
from fmha_serve.backends.msa.kernels.whole_page import load_page, unpack_page
from fmha_serve.backends.native.kernels.renamed import barrier
from fmha_serve.backends.native.kernels.unpack import halves, interleave


@gluon.constexpr_function
def _global_layout(width):
    """For 64 rows, each with a warp and lane as in a product, where a lane holds `width` adjacent columns."""
    adjacent = [[0, 1 << bit] for bit in range(width.bit_length() - 1)]
    registers = [*adjacent, [8, 0], [0, 4 * width], [0, 8 * width]]
    lanes = [[0, width], [0, 2 * width], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [64, 16 * width])


@gluon.jit(do_not_specialize=runs.UNSPECIALIZED)
def attend_by_block_on_hopper(
    query, keys, values, results, picks, origins, table, chunk_at, num_tokens, first_head, num_heads,
    pool_pages, query_stride, logit_scale, out_scale,
    G: gl.constexpr, ROWS: gl.constexpr,
):  # fmt: skip
    STEP: gl.constexpr = ROWS // triton.next_power_of_2(G.GROUP)
    DTYPE: gl.constexpr = query.dtype.element_ty
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, G.PAGE, 16])
    LEFT: gl.constexpr = gl.DotOperandLayout(0, MMA, 2)
    GLOBAL: gl.constexpr = _global_layout(8)
    ROW: gl.constexpr = gl.SliceLayout(1, GLOBAL)
    rows, dims = gl.arange(0, ROWS, ROW), gl.arange(0, G.HEAD_DIM, gl.SliceLayout(0, GLOBAL))[None, :]
    mma_rows = gl.arange(0, ROWS, gl.SliceLayout(1, MMA))
    offsets = gl.arange(0, G.PAGE, gl.SliceLayout(0, MMA))[None, :]
    ahead = gl.arange(0, runs.MAX_RUN, gl.BlockedLayout([2], [32], [4], [0]))
    k = gl.allocate_shared_memory(DTYPE, [G.PAGE, G.HEAD_DIM], gl.NVMMASharedLayout(128, 16, rank=2))
    v = gl.allocate_shared_memory(DTYPE, [G.PAGE, G.HEAD_DIM], k.layout)
    zeros = gl.zeros([ROWS, G.PAGE], gl.float32, MMA)

    share = runs.share_of(picks, origins, table + chunk_at, num_tokens, first_head, num_heads, pool_pages)
    first = share.first
    while first < share.end:
        run = runs.find_run(share, first, ahead, G)
        current = runs.load_origins(share, run, first, rows, G)
        upcoming = runs.load_origins(share, run, first + STEP, rows, G)
        _fill(k, keys, run, G.KEY_PAIRS, G)
        words = _load_queries(query, query_stride, share, run, current, rows, G)
        _fill(v, values, run, G.VALUE_PAIRS, G)
        fence_async_shared()
        barrier()
        for start in range(first, run.end, STEP):
            low, high = halves(words, DTYPE)
            q = gl.convert_layout(_dealt(interleave(low, high)), LEFT, assert_trivial=True)
            logits = warpgroup_mma(q, k.permute((1, 0)), zeros, use_acc=False, is_async=True)
            logits, q = warpgroup_mma_wait(0, deps=[logits, q])
            words = _load_queries(query, query_stride, share, run, upcoming, rows, G)
            later = runs.load_origins(share, run, start + 2 * STEP, rows, G)

            weights, total, peak = runs.softmax(logits, logit_scale, share, run, start, mma_rows, offsets, G)
            weights = gl.convert_layout(weights.to(DTYPE), LEFT, assert_trivial=True)
            acc = warpgroup_mma(weights, v, zeros, use_acc=False, is_async=True)
            factor, log_sums = out_scale / total, gl.convert_layout(peak + gl.log2(total), ROW)
            acc, weights = warpgroup_mma_wait(0, deps=[acc, weights])
            outputs = gl.convert_layout(
                _dealt((acc * factor[:, None]).to(DTYPE)), GLOBAL, assert_trivial=True
            )
            runs.store_parts(outputs, log_sums, results, share, current, rows, dims, G)
            current, upcoming = upcoming, later
        barrier()
        first = run.end


@gluon.jit
def _dealt(tile):
    """Deals each lane's 8 adjacent channels to places 2c and 2c + 1 of every 8, or gathers them back."""
    return tile.reshape(tile.numel // 32, 4, 4, 2).permute(0, 2, 1, 3).reshape(tile.shape)


@gluon.jit
def _load_queries(query, query_stride, share, run, origins, rows, G: gl.constexpr):
    """As pairs, which go round the loop without being split."""
    WORDS: gl.constexpr = _global_layout(4)
    origins = gl.convert_layout(origins, gl.SliceLayout(1, WORDS), assert_trivial=True)[:, None]
    rows = gl.arange(0, rows.shape[0], gl.SliceLayout(1, WORDS))[:, None]
    heads = runs.find_queries(query, query_stride, share, run, origins, rows, G).to(gl.pointer_type(gl.int32))
    return gl.load(heads + gl.arange(0, G.HEAD_DIM // 2, gl.SliceLayout(0, WORDS))[None, :], origins >= 0)


@gluon.jit
def _fill(buffer, side, run, PAIRS: gl.constexpr, G: gl.constexpr):
    page = load_page(side, run.cache_row, run.last_key, PAIRS, 4, G)
    buffer.store(_dealt(unpack_page(page, buffer.dtype, PAIRS, G)))
