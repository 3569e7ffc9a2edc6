"""Model targets. A target is a family's one model definition with that family's fused kernels switched on.

A router sees only `Facts`, so no tuning knob can change its answer, and every rank gets the same one.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import ClassVar

from fmha_serve.backends.family_kernels import FamilyKernels
from fmha_serve.core import mapping
from fmha_serve.core.case import Dtype, LayerKind
from fmha_serve.core.device import Device
from fmha_serve.models.model_config import ModelConfig

BLACKWELL = (100, 103)
MULTI_GPU_LAYOUTS = (
    *("tp2", "tp2_ep2", "tp4", "tp4_ep4", "tp4_moetp2_ep2", "tp8", "tp8_ep8"),
    *("dep2", "dep4", "dep4_moetp2_ep2", "dep8"),
)
"""Those that the targets of gpt-oss and DeepSeek both have."""


@dataclass(frozen=True)
class Facts:
    """What a router may look at, besides its own config."""

    mapping: mapping.Mapping
    device: Device
    dtype: Dtype
    kv_dtypes: tuple[Dtype, ...]
    """Those that the layers get, whatever was asked for."""

    speculation: str | None = None

    def describe(self, config: ModelConfig) -> dict[str, str]:
        return {
            "model": config.architecture,
            "shape": f"{config.num_hidden_layers} layers x {config.hidden_size}",
            "layout": self.mapping.name,
            "device": str(self.device),
            "speculation": self.speculation or "none",
            "kv_dtype": "+".join(self.kv_dtypes),
        }

    def unless_layout_in(self, layouts: Collection[str], doing: str = "runs") -> Iterator[str]:
        if self.mapping.name not in layouts:
            yield f"{doing} as {', '.join(layouts)}, not {self.mapping.name}"

    def unless_cache_is(self, dtype: Dtype) -> Iterator[str]:
        if self.kv_dtypes != (dtype,):
            yield f"needs its KV cache in {dtype}, not {'+'.join(self.kv_dtypes)} (--kv_cache_dtype {dtype})"


@dataclass(frozen=True)
class Target:
    name: str
    fuses: str
    """What it does that the general path does not."""

    kernels: tuple[FamilyKernels, ...]
    mixers: Mapping[LayerKind, str] = field(default_factory=dict)
    """The subclasses that call those kernels, in place of the decoder's own mixers and named as they are."""

    @property
    def ops(self) -> list[str]:
        return [op for kernels in self.kernels for op in kernels.qualified_ops]


class NoTarget(Exception):
    """Nothing is wrong: the general path serves this deployment."""

    def __init__(self, reasons: tuple[str, ...], facts: Mapping[str, str], is_near_miss: bool = True) -> None:
        """It is no near miss if the family has no target at all."""
        super().__init__(reasons, facts, is_near_miss)
        self.reasons, self.facts, self.is_near_miss = reasons, facts, is_near_miss

    def __str__(self) -> str:
        facts = ", ".join(f"{name} {value}" for name, value in self.facts.items())
        return "\n    ".join([f"NoTarget for {facts}", *self.reasons])


class TargetFamily(ModelConfig):
    """A family that may have a target."""

    target: ClassVar[Target | None] = None

    is_target: bool = False
    """Whether the model is built as its target. Planning a deployment sets it."""

    def misfits(self, facts: Facts) -> Iterator[str]:
        """The router: every reason why the target does not fit, as a sentence that lacks its subject."""
        yield from ()

    def _unless_shape_is(self, **sizes: int) -> Iterator[str]:
        for key, size in sizes.items():
            if getattr(self, key) != size:
                yield f"needs {key} to be {size}, not {getattr(self, key)}"


def route(config: ModelConfig, facts: Facts) -> Target:
    """Raises `NoTarget`. It imports none of the target's code."""
    if not isinstance(config, TargetFamily) or config.target is None:
        raise NoTarget((f"{config.architecture} has no target",), facts.describe(config), is_near_miss=False)
    target = config.target
    missing = (reason for kernels in target.kernels for reason in kernels.missing_on(facts.device))
    if reasons := dict.fromkeys([*config.misfits(facts), *missing]):
        raise NoTarget(tuple(f"{target.name} {reason}" for reason in reasons), facts.describe(config))
    return target


def fused_mixer(config: ModelConfig, kind: LayerKind) -> str | None:
    if isinstance(config, TargetFamily) and config.is_target and config.target:
        return config.target.mixers.get(kind)
    return None
