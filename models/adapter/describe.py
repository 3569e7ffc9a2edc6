"""What transformers makes of a config.json: its defaults, its names for each size, and each layer's window.

transformers imports torch wherever it finds it. So `check` runs this file as a program that hides torch,
which is why it imports nothing of ours. It predicts; `inspection` holds the loaded modules to it.
"""

import inspect
import json
import sys
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any

_ATTENDING_LAYERS = {"full_attention", "sliding_attention", "attention"}
_OBSTACLES = {
    "is_encoder_decoder": "it has an encoder",
    "encoder_layers": "it is half of an encoder-decoder",
    "add_cross_attention": "it has cross attention",
    "cross_attention_layers": "it has cross attention",
    "num_codebooks": "a step takes several tokens",
    "alibi": "its attention adds ALiBi biases",
    "kv_lora_rank": "it has latent attention",
    "v_head_dim": "its values have a head size of their own",
    "attn_temperature_tuning": "it takes positions from transformers' own cache",
    "state_size": "it has recurrent layers",
}


def describe(keys: dict[str, Any], architecture: str) -> dict[str, Any]:
    """`Adapted`'s fields and the names of all keys, or else `obstacles`."""
    from transformers import CONFIG_MAPPING, __version__
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    model_type = keys.get("model_type")
    if not isinstance(model_type, str) or model_type not in CONFIG_MAPPING:
        remedy = ", and a checkpoint's own code is never run" if "auto_map" in keys else ""
        return {"obstacles": [f"transformers {__version__} has no model_type {model_type!r}{remedy}"]}
    try:
        config = transformers_config(keys)
        text = config.get_text_config(decoder=True)
        causal_class = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type, "")
        # Some types are only a configuration for another's modules, as InternLM3 is for Llama's.
        alike = (each for each, name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items() if name == causal_class)
        own_source = _source(type(text))
        source = own_source or "".join(_source(CONFIG_MAPPING[each]) for each in alike)
        obstacles = list(dict.fromkeys(_obstacles(config, text, source)))
        is_multimodal = text is not config and architecture.endswith("ForConditionalGeneration")
        is_borrowing = not own_source and architecture.endswith("ForCausalLM")
        is_listed = is_multimodal or is_borrowing or architecture.lower() == causal_class.lower()
        if not (causal_class and is_listed):
            obstacles.insert(0, "transformers does not list it as a causal language model")
        return {"obstacles": obstacles} if obstacles else _fields(text, source)
    except Exception as error:  # a configuration class is a program, and may fail in any way
        return {"obstacles": [f"its configuration cannot be read ({' '.join(str(error).split())})"]}


def transformers_config(keys: dict[str, Any]) -> Any:
    from transformers import CONFIG_MAPPING

    copy = json.loads(json.dumps(keys), object_hook=_special_float)  # it edits them
    config = CONFIG_MAPPING[keys["model_type"]].from_dict(copy)
    text = config.get_text_config(decoder=True)
    # That is among an image's tokens alone, and would tie the masks' rules to one prompt.
    if getattr(text, "use_bidirectional_attention", None) == "vision":
        text.use_bidirectional_attention = None
    return config


def _special_float(keys: dict[str, Any]) -> Any:
    """`save_pretrained` writes an infinity or a NaN as an object."""
    return float(keys["__float__"]) if keys.keys() == {"__float__"} else keys


def _source(config_class: type) -> str:
    """Of the modules that lie beside it. It may have none."""
    file = Path(inspect.getfile(config_class))
    modules = file.with_name(file.name.replace("configuration", "modeling"))
    return modules.read_text(encoding="utf-8") if modules.is_file() else ""


def _obstacles(config: Any, text: Any, source: str) -> Iterator[str]:
    for part in (config, *_by_layer(text)):
        yield from (reason for key, reason in _OBSTACLES.items() if getattr(part, key, None))
    kinds = getattr(text, "layer_types", None) or getattr(text, "layers_block_type", None) or ()
    if others := sorted(set(kinds) - _ATTENDING_LAYERS):
        yield f"it has layers of type {', '.join(others)}"
    is_bidirectional = getattr(text, "use_bidirectional_attention", None)
    may_encode = "create_bidirectional_mask" in source and "config.is_decoder" in source
    is_encoder = may_encode and not getattr(text, "is_decoder", True)
    if is_bidirectional or is_encoder or not getattr(text, "is_causal", True):
        yield "its attention is not causal"
    # transformers itself tells by the source.
    if "ALL_ATTENTION_FUNCTIONS" not in source:
        yield "it does not use transformers' attention interface"


def _by_layer(text: Any) -> list[Any]:
    if getattr(text, "is_heterogeneous", False):
        return list(text.per_layer_config)
    return [text] * getattr(text, "num_hidden_layers", 1)


def _fields(text: Any, source: str) -> dict[str, Any]:
    count, context = text.num_hidden_layers, text.max_position_embeddings
    by_layer = _by_layer(text)
    layers = [_layer(each, source, context, number) for number, each in enumerate(by_layer)]
    width = getattr(by_layer[0], "intermediate_size", None)
    return {
        "vocab_size": text.vocab_size,
        "hidden_size": text.hidden_size,
        "intermediate_size": width if isinstance(width, int) and width else 4 * text.hidden_size,
        "num_hidden_layers": count,
        "num_attention_heads": layers[0]["num_heads"],
        "num_key_value_heads": layers[0]["num_kv_heads"],
        "head_dim": layers[0]["head_dim"],
        "max_position_embeddings": context,
        "rope_parameters": {"original_max_position_embeddings": context},
        "fixed_rope_length": _fixed_rope_length(text),
        "specs": layers,
        "known_keys": [*(field.name for field in fields(text)), *text.attribute_map],
    }


def _layer(config: Any, source: str, context: int, number: int) -> dict[str, Any]:
    def used(key: str) -> Any:
        """A config.json may hold keys that its model never reads."""
        return getattr(config, key, None) if key in source else None

    def of_layer(key: str, otherwise: Any) -> Any:
        return used(key)[number] if used(key) else otherwise

    heads = of_layer("num_attention_heads_per_layer", config.num_attention_heads)
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    if used("new_decoder_architecture") is not None:  # Falcon
        kv_heads = 1 if config.multi_query and not config.new_decoder_architecture else config.num_kv_heads
    kind = of_layer("layer_types", "sliding_attention")
    is_windowed = kind == "sliding_attention" and "create_sliding_window_causal_mask" in source
    window = used("sliding_window") if is_windowed else None
    pre_scalar = used("query_pre_attn_scalar")
    return {
        "num_heads": heads,
        "num_kv_heads": kv_heads,
        "head_dim": getattr(config, "head_dim", None) or config.hidden_size // heads,
        "window": window if window and window < context else None,
        "scale": pre_scalar**-0.5 if pre_scalar else used("attention_multiplier"),
        "soft_cap": used("attn_logit_softcapping") if "softcap=self" in source else None,
        "has_sinks": "s_aux=" in source,
    }


def _fixed_rope_length(text: Any) -> int | None:
    """Dynamic NTK scaling needs no limit: it starts only beyond the context."""
    rope = getattr(text, "rope_parameters", None) or {}
    by_layer_type = [each for each in (rope, *rope.values()) if isinstance(each, dict)]
    switching = (each for each in by_layer_type if each.get("rope_type") == "longrope")
    return min((each["original_max_position_embeddings"] for each in switching), default=None)


if __name__ == "__main__":
    sys.modules["torch"] = None  # type: ignore[assignment]
    print(json.dumps(describe(*json.load(sys.stdin))))
