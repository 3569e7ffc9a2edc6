"""The order in which libraries are asked when `TLLM_FMHA_LIBS` does not say."""

from collections.abc import Collection
from dataclasses import dataclass

from fmha_serve.core.case import AttentionCase, Dtype, LayerKind, Phase

SLOW_LIBRARY = "sdpa"


@dataclass(frozen=True)
class DefaultOrder:
    libraries: tuple[str, ...]
    sms: Collection[int | None] | None = None
    phases: Collection[Phase] = tuple(Phase)
    kv_dtypes: Collection[Dtype] = tuple(Dtype)
    kinds: Collection[LayerKind] = tuple(LayerKind)

    def covers(self, case: AttentionCase) -> bool:
        on_device = self.sms is None or case.device.sm in self.sms
        is_alike = case.phase in self.phases and case.kv_dtype in self.kv_dtypes
        return on_device and is_alike and case.layer.kind in self.kinds


# The first row that covers a case gives its order. On a GPU `sdpa` is no hidden last resort.
DEFAULT_ORDERS = (
    DefaultOrder(("sdpa",), sms=[None]),
    DefaultOrder(("msa_decode", "msa_prefill"), kinds=[LayerKind.SPARSE]),
    DefaultOrder(("native",), kinds=[LayerKind.RECURRENT]),
    DefaultOrder(
        ("flashinfer_trtllm_gen", "native", "flashinfer_mla"), sms=[100, 103, 107], kinds=[LayerKind.MLA]
    ),
    DefaultOrder(("native", "flashinfer_mla"), kinds=[LayerKind.MLA]),
    # We have not measured these architectures, so they follow TensorRT-LLM.
    DefaultOrder(
        ("flashinfer_trtllm_gen", "native", "flashinfer_xqa", "flashinfer_fa2"), sms=[100, 103, 107]
    ),
    # XQA would round the queries to FP8 here.
    DefaultOrder(("native", "flashinfer_fa2"), sms=[90], kv_dtypes=[Dtype.FP8]),
    DefaultOrder(("native", "flashinfer_xqa", "flashinfer_fa3", "flashinfer_fa2")),
)


def first_name(library: str, case: AttentionCase) -> str:
    """For a sparse layer, `native` is a second name for the kernels of an `msa` library."""
    if library == "native" and case.layer.kind is LayerKind.SPARSE:
        return "msa_prefill" if case.phase is Phase.PREFILL else "msa_decode"
    return library


def default_order(case: AttentionCase) -> tuple[str, ...]:
    return next(row.libraries for row in DEFAULT_ORDERS if row.covers(case))
