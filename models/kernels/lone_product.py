"""A product over packed weights for one token, which is bound by reading them.

A program takes one tile, and its warps share out the inputs. In the experts' last product they share out
the token's experts too, so the weighted sum needs no further launch. Where there are too few tiles to share
evenly among the SMs, a program takes a *slice*: half of a tile's rows, from two runs of inputs at once. Half
of the tensor cores' columns then hold each run.

The next kernel may start only once this one has waited. The experts' last product relies on that: it
reads the choice, and asks for its weights, while the first still runs.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from fmha_serve.backends.native.kernels.paging import along, per_run
from fmha_serve.backends.native.kernels.renamed import async_load
from fmha_serve.backends.native.kernels.unpack import halves
from fmha_serve.core import overlap
from fmha_serve.models.kernels import routing, tiles
from fmha_serve.models.kernels.activation import activated

_MOST_UNROLLED = gl.constexpr(12)


@gluon.jit
def lone_product(
    values, weight, out, choice,
    S: gl.constexpr, SPLITS: gl.constexpr, R: gl.constexpr, ACTIVATION: gl.constexpr, ADDS: gl.constexpr,
    OVERLAPPED: gl.constexpr,
):  # fmt: skip
    """The grid is (row of `out`, slice of a tile). `values` is seen as words. SPLITS warps share an expert.

    With a rule R, the experts' inner values have a row for each slot of each token.
    """
    STRIDE: gl.constexpr = SPLITS * S.SLICES * S.UNITS
    STEPS: gl.constexpr = (S.ALL_UNITS + STRIDE - 1) // STRIDE
    IS_FIRST: gl.constexpr = R is not None and not ADDS
    row, warps = gl.program_id(0), tiles.tile_numbers(S)
    tile, own_slice = gl.program_id(1) // S.SLICES, gl.program_id(1) % S.SLICES
    first_units, experts = warps % SPLITS * (S.SLICES * S.UNITS), warps * 0
    sources, shares = experts + row, experts + 1.0
    if IS_FIRST:
        sources //= R.TOP_K
    elif R is not None:
        slots = warps // SPLITS
        experts, shares = routing.recall(choice, row, slots, R)
        first_units = gl.where(slots < R.TOP_K, first_units, S.ALL_UNITS)
        if R.HELD < R.EXPERTS:
            first_units, experts = gl.where(experts < 0, S.ALL_UNITS, first_units), gl.maximum(experts, 0)
        sources = row * R.TOP_K + slots
    inputs = _open_inputs(values, sources, first_units, S)
    if IS_FIRST:
        first_inputs = _wait_for_inputs(inputs, STRIDE, S, OVERLAPPED)
        experts, _ = routing.recall(choice, row // R.TOP_K, warps * 0 + row % R.TOP_K, R)
        if R.HELD < R.EXPERTS and gl.max(experts, 0) < 0:
            return
    own_tiles = experts * S.ALL_TILES + tile
    streams = tiles.open_streams(weight, own_tiles, first_units, own_slice, S)
    for stage in gl.static_range(S.STAGES):
        tiles.start_copy(streams, stage, stage * STRIDE, S)
        async_copy.commit_group()
    MMA: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [S.TILES, 1, 1], [1, 16, 8])
    factors, addends = _factors_and_addends(weight, own_tiles, first_units, own_slice, shares, MMA, S)
    if not IS_FIRST:
        first_inputs = _wait_for_inputs(inputs, STRIDE, S, OVERLAPPED)
    outputs = _find_outputs(out, row, S, ACTIVATION, ADDS)
    for stage in gl.static_range(S.STAGES):
        inputs[0].index(stage).store(first_inputs[stage])

    # With the stage a constant, a step has a quarter fewer instructions.
    LAPS: gl.constexpr = STEPS // S.STAGES - 1 if STEPS > _MOST_UNROLLED else 0
    acc = gl.zeros([S.TILES, 16, 8], gl.float32, MMA)
    for lap in range(1, LAPS + 1):
        for stage in gl.static_range(S.STAGES):
            acc = _step(acc, streams, inputs, stage, (lap * S.STAGES + stage) * STRIDE, out, S)
    for first in gl.static_range(LAPS * S.STAGES, STEPS, S.STAGES):
        for stage in gl.static_range(min(S.STAGES, STEPS - first)):
            if first + stage + S.STAGES < STEPS:
                acc = _step(acc, streams, inputs, stage, (first + stage + S.STAGES) * STRIDE, out, S)
            else:
                acc = _step(acc, streams, inputs, stage, None, out, S)

    # A run's columns are all the same. Each thread then gets every share of one output in each half.
    ROWS: gl.constexpr = 8 // S.SLICES
    acc = gl.where(along(1, 16, MMA) % 8 // ROWS == along(2, 8, MMA) // ROWS, acc, 0.0)
    parts = (gl.sum(acc, 2) * factors + addends).reshape(S.TILES, 2, S.SLICES * ROWS).permute(0, 2, 1)
    parts = parts.reshape(S.TILES * S.SLICES, ROWS, 2)
    pointers, real, earlier = outputs
    totals = gl.sum(gl.convert_layout(parts, _final_layout(S.TILES, S.SLICES)), 0)
    if ACTIVATION is not None:
        gate, up = totals.split()
        gate = gl.convert_layout(activated(gate, up, ACTIVATION), gl.SliceLayout(1, totals.type.layout))
        totals = gate[:, None]
    gl.store(pointers, (totals + earlier).to(out.dtype.element_ty), real)


@gluon.jit
def _step(acc, streams, inputs, stage, refill, out, S: gl.constexpr):
    """Adds one stage's product, and refills the stage with the step that lies `refill` units on."""
    async_copy.wait_group(S.STAGES - 1)
    MMA: gl.constexpr = acc.type.layout
    words, x = tiles.read(streams, stage, S), _read_inputs(inputs, stage, out.dtype.element_ty, MMA, S)
    if refill is not None:
        buffers, pointers, pairs = inputs
        tiles.start_copy(streams, stage, refill, S)
        async_load(buffers.index(stage), pointers + refill * 32, pairs < S.INPUTS // 2 - refill * 32)
    async_copy.commit_group()
    w = tiles.unpack(words, x.dtype, S).reshape(S.TILES, 16, S.UNITS * tiles.UNIT)
    return mma_v2(gl.convert_layout(w, gl.DotOperandLayout(0, MMA, 2), assert_trivial=True), x, acc)


@gluon.constexpr_function
def _final_layout(warps, slices):
    return gl.BlockedLayout([warps * slices, 1, 2], [4, 8, 1], [warps, 1, 1], [2, 1, 0])


@gluon.jit
def _find_outputs(out, row, S: gl.constexpr, ACTIVATION: gl.constexpr, ADDS: gl.constexpr):
    """Where the results [row, half] go, which of them exist, and what they are added to."""
    LAYOUT: gl.constexpr = gl.SliceLayout(0, _final_layout(S.TILES, S.SLICES))
    WIDTH: gl.constexpr = S.OUTPUTS if ACTIVATION is None else S.OUTPUTS // 2
    ROWS: gl.constexpr = 8 // S.SLICES
    columns = gl.program_id(1) * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    if ACTIVATION is None:
        columns += gl.arange(0, 2, gl.SliceLayout(0, LAYOUT))[None, :] * (S.ALL_TILES * 8)
    pointers, real = out + row * WIDTH + columns, columns < WIDTH
    return pointers, real, gl.load(pointers, real).to(gl.float32) if ADDS else 0.0


@gluon.jit
def _factors_and_addends(
    weight, own_tiles, first_units, own_slice, shares, MMA: gl.constexpr, S: gl.constexpr
):
    """What turns the sum over a warp's columns, [warp, 16], into its share of the result."""
    ROWS: gl.constexpr = 8 // S.SLICES
    BY_WARP: gl.constexpr = gl.SliceLayout(1, gl.SliceLayout(2, MMA))
    places = gl.arange(0, 16, gl.SliceLayout(0, gl.SliceLayout(2, MMA)))[None, :]
    rows = (
        gl.convert_layout(own_tiles, BY_WARP)[:, None] * 16 + own_slice * ROWS + (places & 8) + places % ROWS
    )
    share = gl.convert_layout(shares, BY_WARP)[:, None]
    factors, addends = share * (1 / ROWS), 0.0
    if weight.row_scales is not None:
        factors = gl.load(weight.row_scales + rows) * factors
    if weight.bias is not None:
        is_first = (gl.convert_layout(first_units, BY_WARP)[:, None] == 0) & (places % 8 < ROWS)
        addends = gl.load(weight.bias + rows, is_first, 0.0) * share
    return factors, addends


@gluon.jit
def _open_inputs(values, sources, first_units, S: gl.constexpr):
    """Copies sort a unit's 32 pairs by the lane that needs them, which then reads 16 bytes at a time."""
    LAYOUT: gl.constexpr = tiles.by_warp(S.TILES, 1, 32)
    units, places = along(1, S.UNITS, LAYOUT), along(2, 32 * S.SLICES, LAYOUT)
    units += per_run(first_units, LAYOUT) + places // 32 * S.UNITS
    pairs = units * 32 + places % 8 * 4 + places % 32 // 8
    pointers = values + per_run(sources, LAYOUT) * (S.INPUTS // 2) + pairs
    return tiles.allocate(S.INPUT_STAGES, S.UNITS, 32 * S.SLICES, S), pointers, pairs


@gluon.jit
def _wait_for_inputs(inputs, STRIDE: gl.constexpr, S: gl.constexpr, OVERLAPPED: gl.constexpr):
    """Those of the first steps. As copies they would land in order, after all the weights before them."""
    overlap.wait_for_earlier_kernels(OVERLAPPED)
    overlap.let_next_kernel_start(OVERLAPPED)
    _, pointers, pairs = inputs
    loaded = ()
    for stage in gl.static_range(S.STAGES):
        loaded += (gl.load(pointers + stage * STRIDE * 32, pairs < S.INPUTS // 2 - stage * STRIDE * 32, 0),)
    return loaded


@gluon.jit
def _read_inputs(inputs, stage, dtype: gl.constexpr, MMA: gl.constexpr, S: gl.constexpr):
    """[warp, input, 8]."""
    RIGHT: gl.constexpr = gl.DotOperandLayout(1, MMA, 2)
    DEPTH: gl.constexpr = S.UNITS * tiles.UNIT
    WORDS: gl.constexpr = 32 * S.SLICES
    LAYOUT: gl.constexpr = tiles.shared_by_lanes(S.TILES, S.TILES, S.UNITS, WORDS, 8, 16, 0, 0, WORDS - 32)
    low, high = halves(inputs[0].index(stage).load(LAYOUT).reshape(S.TILES, S.UNITS, S.SLICES, 4, 8), dtype)
    x = gl.join(low, high).permute(0, 1, 4, 3, 5, 2).reshape(S.TILES, DEPTH, S.SLICES)
    columns = gl.zeros([S.TILES, DEPTH, 8], dtype, RIGHT).reshape(S.TILES, DEPTH, S.SLICES, 8 // S.SLICES)
    x = gl.convert_layout(x, gl.SliceLayout(3, columns.type.layout), assert_trivial=True)
    x = x[:, :, :, None].broadcast_to(columns.shape).reshape(S.TILES, DEPTH, 8)
    return gl.convert_layout(x, RIGHT, assert_trivial=True)
