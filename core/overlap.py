"""Programmatic dependent launch: on SM90 and later, a kernel starts while the one before it still runs.

Every kernel that is launched this way must wait, since the next one takes its end for that of all
before it. This module imports Triton, so only kernels import it.
"""

from functools import cache

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq


@cache
def launch_options() -> dict[str, bool]:
    """For a kernel with an `OVERLAPPED` parameter, on the current device."""
    return dict.fromkeys(("OVERLAPPED", "launch_pdl"), bool(cuda_capability_geq(9)))


@triton.jit
def let_next_kernel_start(OVERLAPPED: tl.constexpr):
    if OVERLAPPED:
        tl.inline_asm_elementwise("griddepcontrol.launch_dependents;", "=r", [], tl.int32, False, 1)


@triton.jit
def wait_for_earlier_kernels(OVERLAPPED: tl.constexpr):
    """Until this returns, a kernel may write nothing, and read only what no kernel of the step writes."""
    if OVERLAPPED:
        tl.inline_asm_elementwise("griddepcontrol.wait;", "=r", [], tl.int32, False, 1)


@triton.jit
def prefetch(pointers):
    """Asks L2 for these addresses. Unlike a load, this is safe while earlier kernels still write them."""
    tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [pointers], tl.int32, False, 1)
