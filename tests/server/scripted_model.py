"""A checkpoint that reasons and calls tools in Qwen3's markup: each token depends on the last one alone."""

from itertools import pairwise

import torch
import transformers
from tokenizers import AddedToken

from tests.engine.chat_models import EOS, QWEN_CALL, QWEN_THINKING, template, write_tokenizer
from tests.server.process import TINY_CONFIG

# The first piece ends the prompt. No piece appears twice, so markers are spelled in different cuts.
SCRIPTS = {
    "prose": ["@prose", "It is ", "sunny."],
    "thought": ["@thought", "<think>", "\nFirst", " this.\n", "</think>", "\n\nThen", " that."],
    "calls": [
        *("@calls", "<thi", "nk>Look it up.</th", "ink>On it.\n", "<tool_call>", '\n{"name": "wea'),
        *('ther", "arguments": {"ci', 'ty": "Par', 'is", "days": 30}', "}\n", "</tool_call>", "\n<tool_"),
        *('call>\n{"name": "weather_alarm", "arguments": {"on": true}}\n</tool', "_call>"),
    ],
}


def write_scripted_model(folder):
    """The template's variable `script` starts one. Without it the model picks at random, and ends soon."""
    tokenizer = write_tokenizer(folder)
    tokenizer.add_tokens([AddedToken(piece, normalized=False) for each in SCRIPTS.values() for piece in each])
    tokenizer.save(str(folder / "tokenizer.json"))
    prefill = QWEN_THINKING + "{% if script %}@{{ script }}{% endif %}"
    documents = "{% if documents %}{{ documents | tojson }}{% endif %}"
    (folder / "chat_template.jinja").write_text(documents + template(QWEN_CALL, prefill))
    save_follower(folder, tokenizer, SCRIPTS.values())
    return tokenizer


def save_follower(folder, tokenizer, scripts, eos_token=EOS):
    """Weights by which each piece of a script is followed by the next."""
    size, eos = tokenizer.get_vocab_size(), tokenizer.token_to_id(eos_token)
    logits = torch.zeros(size, size)  # [last token, next token]
    logits[:, list(tokenizer.get_added_tokens_decoder())] = -10
    logits[:, [eos, *map(tokenizer.token_to_id, '"}]')]] = 4
    for script in scripts:
        for last, following in pairwise([*map(tokenizer.token_to_id, script), eos]):
            logits[last, following] = 40

    shape = {"vocab_size": size, "hidden_size": size + size % 2, "head_dim": 16, "num_hidden_layers": 1}
    config = TINY_CONFIG | shape | {"eos_token_id": eos, "max_position_embeddings": 1024}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**config))
    with torch.no_grad():
        for weight in (*model.model.layers.parameters(), model.lm_head.weight):
            weight.zero_()
        torch.nn.init.eye_(model.model.embed_tokens.weight)
        model.lm_head.weight[:, :size] = logits.T / shape["hidden_size"] ** 0.5
    model.save_pretrained(folder)
