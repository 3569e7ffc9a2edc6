"""What an attention library is: its limits as data, and a way to build a kernel for a case."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from fmha_serve.core.batch import Batch, BatchLimits
from fmha_serve.core.case import PAGE_SIZES, AttentionCase, Dtype, LayerKind, Phase, ScaleOrder
from fmha_serve.kvcache.layout import NVFP4_BLOCK
from fmha_serve.kvcache.sharing import SharingRule

if TYPE_CHECKING:
    from torch import Tensor

    from fmha_serve.kvcache.pools import LayerPages

INSTALL_COMMANDS = {
    "triton": "pip install 'triton>=3.6'",
    "flashinfer": "pip install flashinfer-python==0.7.8.post1",
}


@dataclass(frozen=True)
class Refusal:
    reason: str
    fix: str | None = None
    """What would remove this reason, if the operator can change it."""

    def __str__(self) -> str:
        return f"{self.reason} ({self.fix})" if self.fix else self.reason


class Kernel(Protocol):
    def plan(self, batch: Batch) -> None:
        """Prepares for `batch`: once per step for all layers of the case, outside any CUDA graph."""

    def run(
        self,
        query: Any,
        pages: "LayerPages",
        out: "Tensor",
        sinks: "Tensor | None" = None,
        stats: "Tensor | None" = None,
    ) -> None:
        """Causal attention for the planned batch, whose new keys and values are in the cache.

        `query` is [token, head, dim] with any token stride, and `out` the same but contiguous.
        A kind of layer that needs more has a class of queries, which is sliced by token as a tensor is.
        `sinks` is FP32 [head]: one more logit in each softmax, unscaled and with no value.
        `stats`, FP32 [token, head, 2], receives (m, l) with l * exp(m) = the sum of exp(logit).
        """

    def load(self, query: Any, pages: "LayerPages", out: "Tensor", sinks: "Tensor | None") -> None:
        """Called once at start-up, before any plan. A kernel that picks its launches by the batch builds
        them all here, for tensors like these."""
        return


class FmhaLibrary(ABC):
    """A subclass overrides the limits that it has. Its module imports neither torch nor kernels."""

    name: ClassVar[str]
    package: ClassVar[str | None] = None
    sms: ClassVar[Collection[int] | None] = None
    """The architectures that it runs on. None means any device, the CPU included."""

    kind: ClassVar[LayerKind] = LayerKind.GQA
    """A library that serves several kinds of layer has a class for each, under one name."""

    phases: ClassVar[Collection[Phase]] = tuple(Phase)
    page_sizes: ClassVar[Collection[int]] = PAGE_SIZES
    head_dims: ClassVar[Collection[int] | None] = None
    query_dtypes: ClassVar[Collection[Dtype]] = (Dtype.BF16, Dtype.FP16)
    quantized_dtypes: ClassVar[Collection[Dtype]] = (Dtype.FP8, Dtype.NVFP4)
    converts_cache: ClassVar[bool] = False
    """It reads an unquantized cache whose dtype is not the queries'."""

    scale_orders: ClassVar[Collection[ScaleOrder]] = (ScaleOrder.LINEAR,)
    caps_logits: ClassVar[bool] = False
    gives_statistics: ClassVar[bool] = True
    takes_bounds: ClassVar[bool] = False
    """For MLA under Helix: it heeds `Batch.kv_bounds`, and in prefill `LatentQuery.sharers`."""

    capturable: ClassVar[bool] = True
    """Its decode and verify kernels take graphed batches."""

    pads_steps: ClassVar[bool] = False
    """Its kernels, for prefill too, take batches with a `padded_step`."""

    @abstractmethod
    def build(self, case: AttentionCase, limits: BatchLimits) -> Kernel:
        """A kernel for a case that `refusals` has nothing against."""

    def rounds_queries(self, case: AttentionCase) -> bool:
        """Whether it rounds queries to FP8 in this case."""
        return False

    def sharing_rule(self, case: AttentionCase) -> SharingRule | None:
        """When its kernel wants `Batch.shared_runs`, in order to read shared pages only once."""
        return None

    def refusals(self, case: AttentionCase) -> Iterator[Refusal]:
        """Every reason why it cannot serve the case."""
        layer, device = case.layer, case.device
        if self.sms is not None and device.sm not in self.sms:
            yield Refusal(f"needs {_architectures(self.sms)}, not {device}")
        elif self.package and self.package not in device.packages:
            yield Refusal(f"{self.package} is not installed", INSTALL_COMMANDS.get(self.package))
        if layer.kind is not self.kind:
            yield Refusal(f"serves no {layer.kind} layers")
            return  # the limits below are about its own kind of layer
        if layer.soft_cap and not self.caps_logits:
            yield Refusal("does not soft-cap logits")
        if case.context_ranks > 1 and not self.takes_bounds:
            yield Refusal("takes no bound for each query token, which Helix needs", "--cp_size 1")
        if case.context_ranks > 1 and not self.gives_statistics:
            yield Refusal("gives no softmax statistics, which Helix needs", "--cp_size 1")
        if case.phase not in self.phases:
            yield Refusal(f"serves {_either(self.phases)}, not {case.phase}")
        if case.page_size not in self.page_sizes:
            yield Refusal(
                f"takes page size {_either(self.page_sizes)}, not {case.page_size}",
                f"--set kv_cache_config.tokens_per_block={max(self.page_sizes)}",
            )
        if self.head_dims is not None and layer.head_dim not in self.head_dims:
            yield Refusal(f"takes head size {_either(self.head_dims)}, not {layer.head_dim}")
        if layer.dtype not in self.query_dtypes:
            yield Refusal(
                f"takes {_either(self.query_dtypes)} queries, not {layer.dtype}", "--set dtype=bfloat16"
            )
        kv_dtypes = [*(self.query_dtypes if self.converts_cache else [layer.dtype]), *self.quantized_dtypes]
        own_dtype = f"--kv_cache_dtype {layer.dtype if layer.dtype in self.query_dtypes else 'auto'}"
        if case.kv_dtype not in kv_dtypes:
            yield Refusal(f"reads a {_either(kv_dtypes)} cache here, not {case.kv_dtype}", own_dtype)
        elif case.kv_dtype.of_values is Dtype.NVFP4 and layer.head_dim % NVFP4_BLOCK:
            yield Refusal(
                f"nvfp4 needs a head size that {NVFP4_BLOCK} divides, not {layer.head_dim}", own_dtype
            )


def _architectures(sms: Collection[int]) -> str:
    return f"SM{sms.start} or later" if isinstance(sms, range) else _either([f"SM{sm}" for sm in sms])


def _either(choices: Collection[object]) -> str:
    if isinstance(choices, range):
        return f"{choices.start} to {choices[-1]} in steps of {choices.step}"
    *most, last = map(str, choices)
    return f"{', '.join(most)} or {last}" if most else last
