"""What the libraries for MLA layers have in common. Each gives the two kinds of attention in `primitives`."""

from abc import abstractmethod
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, ClassVar

from fmha_serve.backends.library import FmhaLibrary, Kernel, Refusal
from fmha_serve.core.batch import BatchLimits
from fmha_serve.core.case import AttentionCase, Dtype, LayerKind, LayerSpec, Phase

if TYPE_CHECKING:
    from fmha_serve.backends.latent.primitives import AbsorbedAttention, DenseAttention

Sizes = tuple[int, int]


def cached_sizes(layer: LayerSpec) -> Sizes:
    """The widths of the latent and of the rotary part."""
    assert layer.latent
    return layer.latent.latent_dim, layer.head_dim - layer.latent.latent_dim


def expanded_sizes(layer: LayerSpec) -> Sizes:
    """The widths of a head's query or key, and of its value."""
    assert layer.latent
    return layer.latent.key_dim + cached_sizes(layer)[1], layer.latent.value_dim


class LatentLibrary(FmhaLibrary):
    kind = LayerKind.MLA
    quantized_dtypes: ClassVar[Collection[Dtype]] = (Dtype.FP8,)
    takes_bounds = True

    cached: ClassVar[Collection[Sizes] | None] = ((512, 64),)
    """The `cached_sizes` that it takes. None means any."""

    expanded: ClassVar[Collection[Sizes] | None] = ((128, 128), (192, 128), (256, 256))
    """The `expanded_sizes` that its prefill takes."""

    takes_scale: ClassVar[bool] = True
    """Its absorbed attention applies an FP8 cache's scale at no cost in accuracy."""

    @abstractmethod
    def absorbed(self, case: AttentionCase, limits: BatchLimits) -> "AbsorbedAttention": ...

    @abstractmethod
    def dense(self, case: AttentionCase, limits: BatchLimits) -> "DenseAttention": ...

    def build(self, case: AttentionCase, limits: BatchLimits) -> Kernel:
        from fmha_serve.backends.latent.absorbing import AbsorbingKernel
        from fmha_serve.backends.latent.expanding import ExpandingKernel

        if case.phase is Phase.PREFILL:
            return ExpandingKernel(case, limits, self.dense(case, limits))
        return AbsorbingKernel(self.absorbed(case, limits), takes_scale=self.takes_scale)

    def refusals(self, case: AttentionCase) -> Iterator[Refusal]:
        yield from super().refusals(case)
        if case.layer.kind is not self.kind:
            return
        if self.cached is not None and (sizes := cached_sizes(case.layer)) not in self.cached:
            yield Refusal(f"takes (latent, rotary) sizes {_listed(self.cached)}, not {sizes}")
        sizes = expanded_sizes(case.layer)
        if case.phase is Phase.PREFILL and self.expanded is not None and sizes not in self.expanded:
            yield Refusal(f"takes (key, value) sizes {_listed(self.expanded)} in prefill, not {sizes}")


def _listed(choices: Collection[Sizes]) -> str:
    return " or ".join(map(str, choices))
