"""The limits of the MLA libraries that are not our own."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from fmha_serve.backends.latent.library import LatentLibrary
from fmha_serve.backends.library import Refusal
from fmha_serve.core.batch import BatchLimits
from fmha_serve.core.case import AttentionCase, Dtype, Phase

if TYPE_CHECKING:
    from fmha_serve.backends.latent.primitives import AbsorbedAttention, DenseAttention


class LatentSdpa(LatentLibrary):
    name = "sdpa"
    query_dtypes = (Dtype.BF16, Dtype.FP16, Dtype.FP32)
    converts_cache = True
    cached = expanded = None
    takes_scale = False  # it would round its results twice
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
    takes_scale = False  # it would round the scale to BF16, and then each scaled value

    def refusals(self, case: AttentionCase) -> Iterator[Refusal]:
        yield from super().refusals(case)
        layer = case.layer
        if _reads_fp8_in_place(case) and (case.device.sm, layer.dtype) != (90, Dtype.BF16):
            yield Refusal(
                "reads an fp8 latent only on SM90, with bf16 queries", f"--kv_cache_dtype {layer.dtype}"
            )

    def absorbed(self, case: AttentionCase, limits: BatchLimits) -> "AbsorbedAttention":
        from fmha_serve.backends.flashinfer.latent_wrappers import TILE_ROWS, WrapperAbsorbed
        from fmha_serve.backends.latent.bounds import WithBounds

        # Where a tile ends inside a token's heads its causal mask can lose a key, and it refuses the plan.
        heads = case.layer.num_heads
        cuts_tokens = case.query_len > 1 and case.query_len * heads > TILE_ROWS and TILE_ROWS % heads != 0
        return WithBounds(WrapperAbsorbed, case, limits, always=cuts_tokens)

    def dense(self, case: AttentionCase, limits: BatchLimits) -> "DenseAttention":
        from fmha_serve.backends.flashinfer.latent_wrappers import WrapperDense

        return WrapperDense(case)


class _ForBlackwell(LatentLibrary):
    package = "flashinfer"
    sms = (100, 103, 107)
    query_dtypes = (Dtype.BF16,)

    def rounds_queries(self, case: AttentionCase) -> bool:
        return _reads_fp8_in_place(case)


class LatentTrtllmGen(_ForBlackwell):
    name = "flashinfer_trtllm_gen"

    def refusals(self, case: AttentionCase) -> Iterator[Refusal]:
        yield from super().refusals(case)
        if case.phase is Phase.PREFILL:
            return
        if case.device.sm == 107:
            yield Refusal(f"has no page size for MLA in {case.phase} on SM107: its kernels lack 128")
        elif case.page_size not in (32, 64):
            yield Refusal(
                f"takes page size 32 or 64 for MLA in {case.phase}, not {case.page_size}",
                "--set kv_cache_config.tokens_per_block=64",
            )
        if (heads := case.layer.num_heads) > 64 and heads % 128:
            yield Refusal(f"takes up to 64 MLA heads in {case.phase}, or 128, not {heads}")

    def absorbed(self, case: AttentionCase, limits: BatchLimits) -> "AbsorbedAttention":
        from fmha_serve.backends.flashinfer.latent_trtllm_gen import TrtllmGenAbsorbed
        from fmha_serve.backends.latent.bounds import WithBounds

        return WithBounds(TrtllmGenAbsorbed, case, limits)

    def dense(self, case: AttentionCase, limits: BatchLimits) -> "DenseAttention":
        from fmha_serve.backends.flashinfer.latent_trtllm_gen import TrtllmGenDense

        return TrtllmGenDense(case)


class PrimsTs(_ForBlackwell):
    name = "prims_ts"

    def absorbed(self, case: AttentionCase, limits: BatchLimits) -> "AbsorbedAttention":
        from fmha_serve.backends.flashinfer.prims_ts import PrimsTsAbsorbed
        from fmha_serve.backends.latent.bounds import WithBounds

        return WithBounds(PrimsTsAbsorbed, case, limits)

    def dense(self, case: AttentionCase, limits: BatchLimits) -> "DenseAttention":
        from fmha_serve.backends.flashinfer.prims_ts import PrimsTsDense

        return PrimsTsDense(case)


def _reads_fp8_in_place(case: AttentionCase) -> bool:
    """Prefill does not: it is given expanded keys and values in the queries' dtype."""
    return case.layer.latent is not None and case.kv_dtype is Dtype.FP8 and case.phase is not Phase.PREFILL
