"""Tiny random checkpoints of each family, and transformers' own output for them."""

import json

import torch
import transformers

VOCAB_SIZE = 256
EOS = 2

_SHAPE = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,
    "eos_token_id": EOS,
}
_STRETCHED = {"rope_theta": 5000.0, "factor": 4.0, "original_max_position_embeddings": 128}
_LATE_WINDOW = {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1}
_LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **_STRETCHED}

VARIANTS = {
    "llama": ("llama", {}),
    "llama-3.1": ("llama", {"rope_parameters": _LLAMA3}),
    "llama-biased-linear": (
        "llama",
        {
            "attention_bias": True,
            "mlp_bias": True,
            "rope_parameters": {"rope_type": "linear", "rope_theta": 5000.0, "factor": 4.0},
        },
    ),
    "mistral-window": ("mistral", {"sliding_window": 24}),
    "qwen2-window": ("qwen2", _LATE_WINDOW),
    "qwen3-tied-window": ("qwen3", {"tie_word_embeddings": True, **_LATE_WINDOW}),
    "qwen3-yarn": ("qwen3", {"rope_parameters": {"rope_type": "yarn", **_STRETCHED}}),
}


def save_tiny_model(variant, folder, sizes=None, **saving):
    """Writes the checkpoint in the published layout, and gives the model."""
    model_type, differences = VARIANTS[variant]
    config = transformers.AutoConfig.for_model(
        model_type, **json.loads(json.dumps(_SHAPE | differences | (sizes or {})))
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1:  # fresh norms are all ones and fresh biases zero, which would hide mistakes
            parameter.data.normal_(0 if name.endswith("bias") else 1, 0.3)
    model.save_pretrained(folder, **saving)

    keys = json.loads((folder / "config.json").read_text())
    rope = keys.pop("rope_parameters")
    keys["rope_theta"] = rope.pop("rope_theta")
    keys["rope_scaling"] = None if rope["rope_type"] == "default" else rope
    (folder / "config.json").write_text(json.dumps(keys))
    return model


@torch.no_grad()
def reference_logits(model, prompt, output):
    """The logits from which each token of `output` should have been picked."""
    return model(torch.tensor([[*prompt, *output[:-1]]])).logits[0, len(prompt) - 1 :]


def assert_greedy(model, prompt, output):
    assert output == reference_logits(model, prompt, output).argmax(-1).tolist()
