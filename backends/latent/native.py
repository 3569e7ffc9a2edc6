"""`native` for MLA layers: our Triton kernels."""

from typing import TYPE_CHECKING

from fmha_serve.backends.latent.library import LatentLibrary
from fmha_serve.backends.native import Native
from fmha_serve.core.batch import BatchLimits
from fmha_serve.core.case import AttentionCase

if TYPE_CHECKING:
    from fmha_serve.backends.latent.primitives import AbsorbedAttention, DenseAttention


class LatentNative(LatentLibrary):
    name, package, sms = Native.name, Native.package, Native.sms
    cached = ((128, 64), (256, 64), (512, 64))

    def absorbed(self, case: AttentionCase, limits: BatchLimits) -> "AbsorbedAttention":
        from fmha_serve.backends.latent.native_absorbed import NativeAbsorbed

        return NativeAbsorbed(case, limits)

    def dense(self, case: AttentionCase, limits: BatchLimits) -> "DenseAttention":
        from fmha_serve.backends.latent.native_dense import NativeDense

        return NativeDense(case, limits)
