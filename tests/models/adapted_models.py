"""Tiny random checkpoints of models that have no family here, and so run through the adapter."""

import json

import torch
import transformers

from tests.models.published import randomise

_COMMON = {
    "vocab_size": 256,
    "initializer_range": 0.1,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
    **_COMMON,
}
_GROUPED = _SIZES | {"num_key_value_heads": 2}
_GEMMA = _GROUPED | {"head_dim": 64}
_ALTERNATING = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
_LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [9.0] * 8}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}

CONFIGS = {
    "gemma": _GEMMA,
    # Its caps are low enough to bite.
    "gemma2": _GEMMA
    | _ALTERNATING
    | {"query_pre_attn_scalar": 24, "attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.0},
    "gemma3": {
        "text_config": _GEMMA | _ALTERNATING | {"query_pre_attn_scalar": 100},
        "vision_config": _TOWER | {"image_size": 32, "patch_size": 16},
        "mm_tokens_per_image": 4,
    },
    "phi": _SIZES,
    "phi3": _GROUPED
    | {"sliding_window": 80, "original_max_position_embeddings": 128, "rope_parameters": _LONG_ROPE},
    "olmo": _SIZES | {"clip_qkv": 1.0},
    "olmo2": _GROUPED,
    "gpt2": _COMMON
    | {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 128, "scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": _SIZES,
    "mixtral": _GROUPED | {"num_local_experts": 4},
    "granite": _GROUPED | {"attention_multiplier": 0.5, "logits_scaling": 2.0, "residual_multiplier": 0.5},
    # Its `base_model` is the model itself.
    "llama4_text": _GEMMA
    | {"attn_temperature_tuning": False, "layer_types": ["full_attention"] * 2, "moe_layers": []}
    | {"intermediate_size_mlp": 96},
    # Its config.json holds an infinity.
    "granitemoehybrid": _GROUPED | {"layer_types": ["attention"] * 2, "num_local_experts": 0},
}


def save_adapted(model_type, folder, **differences):
    keys = json.loads(json.dumps(CONFIGS.get(model_type, _GROUPED) | differences))
    config = transformers.AutoConfig.for_model(model_type, **keys)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    randomise(model, norm_mean=0.0 if model_type.startswith("gemma") else 1.0).save_pretrained(folder)
    return model
