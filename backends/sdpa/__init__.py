"""`sdpa`: torch's own attention over pages gathered one request at a time. It runs anywhere."""

from fmha_serve.backends.library import FmhaLibrary, Kernel
from fmha_serve.core.batch import BatchLimits
from fmha_serve.core.case import AttentionCase, Dtype, ScaleOrder


class Sdpa(FmhaLibrary):
    name = "sdpa"
    query_dtypes = (Dtype.BF16, Dtype.FP16, Dtype.FP32)
    quantized_dtypes = (Dtype.FP8, Dtype.NVFP4, Dtype.FP8_NVFP4)
    converts_cache = True
    scale_orders = tuple(ScaleOrder)
    caps_logits = True
    capturable = False  # the shapes of its calls follow each request's length

    def build(self, case: AttentionCase, limits: BatchLimits) -> Kernel:
        from fmha_serve.backends.sdpa.kernel import SdpaKernel

        return SdpaKernel(case)
