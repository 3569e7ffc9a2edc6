"""`native`: our Triton kernels, for every KV dtype, page size and phase."""

from fmha_serve.backends.library import FmhaLibrary, Kernel
from fmha_serve.core.batch import BatchLimits
from fmha_serve.core.case import AttentionCase, ScaleOrder


class Native(FmhaLibrary):
    name = "native"
    package = "triton"
    sms = range(80, 1000)
    head_dims = range(16, 257, 16)
    converts_cache = True
    scale_orders = tuple(ScaleOrder)

    def build(self, case: AttentionCase, limits: BatchLimits) -> Kernel:
        from fmha_serve.backends.native.launcher import NativeKernel

        return NativeKernel(case, limits)
