"""A product over packed weights for any number of tokens, with one matrix or with each token's experts.

The product is transposed: weights are unpacked in registers and fill the tensor cores' rows, while tokens
lie in shared memory and may be as few as 8. A token's result does not depend on its place in a tile, or on
the others there. Several programs share an SM, so that one unpacks or stores while another multiplies.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from fmha_serve.backends.native.kernels.renamed import async_load
from fmha_serve.core import overlap
from fmha_serve.models.kernels import routing, tiles
from fmha_serve.models.kernels.activation import activated

_BAND = gl.constexpr(8)
"""Tiles of tokens that stay in L2 while the weights go by."""


@gluon.jit(do_not_specialize=["num_tokens"])
def tiled_product(
    values, weight, out, queues, num_tokens,
    S: gl.constexpr, TOKENS: gl.constexpr, R: gl.constexpr, ACTIVATION: gl.constexpr, ADDS: gl.constexpr,
    ON_HOPPER: gl.constexpr, OVERLAPPED: gl.constexpr,
):  # fmt: skip
    """With `queues`, the experts' inner values and results have a row for each slot of each token."""
    overlap.let_next_kernel_start(OVERLAPPED)
    WIDTH: gl.constexpr = (S.ALL_TILES + S.TILES - 1) // S.TILES
    number, expert, count = gl.program_id(0), 0, num_tokens
    if queues is not None:
        overlap.wait_for_earlier_kernels(OVERLAPPED)
        expert, count, earlier = routing.find_queue(queues, number // WIDTH, TOKENS, R)
        if count == 0:
            return
        number -= earlier * WIDTH
    # Programs are numbered down the columns of one band after another.
    top, within = number // (_BAND * WIDTH) * _BAND, number % (_BAND * WIDTH)
    band = gl.minimum(gl.cdiv(count, TOKENS) - top, _BAND)
    first_tile, place = within // band * S.TILES, (expert * num_tokens, (top + within % band) * TOKENS, count)

    SLOTS: gl.constexpr = R.TOP_K if queues is not None and ACTIVATION is not None else 1
    acc = _multiply(
        values, weight, expert, first_tile, queues, place, S, TOKENS, SLOTS, ON_HOPPER, OVERLAPPED
    )
    rows = first_tile * 16 + gl.arange(0, S.TILES * 16, gl.SliceLayout(1, acc.type.layout))
    rows = expert * (S.ALL_TILES * 16) + gl.minimum(rows, S.ALL_TILES * 16 - 1)
    if weight.row_scales is not None:
        acc *= gl.load(weight.row_scales + rows)[:, None]
    if weight.bias is not None:
        acc += gl.load(weight.bias + rows)[:, None]
    first, second = (
        acc.reshape(S.TILES, 2, 8, TOKENS).permute(3, 0, 2, 1).reshape(TOKENS, S.TILES * 8, 2).split()
    )
    if ACTIVATION is not None:
        result = activated(first, second, ACTIVATION, ON_HOPPER)
        _store(result, out, queues, place, first_tile * 8, S.OUTPUTS // 2, S.OUTPUTS // 2, False)
    else:
        HALF: gl.constexpr = S.ALL_TILES * 8
        _store(first, out, queues, place, first_tile * 8, min(HALF, S.OUTPUTS), S.OUTPUTS, ADDS)
        _store(second, out + HALF, queues, place, first_tile * 8, S.OUTPUTS - HALF, S.OUTPUTS, ADDS)


@gluon.jit
def _multiply(
    values, weight, expert, first_tile, queues, place,
    S: gl.constexpr, TOKENS: gl.constexpr, SLOTS: gl.constexpr,
    ON_HOPPER: gl.constexpr, OVERLAPPED: gl.constexpr,
):  # fmt: skip
    """[row, token]. Tiles past the end repeat the last."""
    WARPS: gl.constexpr = gl.num_warps()
    DEPTH: gl.constexpr = S.UNITS * tiles.UNIT
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [4 // S.UNITS, 8 * S.UNITS], [WARPS, 1], [1, 0])
    rows, real = _rows(queues, place, TOKENS, LAYOUT)
    own_tiles = expert * S.ALL_TILES + gl.minimum(first_tile + tiles.tile_numbers(S), S.ALL_TILES - 1)
    streams = tiles.open_streams(weight, own_tiles, own_tiles * 0, 0, S)
    for stage in gl.static_range(S.STAGES - 1):
        tiles.start_copy(streams, stage, stage * S.UNITS, S)
    columns = gl.arange(0, DEPTH, gl.SliceLayout(0, LAYOUT))[None, :]
    pointers = values + (rows // SLOTS).to(gl.int64) * S.INPUTS + columns
    buffers = gl.allocate_shared_memory(
        values.dtype.element_ty, [S.INPUT_STAGES, TOKENS, DEPTH], gl.NVMMASharedLayout(128, 16, rank=2)
    )
    overlap.wait_for_earlier_kernels(OVERLAPPED)
    for stage in gl.static_range(S.STAGES - 1):
        async_load(
            buffers.index(stage), pointers + stage * DEPTH, real & (columns < S.INPUTS - stage * DEPTH)
        )
        async_copy.commit_group()

    MMA: gl.constexpr = _mma_layout(ON_HOPPER, WARPS, TOKENS)
    acc, stage, spent = gl.zeros([S.TILES * 16, TOKENS], gl.float32, MMA), 0, S.STAGES - 1
    for passed in range((S.STAGES - 1) * S.UNITS, S.ALL_UNITS + (S.STAGES - 1) * S.UNITS, S.UNITS):
        async_copy.wait_group(S.STAGES - 2)
        w = tiles.unpack(tiles.read(streams, stage, S), buffers.dtype, S)
        w = gl.convert_layout(w, gl.DotOperandLayout(0, MMA, 2), assert_trivial=True)
        x = buffers.index(stage).permute((1, 0))
        if ON_HOPPER:
            acc = warpgroup_mma(w, x, acc, is_async=True)
        else:
            acc = mma_v2(w, x.load(gl.DotOperandLayout(1, MMA, 2)), acc)
        tiles.start_copy(streams, spent, passed, S)
        first = passed * tiles.UNIT
        async_load(buffers.index(spent), pointers + first, real & (columns < S.INPUTS - first))
        async_copy.commit_group()
        stage, spent = gl.where(stage == S.STAGES - 1, 0, stage + 1), stage
        if ON_HOPPER:
            acc, w = warpgroup_mma_wait(0, deps=[acc, w])
    async_copy.wait_group(0)
    return acc


@gluon.constexpr_function
def _mma_layout(on_hopper, warps, tokens):
    if on_hopper:
        return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, tokens, 16])
    return gl.NVMMADistributedLayout([2, 0], [warps, 1], [16, 8])


@gluon.jit
def _rows(queues, place, TOKENS: gl.constexpr, LAYOUT: gl.constexpr):
    """The rows of `out` that the program's tokens have, as [token, 1], and which of them exist."""
    queue, first, count = place
    rows = first + gl.arange(0, TOKENS, gl.SliceLayout(1, LAYOUT))[:, None]
    real = rows < count
    if queues is not None:
        rows = gl.load(queues.members + queue + rows, real, 0)
    return rows, real


@gluon.jit
def _store(results, out, queues, place, first, END: gl.constexpr, STRIDE: gl.constexpr, ADDS: gl.constexpr):
    LANES: gl.constexpr = results.shape[1] // 8
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [32 // LANES, LANES], [gl.num_warps(), 1], [1, 0])
    rows, real = _rows(queues, place, results.shape[0], LAYOUT)
    columns = first + gl.arange(0, results.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    pointers, real = out + rows.to(gl.int64) * STRIDE + columns, real & (columns < END)
    results = gl.convert_layout(results.to(out.dtype.element_ty), LAYOUT)
    if ADDS:
        results += gl.load(pointers, real)
    gl.store(pointers, results, real)
