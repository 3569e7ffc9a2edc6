"""Tiny DeepSeek checkpoints in their published layouts, and MTP stated with transformers' own layers."""

import copy

import torch
import transformers

from tests.models.published import quantized, randomise, save, unfused
from tests.models.tiny_models import EOS, VOCAB_SIZE

_YARN = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 32, "beta_fast": 4, "beta_slow": 1}
_SHAPE = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 128,
    "moe_intermediate_size": 64,
    "num_hidden_layers": 2,
    "first_k_dense_replace": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "kv_lora_rank": 256,
    "qk_nope_head_dim": 64,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.5,
    "max_position_embeddings": 1280,
    "rope_theta": 10000,
    "rms_norm_eps": 1e-2,  # far from the 1e-6 of the latents' norms
    "initializer_range": 0.08,
    "bos_token_id": 1,
    "eos_token_id": EOS,
}
PUBLISHED_WIDTHS = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
"""The narrower ones would hide a mix-up of a key's two parts, or of a key's width and a value's."""

V2_LITE = _SHAPE | {
    "architectures": ["DeepseekV2ForCausalLM"],
    "q_lora_rank": None,
    "n_shared_experts": 2,
    "topk_method": "greedy",
    "norm_topk_prob": False,
    "rope_scaling": _YARN | {"mscale": 0.707, "mscale_all_dim": 0.707},
}
V2 = V2_LITE | {
    "q_lora_rank": 128,
    "topk_method": "group_limited_greedy",
    "rope_scaling": _YARN | {"mscale": 0.9, "mscale_all_dim": 0.4},
}
V3 = _SHAPE | {
    "architectures": ["DeepseekV3ForCausalLM"],
    "q_lora_rank": 128,
    "n_shared_experts": 1,
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
    "num_nextn_predict_layers": 1,
    "rope_scaling": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
}


def build(keys):
    name = keys["architectures"][0]
    config_class = getattr(transformers, name.replace("ForCausalLM", "Config"))
    torch.manual_seed(0)
    config = config_class(**copy.deepcopy(keys), attn_implementation="eager", experts_implementation="eager")
    return randomise(getattr(transformers, name)(config))


def publish(model, keys, folder, *, fp8=False, more=None):
    """With `fp8`, the model takes the values that the checkpoint stands for."""
    formats = {r"(?<!eh)_proj(_with_mqa)?\.weight$": "fp8"} if fp8 else {}
    declared = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    return save(folder, keys | (declared if fp8 else {}), quantized(unfused(model) | (more or {}), formats))


class Mtp:
    """A model of one layer of experts, whose input is eh_proj[enorm(next token) | hnorm(features)]."""

    def __init__(self, target, keys):
        self.target, hidden = target, keys["hidden_size"]
        self.body = build(keys | {"num_hidden_layers": 1, "first_k_dense_replace": 0})
        self.enorm, self.hnorm = (torch.normal(1, 0.3, (hidden,)).bfloat16().float() for _ in range(2))
        self.eh_proj = torch.normal(0, 0.1, (hidden, 2 * hidden)).bfloat16().float()

    def tensors(self):
        layer = f"model.layers.{self.target.config.num_hidden_layers}"
        body = unfused(self.body, renames=[(r"^model\.layers\.0", layer)])
        own = {"enorm": self.enorm, "hnorm": self.hnorm, "eh_proj": self.eh_proj}
        own["shared_head.norm"] = body["model.norm.weight"]
        own |= {"embed_tokens": self.target.model.embed_tokens.weight.data}
        own |= {"shared_head.head": self.target.lm_head.weight.data}
        kept = {name: tensor for name, tensor in body.items() if name.startswith(layer)}
        return kept | {f"{layer}.{name}.weight": tensor for name, tensor in own.items()}

    @torch.no_grad()
    def draft_logits(self, history, draft):
        """The logits from which each token of `draft` should have been picked."""

        def normed(values, weight):
            return values * (values.square().mean(-1, True) + self.body.config.rms_norm_eps).rsqrt() * weight

        features = self.target.model(torch.tensor([history[:-1]]), use_cache=False).last_hidden_state
        for count in range(len(draft)):
            embedded = self.target.model.embed_tokens(torch.tensor([[*history[1:], *draft[:count]]]))
            joined = torch.cat([normed(embedded, self.enorm), normed(features, self.hnorm)], -1)
            out = self.body.model(inputs_embeds=joined @ self.eh_proj.T, use_cache=False).last_hidden_state
            features = torch.cat([features, out[:, -1:]], 1)
        return self.target.lm_head(features[0, -len(draft) :])
