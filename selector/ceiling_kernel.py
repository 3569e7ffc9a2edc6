"""A kernel that does next to nothing but read. Unlike `torch.sum`, its blocks never combine their results."""

import torch
import triton
import triton.language as tl


@triton.jit
def _sum_block(values, sums, BLOCK: tl.constexpr):
    block = tl.program_id(0)
    tl.store(sums + block, tl.sum(tl.load(values + block.to(tl.int64) * BLOCK + tl.arange(0, BLOCK))))


def block_sums(values: torch.Tensor, block_size: int) -> torch.Tensor:
    """The sum of each whole block of a contiguous vector. `block_size` is a power of two."""
    sums = values.new_empty(len(values) // block_size)
    _sum_block[(len(sums),)](values, sums, BLOCK=block_size, num_warps=8)
    return sums
