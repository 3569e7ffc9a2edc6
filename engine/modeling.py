"""`modeling_v2`: whether a deployment runs its family's target or the general path. It imports no torch."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from fmha_serve.backends.family_kernels import ops_that_run
from fmha_serve.config.settings import Settings
from fmha_serve.core import mapping
from fmha_serve.core.case import Dtype, LayerKind
from fmha_serve.core.device import Device
from fmha_serve.core.errors import SetupError
from fmha_serve.kvcache.manager import CachedLayer
from fmha_serve.models.families.targets import Facts, NoTarget, Target, route
from fmha_serve.models.model_config import ModelConfig

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Modeling:
    mode: str
    facts: Mapping[str, str]
    target: Target | None = None
    no_target: NoTarget | None = None
    """Both are None if the mode is `off`."""

    def applied_to(self, config: ModelConfig) -> ModelConfig:
        return config.model_copy(update={"is_target": True}) if self.target else config

    def __str__(self) -> str:
        if self.target:
            return f"modeling_v2 is {self.mode}: the target {self.target.name}, which {self.target.fuses}"
        why = ""
        if miss := self.no_target:
            why = f". {miss}" if miss.is_near_miss else f", since {miss.reasons[0]}"
        return f"modeling_v2 is {self.mode}: the general path{why}"

    def to_json(self) -> dict[str, Any]:
        decision = {
            "mode": self.mode,
            "target": self.target.name if self.target else None,
            "ops": self.target.ops if self.target else [],
            "no_target": list(self.no_target.reasons) if self.no_target else [],
            "facts": dict(self.facts),
        }
        return {"layout": self.facts["layout"], "modeling_v2": decision}

    @contextmanager
    def starting(self) -> Iterator[None]:
        """Goes around a start-up: loads the target's kernels first, and says last which ops it reached."""
        logger.info("%s", self)
        for kernels in self.target.kernels if self.target else ():
            kernels.load()
        with ops_that_run() as ran:
            yield
        if ran:
            logger.info("The fused path ran: %s", ", ".join(sorted(ran)))
        if self.target and (idle := [op for op in self.target.ops if op not in ran]):
            logger.warning(
                "The fused path did not run, since no route or layer calls it: %s", ", ".join(idle)
            )
        elif not ran:
            logger.info("No family's fused path ran")


def choose_modeling(
    settings: Settings,
    config: ModelConfig,
    layout: mapping.Mapping,
    device: Device,
    dtype: Dtype,
    layers: Sequence[CachedLayer],
) -> Modeling:
    """`layers` have their effective KV dtypes. Under `require`, raises a `SetupError` if no target fits."""
    kv_dtypes = {layer.kv_dtype for layer in layers if layer.spec.kind is not LayerKind.RECURRENT}
    facts = Facts(layout, device, dtype, tuple(sorted(kv_dtypes or [dtype])), _speculation(settings))
    mode, described = settings.modeling_v2, facts.describe(config)
    if mode == "off":
        return Modeling(mode, described)
    try:
        return Modeling(mode, described, route(config, facts))
    except NoTarget as miss:
        if mode == "auto":
            return Modeling(mode, described, no_target=miss)
        fix = "Fix: change those, or take the general path with --set modeling_v2=auto"
        raise SetupError([f"modeling_v2 is require, but no target fits. {miss}\n{fix}"]) from None


def _speculation(settings: Settings) -> str | None:
    if (config := settings.speculative_config) is None:
        return None
    has_own_model = (config.is_eagle or config.decoding_type == "mtp") and not config.eagle3_one_model
    return f"two-model {config.decoding_type}" if has_own_model else config.decoding_type
