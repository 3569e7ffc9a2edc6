"""Picks a checkpoint's family and reads its configuration."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from fmha_serve.config.tree import merged
from fmha_serve.config.values import explain
from fmha_serve.core.errors import ConfigError, did_you_mean
from fmha_serve.models.checkpoint import hub
from fmha_serve.models.families import spellings
from fmha_serve.models.families.adapted import Adapted, adapted_keys
from fmha_serve.models.families.deepseek import DeepSeekV2, DeepSeekV3
from fmha_serve.models.families.gpt_oss import GptOss
from fmha_serve.models.families.kimi import Kimi
from fmha_serve.models.families.llama import Eagle3, Llama
from fmha_serve.models.families.minimax_m3 import MiniMaxM3
from fmha_serve.models.families.mistral import Mistral
from fmha_serve.models.families.qwen import Qwen2, Qwen3, Qwen3Moe
from fmha_serve.models.model_config import ModelConfig

FAMILIES: dict[str, type[ModelConfig]] = {
    "LlamaForCausalLM": Llama,
    "MistralForCausalLM": Mistral,
    "Qwen2ForCausalLM": Qwen2,
    "Qwen3ForCausalLM": Qwen3,
    "Qwen3MoeForCausalLM": Qwen3Moe,
    "GptOssForCausalLM": GptOss,
    "DeepseekV2ForCausalLM": DeepSeekV2,
    "DeepseekV3ForCausalLM": DeepSeekV3,
    "KimiLinearForCausalLM": Kimi,
    "KimiK3ForConditionalGeneration": Kimi,
    "MiniMaxM3SparseForCausalLM": MiniMaxM3,
    "MiniMaxM3SparseForConditionalGeneration": MiniMaxM3,
    "MiniMaxM3VLForCausalLM": MiniMaxM3,
    "LlamaForCausalLMEagle3": Eagle3,
    "Eagle3LlamaForCausalLM": Eagle3,
}


def read_model_config(
    model: str, revision: str | None = None, overrides: Mapping[str, Any] | None = None
) -> ModelConfig:
    """Reads a checkpoint's small JSON files and nothing else. `overrides` is `model_kwargs`."""
    folder = hub.config_folder(model, revision)
    config, generation, modelopt = (hub.read_json(folder / name) for name in hub.CONFIG_FILES)
    source = f"The config.json of {model}" + (", with model_kwargs," if overrides else "")
    try:
        stated, changes = spellings.current(config), spellings.current(overrides or {})
        keys = merged(stated, changes)
        architecture = str((keys.get("architectures") or ["model that names no architecture"])[0])
        keys = spellings.completed(keys, generation, modelopt) | {"architecture": architecture}
    except (AttributeError, KeyError, TypeError) as error:
        raise ConfigError(f"{source} has a value of the wrong shape: {error}") from error
    family = FAMILIES.get(architecture, Adapted)
    settable = family.model_fields.keys() - spellings.DERIVED_FIELDS
    if family is Adapted:
        keys = adapted_keys(model, config, overrides or {}, keys)
        settable = set(keys["known_keys"])
    _refuse_unknown_overrides(changes, {*stated, *settable, *spellings.INPUT_KEYS})
    try:
        return family.model_validate(keys)
    except ValidationError as error:
        raise ConfigError(f"{source} is not valid:\n{explain(error)}") from error


def _refuse_unknown_overrides(overrides: Mapping[str, Any], known: set[str]) -> None:
    faults = [
        f"model_kwargs.{key} is not a key of this model's config.json.{did_you_mean(key, known)}"
        for key in overrides
        if key not in known
    ]
    if faults:
        raise ConfigError("\n".join(faults))
