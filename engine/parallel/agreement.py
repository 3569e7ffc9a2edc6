"""Checks that all ranks have planned the same deployment, before any reads a weight."""

import os
from typing import Any

import torch

from fmha_serve import __version__
from fmha_serve.core.errors import FmhaServeError
from fmha_serve.core.routes import format_layers
from fmha_serve.engine.deployment import Deployment
from fmha_serve.engine.parallel.exchange import all_gather
from fmha_serve.models.model_config import ModelConfig
from fmha_serve.selector.chain import VARIABLE

LOCAL_KEYS = {
    "model", "tokenizer", "chat_template", "kernel_dir", "profile", "env_overrides", "gpus_per_node",
    "device", "host", "port", "served_model_name", "api_key", "api_keys", "report_addr", "log_level",
}  # fmt: skip
"""Paths, and what only the server or one machine reads."""

MAX_DIFFERENCES = 5


class Disagreement(FmhaServeError):
    """It names the ranks itself."""


def require_agreement(deployment: Deployment) -> None:
    """Every rank calls it, and all raise the same error."""
    plans = all_gather(_facts(deployment))
    differences = []
    for name in dict.fromkeys(name for plan in plans for name in plan):
        holders: dict[str, list[int]] = {}
        for rank, plan in enumerate(plans):
            holders.setdefault(plan.get(name, "absent"), []).append(rank)
        if len(holders) > 1:
            sides = (f"{value} on rank {format_layers(ranks)}" for value, ranks in holders.items())
            differences.append(f"  {name}: {'; '.join(sides)}\n")
    if differences:
        raise Disagreement(
            f"The ranks disagree:\n{''.join(differences[:MAX_DIFFERENCES])}"
            f"Fix: give every machine the same image, kind of GPU, checkpoint, settings and {VARIABLE}."
        )


def _facts(deployment: Deployment) -> dict[str, str]:
    """Causes come before their effects."""
    settings = deployment.settings.model_dump(mode="json", exclude=LOCAL_KEYS)
    if settings["speculative_config"]:
        del settings["speculative_config"]["speculative_model"]
    quantization = deployment.model_config.quantization
    facts = {
        "fmha-serve": __version__,
        "torch": torch.__version__,
        "device": deployment.device,
        VARIABLE: os.environ.get(VARIABLE, "unset"),
        **settings,
        "dtype": deployment.dtype,
        **_config_facts("the model's", deployment.model_config),
        **_config_facts("the draft's", deployment.draft_config),
        "model target": deployment.modeling.to_json(),
        "weight formats": (sorted(map(str, quantization.formats)), quantization.block),
        "limits": deployment.limits,
    }
    for route in deployment.routes.routes:
        case = route.case
        name = f"{case.phase} of layers {format_layers(route.layers)}"
        facts[name] = f"{route.library} with {case.kv_dtype} pages"
        facts[f"the shape of layers {format_layers(route.layers)}"] = case.layer
    return {name: str(value) for name, value in facts.items()}


def _config_facts(whose: str, config: ModelConfig | None) -> dict[str, Any]:
    """Not only its shapes: with another RoPE or norm on one machine, all would run and answer wrongly."""
    keys = config.model_dump(exclude={"quantization", "is_target"}) if config else {}
    return {
        f"{whose} {key}": sorted(value) if isinstance(value, set | frozenset) else value
        for key, value in keys.items()
    }
