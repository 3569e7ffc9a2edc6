"""What the SM90 kernels share: warpgroups that hand tiles to one another, and their products."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma

from fmha_serve.backends.native.kernels import steps
from fmha_serve.backends.native.kernels.hopper_loader import Ring, ring_slot
from fmha_serve.backends.native.kernels.renamed import barrier
from fmha_serve.backends.native.kernels.unpack import halves, interleave

GROUP_ROWS = gl.constexpr(64)
TILE_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(128, 16, rank=2))
RINGS_READY, FIRST_TURN = gl.constexpr(12), gl.constexpr(14)
"""Named barriers, one of each for each group: `bar.sync` must be met at one place in the code. Triton
numbers its own from 0."""


@gluon.jit
def make_ring(tiles):
    filled = gl.allocate_shared_memory(gl.int64, [tiles.shape[0], 1], mbarrier.MBarrierLayout())
    drained = gl.allocate_shared_memory(gl.int64, [tiles.shape[0], 1], mbarrier.MBarrierLayout())
    return Ring(tiles, filled, drained)


@gluon.jit
def announce_rings(GROUPS: gl.constexpr):
    """The loader sets the rings' barriers up, and then calls this. Before `warp_specialize`, any barrier
    makes compute-sanitizer report a race in Triton's dispatch of the groups."""
    for group in gl.static_range(GROUPS):
        arrive_at(RINGS_READY + group)
    barrier()


@gluon.jit
def start_logits(queries, keys, slot, no_logits):
    """Both come in parts, side by side, since a buffer's width is a power of two."""
    logits = no_logits
    for part in gl.static_range(len(keys)):
        k = keys[part].index(slot).permute((1, 0))
        logits = warpgroup_mma(queries[part], k, logits, use_acc=part > 0, is_async=True)
    return logits


@gluon.jit
def softmax_step(logits, logit_scale, peak):
    # In two steps: with one warp at work on each scheduler, a long chain of maxima would leave it idle.
    largest = gl.max(gl.max(logits.reshape(GROUP_ROWS, 4, logits.shape[1] // 4), 1), 1)
    return steps.softmax_step(logits, gl.convert_layout(largest, peak.type.layout), logit_scale, peak)


@gluon.jit
def leave():
    """Nothing follows the groups' work, so each ends by itself. Otherwise they would meet, trade registers
    again and go through Triton's dispatch once more, only to be told to end."""
    gl.inline_asm_elementwise("exit;", "=r", [], gl.int32, False, 1)


@gluon.jit
def take(ring, count):
    """Waits for the ring's `count`-th tile, and gives its slot."""
    slot, phase = ring_slot(ring, count)
    mbarrier.wait(ring.filled.index(slot), phase)
    return slot


@gluon.jit
def give_back(ring, count, exists=True):
    slot, _ = ring_slot(ring, count)
    barrier()  # one thread reports for all four warps
    mbarrier.arrive(ring.drained.index(slot), count=1, pred=exists)


@gluon.jit
def wait_at(BARRIER: gl.constexpr):
    gl.inline_asm_elementwise("bar.sync $1, 256;", "=r,n", [BARRIER], gl.int32, False, 1)


@gluon.jit
def arrive_at(BARRIER: gl.constexpr):
    gl.inline_asm_elementwise("bar.arrive $1, 256;", "=r,n", [BARRIER], gl.int32, False, 1)


@gluon.jit
def as_operand(pairs, dtype: gl.constexpr, LAYOUT: gl.constexpr):
    """Weights go round the loop as pairs. As single halves, ptxas swaps each pair and swaps it back."""
    even, odd = halves(pairs, dtype)
    return gl.convert_layout(interleave(even, odd), LAYOUT, assert_trivial=True)


@gluon.jit
def in_eights(tile):
    """[row, column] as [row, column / 8, 8]. A thread holds the whole middle axis."""
    return tile.reshape(tile.shape[0], tile.shape[1] // 8, 8)


@gluon.jit
def by_row(numbers, LAYOUT: gl.constexpr):
    return gl.convert_layout(numbers, gl.SliceLayout(1, LAYOUT), assert_trivial=True)[:, None]
