"""Brings the ways in which checkpoints spell their configuration to the one that `ModelConfig` reads."""

from collections.abc import Mapping
from typing import Any

from fmha_serve.config.tree import Tree, merged
from fmha_serve.models.model_config import TEXT_MODEL_PREFIX, Quantization, of_first_expert

OLD_NAMES = {
    "torch_dtype": "dtype",
    "rope_scaling": "rope_parameters",
    "model_max_length": "max_position_embeddings",
}
INPUT_KEYS = ("architectures", "eos_token_id", "quantization_config", "rope_parameters", "rope_theta")
"""Keys that are read here and are not fields of `ModelConfig`."""

DERIVED_FIELDS = ("architecture", "eos_token_ids", "is_target", "quantization", "rope")
"""Fields of `ModelConfig` that are not keys of config.json."""

KV_CACHE_SCHEMES = {"float8": "fp8", "float4": "nvfp4"}
FP8_METHODS = ("fp8", "fp8_per_channel_per_token", "fbgemm_fp8")
FP8_BLOCK = "128x128"
LEFT_OUT_KEYS = ("ignore", "ignored_layers", "exclude_modules", "modules_to_not_convert")


def current(config: Mapping[str, Any]) -> Tree:
    """The text model's keys, at the top level and under their current names."""
    keys = {**config, **(config.get("text_config") or {})}
    keys.pop("text_config", None)
    if "architectures" in config:
        keys["architectures"] = config["architectures"]
    if keys.get("rope_scaling") and keys.get("rope_parameters"):
        keys["rope_parameters"] = merged(keys["rope_parameters"], keys["rope_scaling"])
    for old, new in OLD_NAMES.items():
        if old in keys:
            keys[new] = keys.get(new) or keys[old]
            del keys[old]
    if rope := keys.get("rope_parameters"):
        keys["rope_parameters"] = {
            "rope_type" if key == "type" else key: value for key, value in rope.items()
        }
        # Theta stands apart until the end, so that an override which turns scaling off leaves it be.
        if theta := keys["rope_parameters"].pop("rope_theta", None):
            keys["rope_theta"] = theta
    return keys


def completed(keys: Tree, generation: Tree, modelopt: Tree) -> Tree:
    """Adds what generation_config.json and hf_quant_config.json say."""
    keys = _without_unset(keys)
    rope = {
        "rope_theta": keys.get("rope_theta"),
        "partial_rotary_factor": keys.get("partial_rotary_factor"),
        "original_max_position_embeddings": keys.get("max_position_embeddings"),
    }
    # transformers lets this one overrule the block.
    outer = {"original_max_position_embeddings": keys.get("original_max_position_embeddings")}
    return keys | {
        "rope_parameters": merged(*map(_without_unset, (rope, keys.get("rope_parameters", {}), outer))),
        "eos_token_ids": [*_listed(keys.get("eos_token_id")), *_listed(generation.get("eos_token_id"))],
        "is_target": False,
        "quantization": _quantization(modelopt.get("quantization", {}) | keys.get("quantization_config", {})),
    }


def _without_unset(keys: Tree) -> Tree:
    # A null window means none at all, where a missing one means the family's default.
    return {key: value for key, value in keys.items() if value is not None or key == "sliding_window"}


def _listed(ids: Any) -> list[Any]:
    return ids if isinstance(ids, list) else [] if ids is None else [ids]


def _quantization(declared: Tree) -> Quantization:
    # ModelOpt and compressed-tensors can quantize the cache alone, so their names say nothing of the weights.
    weights = (declared.get("quant_algo") or declared.get("quant_method") or "").lower()
    groups = list((declared.get("config_groups") or {}).values())
    blocks = [declared.get("weight_block_size")]
    is_untransformed = not declared.get("transform_config")
    if weights in ("modelopt", "compressed-tensors") and not groups:
        weights = ""
    elif weights == "compressed-tensors" and all(map(_is_fp8, groups)) and is_untransformed:
        weights, blocks = "fp8", [group["weights"].get("block_structure") for group in groups]
    elif weights == "compressed-tensors" and all(map(_is_mxfp4, groups)) and is_untransformed:
        weights = "mxfp4"
    by_module = {
        of_first_expert(name.removeprefix(TEXT_MODEL_PREFIX)): entry["quant_algo"].lower()
        for name, entry in (declared.get("quantized_layers") or {}).items()
    }
    sizes = {"x".join(map(str, block)) for block in blocks if block}  # model_kwargs gives numbers as text
    if weights in FP8_METHODS:
        weights = f"fp8 in blocks of {', '.join(sorted(sizes))}" if sizes - {FP8_BLOCK} else "fp8"
    cache = declared.get("kv_cache_quant_algo") or declared.get("kv_cache_scheme")
    if isinstance(cache, Mapping):
        kind, bits = cache.get("type"), cache.get("num_bits")
        cache = KV_CACHE_SCHEMES.get(f"{kind}{bits}", f"{kind}{bits}")
    return Quantization(
        weights=None if by_module else weights or None,
        by_module=by_module,
        kv_cache=cache.lower() if cache else None,
        has_blocks=FP8_BLOCK in sizes,
        left_out=tuple(str(name) for key in LEFT_OUT_KEYS for name in _listed(declared.get(key))),
    )


def _is_fp8(group: Tree) -> bool:
    """Whether a group of compressed-tensors has FP8 weights in a layout of ours, and FP8 activations."""
    weights, activations = (group.get(side) or {} for side in ("weights", "input_activations"))
    are_fp8 = all(f"{side.get('type')}{side.get('num_bits')}" == "float8" for side in (weights, activations))
    return are_fp8 and weights.get("strategy") in ("tensor", "channel", "block")


def _is_mxfp4(group: Tree) -> bool:
    weights = group.get("weights") or {}
    return f"{weights.get('type')}{weights.get('num_bits')}/{weights.get('group_size')}" == "float4/32"
