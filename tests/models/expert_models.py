"""Tiny Qwen3-MoE, gpt-oss and MiniMax-M3 checkpoints, in their published layouts and formats."""

import copy

import torch
import transformers

from tests.models.published import quantized, randomise, save, unfused
from tests.models.tiny_models import EOS, VOCAB_SIZE

_SHAPE = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "initializer_range": 0.1,
    "bos_token_id": 1,
    "eos_token_id": EOS,
}
QWEN3_MOE = _SHAPE | {
    "num_hidden_layers": 3,
    "head_dim": 128,
    "intermediate_size": 128,
    "moe_intermediate_size": 64,
    "num_experts": 8,
    "num_experts_per_tok": 3,
    "norm_topk_prob": True,
    "mlp_only_layers": [1],
    "rope_theta": 1e6,
}
GPT_OSS = _SHAPE | {
    "num_hidden_layers": 2,
    "head_dim": 64,
    "intermediate_size": 64,  # a square matrix, so that one read the wrong way round raises no error
    "num_local_experts": 8,
    "num_experts_per_tok": 4,
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 24,
    "swiglu_limit": 7.0,
    "rope_theta": 150000,
    "rope_scaling": {
        "rope_type": "yarn",
        "factor": 32.0,
        "original_max_position_embeddings": 32,
        "truncate": False,
    },
}
M3 = _SHAPE | {
    "num_hidden_layers": 3,
    "head_dim": 128,
    "hidden_act": "swigluoai",
    "intermediate_size": 64,
    "dense_intermediate_size": 128,
    "shared_intermediate_size": 64,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "routed_scaling_factor": 2.0,
    "swiglu_limit": 1.5,  # so that it clamps
    "moe_layer_freq": [0, 1, 1],
    "rope_theta": 5e6,
    "partial_rotary_factor": 0.5,
    "sparse_attention_config": {
        "sparse_attention_freq": [0, 1, 1],
        "sparse_num_index_heads": 2,
        "sparse_index_dim": 128,
        "sparse_block_size": 128,
        "sparse_topk_blocks": 2,
        "sparse_init_block": 0,
        "sparse_local_block": 1,
    },
}
_M3_NAMES = (
    (r"mlp\.gate\.e_score", "block_sparse_moe.e_score"),
    (r"mlp\.(experts|gate|shared_experts)\.", r"block_sparse_moe.\1."),
    (r"indexer\.", "index_"),
    ("^", "language_model."),
)
_PROJECTIONS, _NUMBERED = r"_proj\.weight$", r"\.w\d\.weight$"


def _model(model_class, config_class, keys, norm_mean=1.0):
    torch.manual_seed(0)
    config = config_class(**copy.deepcopy(keys), attn_implementation="eager", experts_implementation="eager")
    return randomise(model_class(config), norm_mean)


def save_qwen3_moe(folder, format=None):
    """Each of these gives transformers' model of the matrices that the checkpoint stands for."""
    model = _model(transformers.Qwen3MoeForCausalLM, transformers.Qwen3MoeConfig, QWEN3_MOE)
    mxfp4 = {"weights": {"type": "float", "num_bits": 4, "group_size": 32, "strategy": "group"}}
    declared = {
        "fp8": {"quant_method": "fp8", "weight_block_size": [128, 128]},
        "nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
        "mxfp4": {"quant_method": "compressed-tensors", "config_groups": {"group_0": mxfp4}},
    }.get(format)
    config = QWEN3_MOE | {"architectures": ["Qwen3MoeForCausalLM"], "quantization_config": declared}
    save(folder, config, quantized(unfused(model), {_PROJECTIONS: format}))
    return model


def save_gpt_oss(folder, format=None):
    model = _model(transformers.GptOssForCausalLM, transformers.GptOssConfig, GPT_OSS)
    for layer in model.model.layers:
        layer.mlp.experts.gate_up_proj.data *= 4  # so that it clamps
        layer.mlp.experts.down_proj.data /= 8
    declared = format and {"quant_method": format, "modules_to_not_convert": ["model.layers.*.self_attn"]}
    config = GPT_OSS | {"architectures": ["GptOssForCausalLM"], "quantization_config": declared}
    save(folder, config, quantized(model.state_dict(), {r"experts\.\w+_proj$": format and "mxfp4_blocks"}))
    return model


def save_m3(folder, format=None):
    """In NVFP4, the routed experts alone have that format, and the other projections are MXFP8."""
    model = _model(transformers.MiniMaxM3VLForCausalLM, transformers.MiniMaxM3VLTextConfig, M3, norm_mean=0)
    tensors = unfused(model, ("w1", "w3", "w2"), _M3_NAMES)
    table = {
        name.removesuffix(".weight"): {"quant_algo": "NVFP4" if ".experts." in name else "MXFP8"}
        for name in tensors
        if "_proj" in name or ".experts." in name
    }
    declared = {
        "mxfp8": {"quant_method": "mxfp8", "weight_block_size": [1, 32]},
        "nvfp4": {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": table},
    }.get(format)
    config = {"architectures": ["MiniMaxM3SparseForConditionalGeneration"], "text_config": M3}
    stored = quantized(tensors, {_NUMBERED: format, _PROJECTIONS: format and "mxfp8"})
    image_encoder = {"vision_tower.patch_embedding.weight": torch.zeros(2, 2)}
    save(folder, config | {"quantization_config": declared}, stored | image_encoder)
    return model
