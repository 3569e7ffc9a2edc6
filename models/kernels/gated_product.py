"""The MLP's first product for many tokens on SM90, with the activation applied before anything is stored.

One warp fetches tiles into a ring, and eight multiply 128 tokens by 128 gates and their ups. The product
alone is a little slower than cuBLAS's, but the gates and ups never travel to memory and back.
"""

from functools import cache

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from fmha_serve.backends.native.kernels.hopper_loader import Ring, ring_slot
from fmha_serve.backends.native.kernels.renamed import barrier, tma_load, tma_store
from fmha_serve.backends.native.kernels.warpgroups import give_back
from fmha_serve.core import overlap
from fmha_serve.models.feed_forward_spec import Activation
from fmha_serve.models.kernels.activation import activated, as_constant

MIN_TOKENS = 512
"""With fewer there are too few tiles to share evenly."""

TILE, DEPTH = 128, 64
_TILE, _DEPTH, _SLOTS = map(gl.constexpr, (TILE, DEPTH, 4))
_BAND = gl.constexpr(8)
"""Tiles of tokens that stay in L2 while the weights go by."""


def gated_product(values: torch.Tensor, weight: torch.Tensor, activation: Activation) -> torch.Tensor:
    """`weight` holds the gates and then the ups. Rows are multiples of 16 bytes."""
    out = values.new_empty(len(values), len(weight) // 2)
    num_tiles = triton.cdiv(out.shape[0], TILE) * triton.cdiv(out.shape[1], TILE)
    _gated_product[(min(num_tiles, num_sms()),)](
        _in_tiles(values, TILE, DEPTH),
        _in_tiles(weight.unflatten(0, (2, -1)), 2, TILE, DEPTH),
        _in_tiles(out, TILE, TILE),
        len(values),
        OUTPUTS=out.shape[1],
        INPUTS=values.shape[1],
        ACTIVATION=as_constant(activation),
        num_warps=8,
        maxnreg=168,
        **overlap.launch_options(),
    )
    return out


@cache
def num_sms() -> int:
    return int(torch.cuda.get_device_properties().multi_processor_count)


def _in_tiles(tensor: torch.Tensor, *tile: int) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(tensor, list(tile), gl.NVMMASharedLayout(128, 16, rank=len(tile)))


@gluon.jit(do_not_specialize=["num_tokens"])
def _gated_product(
    values, weight, out, num_tokens,
    OUTPUTS: gl.constexpr, INPUTS: gl.constexpr, ACTIVATION: gl.constexpr, OVERLAPPED: gl.constexpr,
):  # fmt: skip
    overlap.let_next_kernel_start(OVERLAPPED)
    ring = Ring(
        gl.allocate_shared_memory(values.dtype, [_SLOTS, _TILE, _DEPTH], values.layout),
        gl.allocate_shared_memory(gl.int64, [_SLOTS, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [_SLOTS, 1], mbarrier.MBarrierLayout()),
    )
    weight_tiles = gl.allocate_shared_memory(values.dtype, [_SLOTS, 2, _TILE, _DEPTH], weight.layout)
    for slot in gl.static_range(_SLOTS):
        mbarrier.init(ring.filled.index(slot), count=1)
        mbarrier.init(ring.drained.index(slot), count=1)
    fence_async_shared()
    height = gl.cdiv(num_tokens, _TILE)
    WIDTH: gl.constexpr = (OUTPUTS + _TILE - 1) // _TILE
    overlap.wait_for_earlier_kernels(OVERLAPPED)
    gl.warp_specialize(
        [
            (_multiply, (out, ring, weight_tiles, height, WIDTH, INPUTS, ACTIVATION)),
            (_fetch, (values, weight, ring, weight_tiles, height, WIDTH, INPUTS)),
        ],
        [1],
        [40],
    )


@gluon.jit
def _corner(number, height, WIDTH: gl.constexpr):
    """The first token and output of a tile. Tiles are numbered down the columns of one band after another."""
    top, within = number // (_BAND * WIDTH) * _BAND, number % (_BAND * WIDTH)
    band = gl.minimum(height - top, _BAND)
    return (top + within % band) * _TILE, within // band * _TILE


@gluon.jit
def _fetch(values, weight, ring, weight_tiles, height, WIDTH: gl.constexpr, INPUTS: gl.constexpr):
    count = 0
    for number in range(gl.program_id(0), height * WIDTH, gl.num_programs(0)):
        token, output = _corner(number, height, WIDTH)
        for first in range(0, INPUTS, _DEPTH):
            slot, phase = ring_slot(ring, count)
            mbarrier.wait(ring.drained.index(slot), phase ^ 1)
            filled = ring.filled.index(slot)
            mbarrier.expect(filled, 3 * _TILE * _DEPTH * 2)
            tma_load(values, [token, first], filled, ring.tiles.index(slot))
            tma_load(weight, [0, output, first], filled, weight_tiles.index(slot))
            count += 1


@gluon.jit
def _multiply(
    out, ring, weight_tiles, height, WIDTH: gl.constexpr, INPUTS: gl.constexpr, ACTIVATION: gl.constexpr
):
    staged = gl.allocate_shared_memory(out.dtype, [_TILE, _TILE], out.layout)
    acc = gl.zeros([_TILE, 2 * _TILE], gl.float32, gl.NVMMADistributedLayout([3, 0], [8, 1], [16, 256, 16]))
    count = 0
    for number in range(gl.program_id(0), height * WIDTH, gl.num_programs(0)):
        for first in range(0, INPUTS, _DEPTH):
            slot, phase = ring_slot(ring, count)
            mbarrier.wait(ring.filled.index(slot), phase)
            both = weight_tiles.index(slot).reshape([2 * _TILE, _DEPTH]).permute((1, 0))
            acc = warpgroup_mma(ring.tiles.index(slot), both, acc, use_acc=first > 0, is_async=True)
            acc = warpgroup_mma_wait(1, deps=[acc])
            give_back(ring, count - 1, first > 0)
            count += 1
        acc = warpgroup_mma_wait(0, deps=[acc])
        give_back(ring, count - 1)

        gate, up = acc.reshape(_TILE, 2, _TILE).permute(0, 2, 1).split()
        result = activated(gate, up, ACTIVATION, True).to(out.dtype)
        tma.store_wait(0)
        barrier()
        staged.store(result)
        fence_async_shared()
        barrier()
        token, output = _corner(number, height, WIDTH)
        tma_store(out, [token, output], staged)
    tma.store_wait(0)
