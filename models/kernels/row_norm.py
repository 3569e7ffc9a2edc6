"""An RMS norm of rows that may lie apart, which can add a vector to them in the same pass."""

import torch
import triton
import triton.language as tl

from fmha_serve.core import overlap


@triton.jit
def _norm_rows(
    rows, gain, addend, out, STRIDE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    EPS: tl.constexpr, OVERLAPPED: tl.constexpr,
):  # fmt: skip
    overlap.let_next_kernel_start(OVERLAPPED)
    token, channels = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    row, live = rows + token * STRIDE + channels, channels < WIDTH
    gains = tl.load(gain + channels, live).to(tl.float32)
    if addend is not None:
        added = tl.load(addend + channels, live).to(tl.float32)
    overlap.wait_for_earlier_kernels(OVERLAPPED)
    x = tl.load(row, live, 0.0).to(tl.float32)
    if addend is not None:
        tl.store(row, x + added, live)
    tl.store(out + token * WIDTH + channels, x * tl.rsqrt(tl.sum(x * x) / WIDTH + EPS) * gains, live)


def norm_rows(
    rows: torch.Tensor, gain: torch.Tensor, eps: float, addend: torch.Tensor | None = None
) -> torch.Tensor:
    """Gives the normed rows as they were before the addition, contiguous."""
    out, block = rows.new_empty(rows.shape), triton.next_power_of_2(rows.shape[1])
    _norm_rows[(len(rows),)](
        rows, gain, addend, out, rows.stride(0), rows.shape[1], block, eps,
        num_warps=min(max(block // 1024, 1), 16), **overlap.launch_options(),
    )  # fmt: skip
    return out
