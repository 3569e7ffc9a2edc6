"""`native`: our Triton kernels, for every KV dtype, page size and phase."""

from fmha_serve.backends.library import FmhaLibrary, Kernel
from fmha_serve.backends.native.tiling import KernelKind, choose_tiling, sharing_rule
from fmha_serve.core.batch import BatchLimits
from fmha_serve.core.case import AttentionCase, Dtype, Phase
from fmha_serve.kvcache.sharing import SharingRule


class Native(FmhaLibrary):
    name = "native"
    package = "triton"
    sms = range(80, 1000)
    head_dims = range(16, 257, 16)
    quantized_dtypes = (Dtype.FP8, Dtype.NVFP4, Dtype.FP8_NVFP4)
    converts_cache = True
    pads_steps = True
    caps_logits = True

    def sharing_rule(self, case: AttentionCase) -> SharingRule | None:
        return sharing_rule(case)

    def build(self, case: AttentionCase, limits: BatchLimits) -> Kernel:
        from fmha_serve.backends.native.expanding import ExpandingKernel
        from fmha_serve.backends.native.launcher import NativeKernel

        unpacks_on_hopper = case.kv_dtype.is_quantized and choose_tiling(case).kernel is KernelKind.HOPPER
        return (ExpandingKernel if unpacks_on_hopper and case.phase is Phase.PREFILL else NativeKernel)(
            case, limits
        )
