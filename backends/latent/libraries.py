"""The limits of the MLA libraries that are not our own."""

from typing import TYPE_CHECKING

from fmha_serve.backends.latent.library import LatentLibrary
from fmha_serve.core.batch import BatchLimits
from fmha_serve.core.case import AttentionCase, Dtype

if TYPE_CHECKING:
    from fmha_serve.backends.latent.primitives import AbsorbedAttention, DenseAttention


class LatentSdpa(LatentLibrary):
    name = "sdpa"
    query_dtypes = (Dtype.BF16, Dtype.FP16, Dtype.FP32)
    converts_cache = True
    cached = expanded = None
    capturable = False  # the shapes of its calls follow each request's length

    def absorbed(self, case: AttentionCase, limits: BatchLimits) -> "AbsorbedAttention":
        from fmha_serve.backends.latent.sdpa import SdpaAbsorbed

        return SdpaAbsorbed(case)

    def dense(self, case: AttentionCase, limits: BatchLimits) -> "DenseAttention":
        from fmha_serve.backends.latent.sdpa import SdpaDense

        return SdpaDense(case)


class FlashInferMla(LatentLibrary):
    name = "flashinfer_mla"
    package = "flashinfer"
    sms = range(80, 1000)

    def absorbed(self, case: AttentionCase, limits: BatchLimits) -> "AbsorbedAttention":
        from fmha_serve.backends.flashinfer.latent_wrappers import WrapperAbsorbed

        return WrapperAbsorbed(case, limits)

    def dense(self, case: AttentionCase, limits: BatchLimits) -> "DenseAttention":
        from fmha_serve.backends.flashinfer.latent_wrappers import WrapperDense

        return WrapperDense(case)


class LatentTrtllmGen(FlashInferMla):
    name = "flashinfer_trtllm_gen"
    sms = (100, 103, 107)


class PrimsTs(FlashInferMla):
    name = "prims_ts"
    sms = (100, 103, 107)
