"""FlashInfer's kernel families. Each is a library of its own, since their limits differ."""

from collections.abc import Iterator

from fmha_serve.backends.library import FmhaLibrary, Kernel, Refusal
from fmha_serve.core.batch import BatchLimits
from fmha_serve.core.case import AttentionCase, Dtype, Phase, ScaleOrder


class Fa2(FmhaLibrary):
    name = "flashinfer_fa2"
    package = "flashinfer"
    sms = range(80, 1000)
    head_dims = (64, 128, 192, 256, 512)

    def build(self, case: AttentionCase, limits: BatchLimits) -> Kernel:
        from fmha_serve.backends.flashinfer.wrapper import WrapperKernel

        return WrapperKernel("fa2", case, limits)


class Fa3(FmhaLibrary):
    name = "flashinfer_fa3"
    package = "flashinfer"
    sms = (90,)
    phases = (Phase.PREFILL,)  # it never splits the keys, so a few queries would leave the card idle
    head_dims = (64, 128, 256)
    quantized_dtypes = ()

    def build(self, case: AttentionCase, limits: BatchLimits) -> Kernel:
        from fmha_serve.backends.flashinfer.wrapper import WrapperKernel

        return WrapperKernel("fa3", case, limits)


class Xqa(FmhaLibrary):
    name = "flashinfer_xqa"
    package = "flashinfer"
    sms = (90, 100, 103, 107, 120)
    phases = (Phase.DECODE, Phase.VERIFY)
    head_dims = (64, 128, 256)
    quantized_dtypes = (Dtype.FP8,)
    gives_statistics = False

    MAX_GROUP_SIZE = 32

    def refusals(self, case: AttentionCase) -> Iterator[Refusal]:
        yield from super().refusals(case)
        if case.layer.kind is self.kind and case.layer.group_size > self.MAX_GROUP_SIZE:
            yield Refusal(
                f"takes up to {self.MAX_GROUP_SIZE} query heads per KV head, not {case.layer.group_size}"
            )
        if case.phase is Phase.VERIFY and case.kv_dtype is Dtype.BF16:
            yield Refusal("misses the accuracy bound in verify over a bf16 cache")

    def rounds_queries(self, case: AttentionCase) -> bool:
        """Its Hopper FP8 kernel does. Verify leaves that kernel for small groups, windows and sinks."""
        layer = case.layer
        generic_verify = case.query_len > 1 and (
            case.query_len * layer.group_size <= 32 or layer.window is not None or layer.has_sinks
        )
        return case.kv_dtype is Dtype.FP8 and case.device.sm == 90 and not generic_verify

    def build(self, case: AttentionCase, limits: BatchLimits) -> Kernel:
        from fmha_serve.backends.flashinfer.xqa import XqaKernel

        return XqaKernel(case, limits)


class TrtllmGen(FmhaLibrary):
    name = "flashinfer_trtllm_gen"
    package = "flashinfer"
    sms = (100, 103, 107)
    head_dims = (64, 128, 256)
    scale_orders = (ScaleOrder.INTERLEAVED,)

    def refusals(self, case: AttentionCase) -> Iterator[Refusal]:
        yield from super().refusals(case)
        layer = case.layer
        if layer.kind is not self.kind:
            return
        is_nvfp4 = case.kv_dtype is Dtype.NVFP4
        if is_nvfp4 and layer.head_dim == 64:
            yield Refusal("reads nvfp4 at head size 128 or 256, not 64", f"--kv_cache_dtype {layer.dtype}")
        # A decode or verify tile holds a whole group of heads, or an equal part of one. For NVFP4 that
        # binds prefill too: it would leave a scale order that no other fast library can decode from.
        tile = 16 if is_nvfp4 or (layer.dtype, case.kv_dtype) == (Dtype.FP16, Dtype.FP8) else 128
        is_tiled = is_nvfp4 or case.phase is not Phase.PREFILL
        if is_tiled and layer.group_size > tile and layer.group_size % tile:
            yield Refusal(
                f"takes up to {tile} query heads per KV head here, or a multiple, not {layer.group_size}"
            )

    def rounds_queries(self, case: AttentionCase) -> bool:
        """Only its decode kernels take 16-bit queries over a quantized cache, and only over FP8."""
        return case.kv_dtype is Dtype.NVFP4 or (case.kv_dtype is Dtype.FP8 and case.phase is Phase.PREFILL)

    def build(self, case: AttentionCase, limits: BatchLimits) -> Kernel:
        from fmha_serve.backends.flashinfer.trtllm_gen import TrtllmGenKernel

        return TrtllmGenKernel(case, limits, rounds_queries=self.rounds_queries(case))
