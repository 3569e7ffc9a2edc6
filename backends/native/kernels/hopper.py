"""Attention for many rows on SM90: prefill, and verify for large groups. It is bound by arithmetic.

One warpgroup, the *loader*, fills a ring of key and value tiles in shared memory. It unpacks a
quantized cache on the way, with issue slots that would otherwise be idle. Each of one or two more
warpgroups multiplies 64 rows by those tiles. It runs one tile's softmax while the tensor cores apply
the previous tile's weights, and the two groups take turns at the tensor cores.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from fmha_serve.backends.native.kernels import steps
from fmha_serve.backends.native.kernels.hopper_loader import load_tiles, ring_slot
from fmha_serve.backends.native.kernels.renamed import barrier
from fmha_serve.backends.native.kernels.unpack import as_pairs, pair_order
from fmha_serve.backends.native.kernels.warpgroups import (
    FIRST_TURN,
    GROUP_ROWS,
    RINGS_READY,
    TILE_LAYOUT,
    announce_rings,
    arrive_at,
    as_operand,
    by_row,
    give_back,
    in_eights,
    leave,
    make_ring,
    softmax_step,
    start_logits,
    take,
    wait_at,
)
from fmha_serve.core import overlap

SLOTS = gl.constexpr(2)


@gluon.jit(do_not_specialize=["entries_at", "segments_at"])
def attend_on_hopper(
    query, keys, values, results, tables, entries_at, segments_at, query_stride, logit_scale, out_scale,
    G: gl.constexpr, ROWS: gl.constexpr, TILE: gl.constexpr, STAGES: gl.constexpr,
):  # fmt: skip
    """STAGES is how many packed tiles the loader keeps in flight."""
    GROUPS: gl.constexpr = ROWS // GROUP_ROWS
    DTYPE: gl.constexpr = query.dtype.element_ty if G.KEY_PAIRS == 1 else gl.float16
    key_tiles = ()  # one buffer for each part of a key, all under the first ring's barriers
    for part in gl.static_range(len(keys) if G.DENSE else 1):
        key_tiles += (_tiles(DTYPE, TILE, keys[part].WIDTH if G.DENSE else G.HEAD_DIM),)
    rings = (make_ring(key_tiles[0]), make_ring(_tiles(DTYPE, TILE, G.HEAD_DIM)), key_tiles)
    plan = steps.Tables(tables, tables + entries_at, tables + segments_at)
    overlap.let_next_kernel_start(G.OVERLAPPED)
    work = (query, results, plan, query_stride, logit_scale, out_scale)
    if GROUPS == 1:
        gl.warp_specialize(
            [
                (_load, (rings, keys, values, plan, G, STAGES, GROUPS)),
                (_multiply, (rings, work, G, 0, False)),
            ],
            [4],
            [248],
        )
    else:
        # Three warpgroups have 504 registers for a thread of each. The loader needs more if it unpacks.
        REGISTERS: gl.constexpr = 224 if G.KEY_PAIRS == 1 else 216
        gl.warp_specialize(
            [
                (_load, (rings, keys, values, plan, G, STAGES, GROUPS)),
                (_multiply, (rings, work, G, 0, True)),
                (_multiply, (rings, work, G, 1, True)),
            ],
            [4, 4],
            [REGISTERS, REGISTERS],
        )


@gluon.jit
def _tiles(DTYPE: gl.constexpr, TILE: gl.constexpr, WIDTH: gl.constexpr):
    return gl.allocate_shared_memory(DTYPE, [SLOTS, TILE, WIDTH], TILE_LAYOUT)


@gluon.jit
def _load(rings, keys, values, plan, G: gl.constexpr, STAGES: gl.constexpr, GROUPS: gl.constexpr):
    for slot in gl.static_range(SLOTS):
        for side in gl.static_range(2):
            # Copies report one by one, for each thread of the loader. An unpacked tile is reported once.
            mbarrier.init(rings[side].filled.index(slot), count=128 if G.KEY_PAIRS == 1 else 1)
            mbarrier.init(rings[side].drained.index(slot), count=GROUPS)
    announce_rings(GROUPS)
    load_tiles(rings, keys, values, plan, G, STAGES)
    leave()


@gluon.jit
def _multiply(rings, work, G: gl.constexpr, GROUP: gl.constexpr, TURNS: gl.constexpr):
    keys, values, key_tiles = rings
    query, results, plan, query_stride, logit_scale, out_scale = work
    TILE: gl.constexpr = keys.tiles.shape[1]
    LOGITS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, TILE, 16])
    ACC: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, G.HEAD_DIM, 16])
    WEIGHTS: gl.constexpr = gl.DotOperandLayout(0, ACC, 2)
    GLOBAL: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    DTYPE: gl.constexpr = keys.tiles.dtype
    q = ()
    for part in gl.static_range(len(key_tiles)):
        q += (gl.allocate_shared_memory(DTYPE, [GROUP_ROWS, key_tiles[part].shape[2]], TILE_LAYOUT),)
    no_logits = gl.zeros([GROUP_ROWS, TILE], gl.float32, LOGITS)
    if TURNS and GROUP == 1:
        arrive_at(FIRST_TURN + 1 - GROUP)

    segment = steps.first_segment(plan, G)
    overlap.wait_for_earlier_kernels(G.OVERLAPPED)
    rows, dims = _indices(GROUP, G.HEAD_DIM, GLOBAL)
    queries = _load_queries(query, query_stride, segment, q, GROUP, GLOBAL, G)
    wait_at(RINGS_READY + GROUP)
    count = 0  # tiles taken from each ring so far
    logits = warpgroup_mma_wait(0, deps=[_start_segment(queries, q, rings, count, segment, no_logits, G)])
    while segment.num_tokens > 0:
        following = steps.next_segment(plan, segment, G)
        give_back(keys, count)
        peak = gl.full([GROUP_ROWS], steps.LOGIT_FLOOR, gl.float32, gl.SliceLayout(1, LOGITS))
        weights, _, peak = _softmax(logits, logit_scale, peak, segment, segment.first_key, GROUP, G)
        totals = gl.sum(in_eights(weights), 1)  # summed across lanes only once, at the end
        TOTALS: gl.constexpr = totals.type.layout
        pairs = as_pairs(weights.to(DTYPE))
        acc = gl.zeros([GROUP_ROWS, G.HEAD_DIM], gl.float32, ACC)
        _prefetch_queries(query, query_stride, following, GROUP, G)

        for start in range(segment.first_key + TILE, segment.end_key, TILE):
            slot = take(keys, count + 1)
            if TURNS:
                wait_at(FIRST_TURN + GROUP)
            logits = start_logits(q, key_tiles, slot, no_logits)
            operand = as_operand(pairs, DTYPE, WEIGHTS)
            acc = warpgroup_mma(operand, values.tiles.index(take(values, count)), acc, is_async=True)
            if TURNS:
                arrive_at(FIRST_TURN + 1 - GROUP)
            logits = warpgroup_mma_wait(1, deps=[logits])
            give_back(keys, count + 1)
            weights, decay, peak = _softmax(logits, logit_scale, peak, segment, start, GROUP, G)
            totals = totals * by_row(decay, TOTALS) + gl.sum(in_eights(weights), 1)
            take(values, count)  # returns at once, but its branch stops ptxas from hoisting the next wait
            acc, operand = warpgroup_mma_wait(0, deps=[acc, operand])
            give_back(values, count)
            acc *= by_row(decay, ACC)
            pairs = as_pairs(weights.to(DTYPE))
            count += 1

        operand = as_operand(pairs, DTYPE, WEIGHTS)
        acc = warpgroup_mma(operand, values.tiles.index(take(values, count)), acc, is_async=True)
        if G.HEAD_DIM <= 128:  # wider ones do not fit the registers beside `acc`
            queries = _load_queries(query, query_stride, following, q, GROUP, GLOBAL, G)
        acc, operand = warpgroup_mma_wait(0, deps=[acc, operand])
        give_back(values, count)
        count += 1
        outputs = _finish_segment(
            acc, peak, gl.sum(totals, 1), out_scale, q[0], results, segment, GROUP, GLOBAL, G
        )
        if G.HEAD_DIM > 128:
            queries = _load_queries(query, query_stride, following, q, GROUP, GLOBAL, G)
        # The stores follow the next segment's fence, which would wait for them, and overlap its product.
        logits = _start_segment(queries, q, rings, count, following, no_logits, G)
        steps.store_outputs(outputs, results, _whole_rows(segment, rows, G), dims, G)
        logits = warpgroup_mma_wait(0, deps=[logits])
        segment = following
    leave()


@gluon.jit
def _load_queries(
    query, query_stride, segment, buffers, GROUP: gl.constexpr, LAYOUT: gl.constexpr, G: gl.constexpr
):
    parts, first = (), 0
    for part in gl.static_range(len(buffers)):
        rows, dims = _indices(GROUP, buffers[part].shape[1], LAYOUT)
        parts += (steps.load_queries(query, query_stride, segment, rows[:, None], first + dims, G),)
        first += dims.shape[1]
    return parts


@gluon.jit
def _start_segment(queries, buffers, rings, count, segment, no_logits, G: gl.constexpr):
    """Starts the first tile's product. After the last segment there is no tile, and the result is unused."""
    keys, _, key_tiles = rings
    for part in gl.static_range(len(buffers)):
        buffers[part].store(steps.as_operand(queries[part], G))
    fence_async_shared()
    barrier()
    slot, phase = ring_slot(keys, count)
    mbarrier.wait(keys.filled.index(slot), phase, pred=segment.num_tokens > 0)
    return start_logits(buffers, key_tiles, slot, no_logits)


@gluon.jit
def _prefetch_queries(query, query_stride, segment, GROUP: gl.constexpr, G: gl.constexpr):
    LINES: gl.constexpr = (G.HEAD_DIM + G.EXTRA_DIM) // 32
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1], [16, 2], [4, 1], [1, 0])
    rows, lines = _indices(GROUP, 8 if LINES > 4 else LINES, LAYOUT)
    pointers, real = steps.find_queries(query, query_stride, segment, rows[:, None], G)
    overlap.prefetch(gl.where(real, pointers, query) + lines % LINES * 32)


@gluon.jit
def _indices(GROUP: gl.constexpr, COLUMNS: gl.constexpr, LAYOUT: gl.constexpr):
    """The group's rows as [row], and columns as [1, column]."""
    rows = GROUP * GROUP_ROWS + gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, LAYOUT))
    return rows, gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def _softmax(logits, logit_scale, peak, segment, start, GROUP: gl.constexpr, G: gl.constexpr):
    LAYOUT: gl.constexpr = logits.type.layout
    logits = steps.cap_logits(logits, logit_scale, G)
    if steps.hides_keys(segment, start, start + logits.shape[1], G):
        rows, offsets = _indices(GROUP, logits.shape[1], LAYOUT)
        # Bits 1 and 2 of an offset come from the lane. The rest is then a constant, and needs no register.
        logits = steps.mask_logits(logits, segment, rows[:, None], start + (offsets & 6), offsets & ~6, G)
    return softmax_step(logits, logit_scale, peak)


@gluon.jit
def _whole_rows(segment, rows, G: gl.constexpr):
    """As `steps.rows_of`, with no real rows if the segment gives only a part."""
    tokens, heads, real = steps.rows_of(segment, rows, G)
    return tokens, heads, real & (segment.part < 0)


@gluon.jit
def _finish_segment(
    acc, peak, total, out_scale, buffer, results, segment,
    GROUP: gl.constexpr, GLOBAL: gl.constexpr, G: gl.constexpr
):  # fmt: skip
    """Stores a part, or else gives the outputs. Those pass through `buffer`, whose queries are spent,
    into a layout in which threads store whole sectors."""
    ACC: gl.constexpr = acc.type.layout
    OUT: gl.constexpr = results.out.dtype.element_ty
    rows, dims = _indices(GROUP, G.HEAD_DIM, ACC)
    peak = gl.convert_layout(peak, rows.type.layout, assert_trivial=True)
    total = gl.convert_layout(total, rows.type.layout, assert_trivial=True)
    if segment.part >= 0:
        if G.VALUE_PAIRS == 4:
            dims = dims & -8 | (dims & 7) >> 1 | (dims & 1) << 2  # undoes `pair_order`
        steps.store_part(acc * out_scale, peak, total, results, segment, rows, dims, G)
    outputs = steps.normalise(acc, peak, total, results, _whole_rows(segment, rows, G), G, out_scale)
    outputs = outputs.to(OUT)
    FITS: gl.constexpr = buffer.shape[1] == G.HEAD_DIM  # otherwise Triton finds room
    if FITS:
        buffer.store(outputs.to(buffer.dtype, bitcast=True))
        outputs = pair_order(buffer.load(GLOBAL), G.VALUE_PAIRS, True).to(OUT, bitcast=True)
    return gl.convert_layout(outputs, GLOBAL, assert_trivial=FITS)
