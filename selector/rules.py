"""Deployment rules that hold for an architecture or a model, whatever the libraries themselves could do."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from importlib import metadata

from fmha_serve.backends.library import Refusal
from fmha_serve.core.case import AttentionCase, Dtype, LayerKind, LayerSpec, Phase
from fmha_serve.core.device import Device
from fmha_serve.core.errors import SetupError

MINIMAX_M3_MSA = "minimax_m3_msa"
"""The trait of a MiniMax-M3 deployment with `sparse_attention_config.implementation: msa`."""

HYBRID_CACHE = "hybrid_cache"
"""The trait of a model whose sparse layers alone take an NVFP4 cache. Its other layers then use FP8."""

PINNING_SMS = (100, 103, 107)
"""Where a layer keeps to its `pinned_library`, as in TensorRT-LLM. Elsewhere the chain has faster ones."""


@dataclass(frozen=True)
class ExtraPageSizes:
    """One library serves these page sizes alone, and paged GQA layers of these sizes must use it."""

    sm: int
    page_sizes: Collection[int]
    library: str
    unaffected: Collection[str]
    """Libraries that may serve such a layer all the same, because they do not read pages in place."""


@dataclass(frozen=True)
class DtypeDowngrade:
    """A KV dtype is replaced, with a warning."""

    sm: int
    asked: Dtype
    given: Dtype
    exempt_trait: str


EXTRA_PAGE_SIZES = (ExtraPageSizes(107, [128], "flashinfer_trtllm_gen", unaffected=["sdpa"]),)

DTYPE_DOWNGRADES = (DtypeDowngrade(107, Dtype.NVFP4, Dtype.FP8, exempt_trait=MINIMAX_M3_MSA),)

OLDEST_TRITON = {107: (3, 9)}
"""Every cache write is a Triton kernel, and older versions abort in LLVM or ptxas for this architecture."""


def require_triton_for(device: Device) -> None:
    """For the device of this machine, whose installed Triton can be asked."""
    oldest = OLDEST_TRITON.get(device.sm or 0)
    if oldest is None or "triton" not in device.packages:
        return
    installed, wanted = metadata.version("triton"), ".".join(map(str, oldest))
    if tuple(map(int, installed.split(".")[:2])) < oldest:
        fault = f"Triton {installed} cannot compile for {device}, which needs {wanted} or later."
        raise SetupError([f"{fault}\nFix: pip install 'triton>={wanted}'"])


def effective_kv_dtype(
    layer: LayerSpec, asked: Dtype, device: Device, traits: Collection[str]
) -> tuple[Dtype, list[str]]:
    for rule in DTYPE_DOWNGRADES:
        if (rule.sm, rule.asked) == (device.sm, asked.of_values) and rule.exempt_trait not in traits:
            warning = f"An {asked} KV cache is not supported on {device}: using {rule.given} instead."
            return rule.given, [warning]
    if HYBRID_CACHE in traits and asked.of_values is Dtype.NVFP4 and layer.kind is not LayerKind.SPARSE:
        return Dtype.FP8, []
    return asked, []


def pinned_library(case: AttentionCase) -> str | None:
    return case.layer.pinned_library if case.device.sm in PINNING_SMS else None


def rule_refusals(library: str, case: AttentionCase) -> Iterator[Refusal]:
    if case.layer.latent and case.phase is not Phase.PREFILL:
        return  # no page size would help there, as the library itself says
    for rule in EXTRA_PAGE_SIZES:
        if (rule.sm, rule.library) == (case.device.sm, library) and case.page_size not in rule.page_sizes:
            sizes = ", ".join(map(str, rule.page_sizes))
            yield Refusal(
                f"on {case.device} serves only page size {sizes}, not {case.page_size}",
                f"--set kv_cache_config.tokens_per_block={min(rule.page_sizes)}",
            )


def required_instead(library: str | None, case: AttentionCase) -> str | None:
    """The library that must serve the case, if `library` may not. With None, if there is any."""
    for rule in EXTRA_PAGE_SIZES:
        applies = case.device.sm == rule.sm and case.page_size in rule.page_sizes
        if applies and case.layer.kind is LayerKind.GQA and library not in (rule.library, *rule.unaffected):
            return rule.library
    return None
