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

# MiniMax-M3's attention shape with its dense layers only, and a drafter of the same shape.
M3_SHAPE = {**LLAMA, "num_attention_heads": 64, "num_key_value_heads": 4, "head_dim": 128}
DENSE_M3 = {
    "architectures": ["MiniMaxM3SparseForConditionalGeneration"],
    "text_config": {
        **M3_SHAPE,
        "num_hidden_layers": 3,
        "sparse_attention_config": {"sparse_attention_freq": [0, 0, 0]},
    },
}
EAGLE3 = {**M3_SHAPE, "architectures": ["LlamaForCausalLMEagle3"], "num_hidden_layers": 1}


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
