"""Every architecture that has no family of its own: transformers' modules, behind `models/adapter`."""

import json
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Self

from fmha_serve.config.settings import Settings
from fmha_serve.config.tree import Tree, merged
from fmha_serve.core.case import LayerSpec
from fmha_serve.core.errors import ConfigError
from fmha_serve.models.adapter import describe
from fmha_serve.models.model_config import ModelConfig


class Adapted(ModelConfig):
    transformers_keys: dict[str, Any]
    """config.json with `model_kwargs`, from which transformers builds the model."""

    specs: tuple[LayerSpec, ...]
    fixed_rope_length: int | None
    """Once any position of a pass lies beyond it, LongRoPE changes the frequencies of all."""

    @property
    def context_length(self) -> int:
        return min(self.max_position_embeddings, self.fixed_rope_length or self.max_position_embeddings)

    def layers(self) -> list[LayerSpec]:
        return list(self.specs)

    def configured(self, settings: Settings) -> Self:
        if (
            self.context_length < (settings.max_seq_len or self.max_position_embeddings)
            and self.fixed_rope_length
        ):
            raise ConfigError(
                f"{self.architecture} has LongRoPE, whose frequencies change once a sequence passes "
                f"{self.context_length} tokens. Cached keys would go stale, and results would depend on the "
                f"batch. Pass --max_seq_len {self.context_length}."
            )
        if settings.speculative_config and settings.speculative_config.is_eagle:
            raise ConfigError(
                f"{self.architecture} runs through the transformers adapter, which gives a drafter no hidden "
                "states. Set speculative_config.decoding_type to NGram or Draft_Target."
            )
        return super().configured(settings)

    def unserved(self) -> list[str]:
        declared = self.quantization.weights
        return [f"{self.architecture} with quantized weights ({declared})"] if declared else []


def adapted_keys(model: str, config: Tree, overrides: Mapping[str, Any], ours: Tree) -> Tree:
    """`Adapted`'s fields, and `known_keys`, which `model_kwargs` may set. `ours` is as families read it."""
    keys, architecture = _overridden(config, overrides), ours["architecture"]
    described = _describe(keys, architecture)
    if obstacles := described.get("obstacles"):
        raise ConfigError(refusal(f"{model} is a {architecture}, which", obstacles))
    common = {key: ours[key] for key in ("architecture", "eos_token_ids", "quantization")}
    # Checkpoints that state no dtype, as GPT-2's, are from before 16-bit weights.
    return described | common | {"transformers_keys": keys, "dtype": ours.get("dtype", "float32")}


def refusal(subject: str, obstacles: list[str]) -> str:
    return (
        f"{subject} fmha-serve does not support: {'; '.join(obstacles)}.\n"
        "Beside its own families, it serves the decoder-only models of transformers whose tokens meet only "
        "in causal attention, through transformers' attention interface."
    )


def _overridden(config: Tree, overrides: Mapping[str, Any]) -> Tree:
    if isinstance(config.get("text_config"), dict):
        return config | {"text_config": _overridden(config["text_config"], overrides)}
    keys = merged(config, _typed(overrides))
    if isinstance(count := keys.get("num_hidden_layers"), int) and isinstance(keys.get("layer_types"), list):
        keys["layer_types"] = keys["layer_types"][:count]  # model_kwargs can cut a model short
    return keys


def _typed(value: Any) -> Any:
    """`--set` gives numbers as text, which transformers does not convert."""
    if isinstance(value, Mapping):
        return {key: _typed(each) for key, each in value.items()}
    with suppress(TypeError, ValueError):
        return json.loads(value)
    return value


def _describe(keys: Tree, architecture: str) -> Tree:
    if "torch" in sys.modules:
        return describe.describe(keys, architecture)
    command = [sys.executable, "-P", describe.__file__]
    child = subprocess.run(command, input=json.dumps([keys, architecture]), capture_output=True, text=True)
    if child.returncode:
        raise ConfigError(f"transformers could not describe {architecture}:\n{child.stderr.strip()}")
    described: Tree = json.loads(child.stdout.splitlines()[-1])
    return described
