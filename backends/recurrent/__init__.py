"""The libraries for recurrent layers: Kimi's delta attention (KDA), whose cache is one state a request."""

from collections.abc import Iterator

from fmha_serve.backends.library import FmhaLibrary, Kernel, Refusal
from fmha_serve.core.batch import BatchLimits
from fmha_serve.core.case import AttentionCase, Dtype, LayerKind, Phase


class _RecurrentLibrary(FmhaLibrary):
    kind = LayerKind.RECURRENT
    phases = (Phase.PREFILL, Phase.DECODE)  # a state cannot give back a rejected draft
    quantized_dtypes = ()
    gives_statistics = False

    def refusals(self, case: AttentionCase) -> Iterator[Refusal]:
        yield from super().refusals(case)
        if case.layer.kind is self.kind and case.layer.conv_taps < 2:
            yield Refusal(f"takes a convolution of 2 taps or more, not {case.layer.conv_taps}")


class NativeRecurrent(_RecurrentLibrary):
    name = "native"
    package = "triton"
    sms = range(80, 1000)
    head_dims = (32, 64, 128)
    pads_steps = True

    def build(self, case: AttentionCase, limits: BatchLimits) -> Kernel:
        from fmha_serve.backends.recurrent.native import DecodeKernel, PrefillKernel

        return (PrefillKernel if case.phase is Phase.PREFILL else DecodeKernel)(case, limits)


class SdpaRecurrent(_RecurrentLibrary):
    """Plain torch, under the name that the plain torch path has for every other kind of layer."""

    name = "sdpa"
    query_dtypes = (Dtype.BF16, Dtype.FP16, Dtype.FP32)
    capturable = False

    def build(self, case: AttentionCase, limits: BatchLimits) -> Kernel:
        from fmha_serve.backends.recurrent.plain import PlainKernel

        return PlainKernel()


LIBRARIES: tuple[type[FmhaLibrary], ...] = (NativeRecurrent, SdpaRecurrent)
