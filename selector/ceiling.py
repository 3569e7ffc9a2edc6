"""How fast the device can read its memory, which no decode kernel can beat."""

from collections.abc import Callable
from functools import partial

import torch

from fmha_serve.core.device import Device
from fmha_serve.selector.measure import time_us

GPU_BYTES, CPU_BYTES = 2 << 30, 256 << 20
"""Far more than any cache, and on a GPU enough to hide the start and the end of a kernel."""

BLOCK_SIZES = (4096, 16384)


def read_ceiling_tb_per_s(device: Device) -> float:
    """The best of several ways to sum one large tensor."""
    size = GPU_BYTES if device.is_gpu else CPU_BYTES
    values = torch.rand(size // 4, dtype=torch.float32, device=device.torch_name)
    readers: list[Callable[[], object]] = [values.sum]
    if "triton" in device.packages:
        from fmha_serve.selector.ceiling_kernel import block_sums

        readers += [partial(block_sums, values, block_size) for block_size in BLOCK_SIZES]
    for read in readers:
        read()  # compiles, which it cannot do while a graph is captured
    return size / min(time_us([read], on_gpu=device.is_gpu) for read in readers) / 1e6
