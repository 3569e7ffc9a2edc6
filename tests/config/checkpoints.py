"""Small config.json files, and a way to run `check` in this process."""

import json
from dataclasses import dataclass

from fmha_serve.server.cli import main

LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 256,
    "hidden_size": 1024,
    "intermediate_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "torch_dtype": "bfloat16",
}

# MiniMax-M3's attention, with two sparse layers in place of 57.
M3 = {
    "architectures": ["MiniMaxM3SparseForConditionalGeneration"],
    "text_config": {
        **LLAMA,
        "num_hidden_layers": 5,
        "num_attention_heads": 64,
        "num_key_value_heads": 4,
        "partial_rotary_factor": 0.5,
        "sparse_attention_config": {"sparse_attention_freq": [0, 0, 0, 1, 1]},
    },
}
# Its drafter, from what is reported of it: no config.json is at hand.
M3_EAGLE3 = {
    "architectures": ["LlamaForCausalLMEagle3"],
    "vocab_size": 200064,
    "hidden_size": 6144,
    "intermediate_size": 18432,
    "num_hidden_layers": 1,
    "num_attention_heads": 64,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "max_position_embeddings": 1048576,
    "rope_theta": 5e6,
    "fc_norm": True,
    "norm_output": True,
}
EAGLE3 = M3_EAGLE3 | {"hidden_size": LLAMA["hidden_size"], "vocab_size": LLAMA["vocab_size"]}


def write_checkpoint(folder, config=LLAMA, **changes):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps({**config, **changes}))
    return str(folder)


@dataclass(frozen=True)
class Outcome:
    status: int
    out: str
    err: str


def run_cli(capsys, *words):
    status = main([str(word) for word in words])
    return Outcome(status, *capsys.readouterr())
