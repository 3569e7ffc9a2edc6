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
from fmha_serve.backends.native.kernels.hopper_loader import Ring, load_tiles, ring_slot
from fmha_serve.backends.native.kernels.renamed import barrier
from fmha_serve.backends.native.kernels.unpack import as_pairs, halves, interleave, pair_order
from fmha_serve.core import overlap

GROUP_ROWS = gl.constexpr(64)
SLOTS = gl.constexpr(2)
RINGS_READY, FIRST_TURN = gl.constexpr(12), gl.constexpr(14)
"""Named barriers, one of each for each group: `bar.sync` must be met at one place in the code. Triton
numbers its own from 0."""


@gluon.jit(do_not_specialize=["entries_at", "segments_at"])
def attend_on_hopper(
    query, keys, values, results, tables, entries_at, segments_at, query_stride, logit_scale, out_scale,
    G: gl.constexpr, ROWS: gl.constexpr, TILE: gl.constexpr, STAGES: gl.constexpr,
):  # fmt: skip
    """STAGES is how many packed tiles the loader keeps in flight."""
    GROUPS: gl.constexpr = ROWS // GROUP_ROWS
    DTYPE: gl.constexpr = query.dtype.element_ty if G.KEY_PAIRS == 1 else gl.float16
    rings = (_make_ring(DTYPE, TILE, G), _make_ring(DTYPE, TILE, G))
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
def _make_ring(DTYPE: gl.constexpr, TILE: gl.constexpr, G: gl.constexpr):
    tiles = gl.allocate_shared_memory(DTYPE, [SLOTS, TILE, G.HEAD_DIM], gl.NVMMASharedLayout(128, 16, rank=2))
    filled = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    drained = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    return Ring(tiles, filled, drained)


@gluon.jit
def _load(rings, keys, values, plan, G: gl.constexpr, STAGES: gl.constexpr, GROUPS: gl.constexpr):
    # Triton puts a barrier between these. Before `warp_specialize`, any barrier makes compute-sanitizer
    # report a race in Triton's dispatch of the groups, so they are set up here and announced.
    for slot in gl.static_range(SLOTS):
        for side in gl.static_range(2):
            # Copies report one by one, for each thread of the loader. An unpacked tile is reported once.
            mbarrier.init(rings[side].filled.index(slot), count=128 if G.KEY_PAIRS == 1 else 1)
            mbarrier.init(rings[side].drained.index(slot), count=GROUPS)
    for group in gl.static_range(GROUPS):
        _arrive_at(RINGS_READY + group)
    barrier()
    load_tiles(rings, keys, values, plan, G, STAGES)
    _leave()


@gluon.jit
def _multiply(rings, work, G: gl.constexpr, GROUP: gl.constexpr, TURNS: gl.constexpr):
    keys, values = rings
    query, results, plan, query_stride, logit_scale, out_scale = work
    TILE: gl.constexpr = keys.tiles.shape[1]
    LOGITS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, TILE, 16])
    ACC: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, G.HEAD_DIM, 16])
    WEIGHTS: gl.constexpr = gl.DotOperandLayout(0, ACC, 2)
    GLOBAL: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    q = gl.allocate_shared_memory(keys.tiles.dtype, [GROUP_ROWS, G.HEAD_DIM], keys.tiles.layout)
    no_logits = gl.zeros([GROUP_ROWS, TILE], gl.float32, LOGITS)
    if TURNS and GROUP == 1:
        _arrive_at(FIRST_TURN + 1 - GROUP)

    segment = steps.first_segment(plan, G)
    overlap.wait_for_earlier_kernels(G.OVERLAPPED)
    rows, dims = _indices(GROUP, G.HEAD_DIM, GLOBAL)
    queries = steps.load_queries(query, query_stride, segment, rows[:, None], dims, G)
    _wait_at(RINGS_READY + GROUP)
    count = 0  # tiles taken from each ring so far
    logits = warpgroup_mma_wait(0, deps=[_start_segment(queries, q, keys, count, segment, no_logits, G)])
    while segment.num_tokens > 0:
        following = steps.next_segment(plan, segment, G)
        _give_back(keys, count)
        peak = gl.full([GROUP_ROWS], steps.LOGIT_FLOOR, gl.float32, gl.SliceLayout(1, LOGITS))
        weights, _, peak = _softmax(logits, logit_scale, peak, segment, segment.first_key, GROUP, G)
        totals = gl.sum(_in_eights(weights), 1)  # summed across lanes only once, at the end
        TOTALS: gl.constexpr = totals.type.layout
        pairs = as_pairs(weights.to(q.dtype))
        acc = gl.zeros([GROUP_ROWS, G.HEAD_DIM], gl.float32, ACC)
        _prefetch_queries(query, query_stride, following, GROUP, G)

        for start in range(segment.first_key + TILE, segment.end_key, TILE):
            k = _take(keys, count + 1).permute((1, 0))
            if TURNS:
                _wait_at(FIRST_TURN + GROUP)
            logits = warpgroup_mma(q, k, no_logits, use_acc=False, is_async=True)
            operand = _as_operand(pairs, q.dtype, WEIGHTS)
            acc = warpgroup_mma(operand, _take(values, count), acc, is_async=True)
            if TURNS:
                _arrive_at(FIRST_TURN + 1 - GROUP)
            logits = warpgroup_mma_wait(1, deps=[logits])
            _give_back(keys, count + 1)
            weights, decay, peak = _softmax(logits, logit_scale, peak, segment, start, GROUP, G)
            totals = totals * _by_row(decay, TOTALS) + gl.sum(_in_eights(weights), 1)
            _take(values, count)  # returns at once, but its branch stops ptxas from hoisting the next wait
            acc, operand = warpgroup_mma_wait(0, deps=[acc, operand])
            _give_back(values, count)
            acc *= _by_row(decay, ACC)
            pairs = as_pairs(weights.to(q.dtype))
            count += 1

        operand = _as_operand(pairs, q.dtype, WEIGHTS)
        acc = warpgroup_mma(operand, _take(values, count), acc, is_async=True)
        if G.HEAD_DIM <= 128:  # wider ones do not fit the registers beside `acc`
            queries = steps.load_queries(query, query_stride, following, rows[:, None], dims, G)
        acc, operand = warpgroup_mma_wait(0, deps=[acc, operand])
        _give_back(values, count)
        count += 1
        outputs = _finish_segment(
            acc, peak, gl.sum(totals, 1), out_scale, q, results, segment, GROUP, GLOBAL, G
        )
        if G.HEAD_DIM > 128:
            queries = steps.load_queries(query, query_stride, following, rows[:, None], dims, G)
        # The stores follow the next segment's fence, which would wait for them, and overlap its product.
        logits = _start_segment(queries, q, keys, count, following, no_logits, G)
        steps.store_outputs(outputs, results, _whole_rows(segment, rows, G), dims, G)
        logits = warpgroup_mma_wait(0, deps=[logits])
        segment = following
    _leave()


@gluon.jit
def _leave():
    """Nothing follows the groups' work, so each ends by itself. Otherwise they would meet, trade registers
    again and go through Triton's dispatch once more, only to be told to end."""
    gl.inline_asm_elementwise("exit;", "=r", [], gl.int32, False, 1)


@gluon.jit
def _start_segment(queries, buffer, keys, count, segment, no_logits, G: gl.constexpr):
    """Starts the first tile's product. After the last segment there is no tile, and the result is unused."""
    buffer.store(steps.as_operand(queries, G))
    fence_async_shared()
    barrier()
    slot, phase = ring_slot(keys, count)
    mbarrier.wait(keys.filled.index(slot), phase, pred=segment.num_tokens > 0)
    return warpgroup_mma(
        buffer, keys.tiles.index(slot).permute((1, 0)), no_logits, use_acc=False, is_async=True
    )


@gluon.jit
def _prefetch_queries(query, query_stride, segment, GROUP: gl.constexpr, G: gl.constexpr):
    rows, lines = _indices(GROUP, G.HEAD_DIM // 32, gl.BlockedLayout([1, 1], [16, 2], [4, 1], [1, 0]))
    pointers, real = steps.find_queries(query, query_stride, segment, rows[:, None], G)
    overlap.prefetch(gl.where(real, pointers, query) + lines * 32)


@gluon.jit
def _take(ring, count):
    slot, phase = ring_slot(ring, count)
    mbarrier.wait(ring.filled.index(slot), phase)
    return ring.tiles.index(slot)


@gluon.jit
def _give_back(ring, count):
    slot, _ = ring_slot(ring, count)
    barrier()  # one thread reports for all four warps
    mbarrier.arrive(ring.drained.index(slot), count=1)


@gluon.jit
def _wait_at(BARRIER: gl.constexpr):
    gl.inline_asm_elementwise("bar.sync $1, 256;", "=r,n", [BARRIER], gl.int32, False, 1)


@gluon.jit
def _arrive_at(BARRIER: gl.constexpr):
    gl.inline_asm_elementwise("bar.arrive $1, 256;", "=r,n", [BARRIER], gl.int32, False, 1)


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
    # In two steps: with one warp at work on each scheduler, a long chain of maxima would leave it idle.
    largest = gl.max(gl.max(logits.reshape(GROUP_ROWS, 4, logits.shape[1] // 4), 1), 1)
    return steps.softmax_step(logits, gl.convert_layout(largest, peak.type.layout), logit_scale, peak)


@gluon.jit
def _as_operand(pairs, dtype: gl.constexpr, LAYOUT: gl.constexpr):
    """Weights go round the loop as pairs. As single halves, ptxas swaps each pair and swaps it back."""
    even, odd = halves(pairs, dtype)
    return gl.convert_layout(interleave(even, odd), LAYOUT, assert_trivial=True)


@gluon.jit
def _in_eights(tile):
    """[row, column] as [row, column / 8, 8]. A thread holds the whole middle axis."""
    return tile.reshape(tile.shape[0], tile.shape[1] // 8, 8)


@gluon.jit
def _by_row(numbers, LAYOUT: gl.constexpr):
    return gl.convert_layout(numbers, gl.SliceLayout(1, LAYOUT), assert_trivial=True)[:, None]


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
    buffer.store(outputs.to(OUT).to(buffer.dtype, bitcast=True))
    outputs = pair_order(buffer.load(GLOBAL), G.VALUE_PAIRS, True).to(OUT, bitcast=True)
    return gl.convert_layout(outputs, GLOBAL, assert_trivial=True)
