"""Eagle3's mathematics in plain torch, over whole sequences and with no cache, and checkpoints of it."""

import json

import torch
import torch.nn.functional as F
from safetensors.torch import save_file

HIDDEN, INNER, HEADS, KV_HEADS, DIM, THETA, EPS = 64, 80, 4, 1, 32, 3000.0, 1e-5


class Reference:
    """Its head counts and RoPE differ from the target's, as a real drafter's may."""

    def __init__(self, target, taps, *, prefix="midlayer", own_embedding=False, head_ids=None, **switches):
        self.target, self.taps, self.prefix = target, taps, prefix
        self.head_ids, self.switches = head_ids, switches
        vocab_size = target.config.vocab_size
        shapes = {
            "fc": (HIDDEN, len(taps) * HIDDEN),
            "lm_head": (vocab_size if head_ids is None else len(head_ids), HIDDEN),
            "norm": (HIDDEN,),
            "@hidden_norm": (HIDDEN,),
            "@input_layernorm": (HIDDEN,),
            "@post_attention_layernorm": (HIDDEN,),
            "@self_attn.q_proj": (HEADS * DIM, 2 * HIDDEN),
            "@self_attn.k_proj": (KV_HEADS * DIM, 2 * HIDDEN),
            "@self_attn.v_proj": (KV_HEADS * DIM, 2 * HIDDEN),
            "@self_attn.o_proj": (HIDDEN, HEADS * DIM),
            "@mlp.gate_proj": (INNER, HIDDEN),
            "@mlp.up_proj": (INNER, HIDDEN),
            "@mlp.down_proj": (HIDDEN, INNER),
        }
        if own_embedding:
            shapes["embed_tokens"] = (vocab_size, HIDDEN)
        if switches.get("fc_norm"):
            shapes |= {f"fc_norm.{number}": (HIDDEN,) for number in range(len(taps))}
        if switches.get("norm_before_fc"):
            shapes["input_norm"] = (len(taps) * HIDDEN,)
        noise = torch.Generator().manual_seed(1)
        self.weights = {
            name: torch.randn(shape, generator=noise) / shape[-1] ** 0.5
            if len(shape) > 1
            else 1 + 0.3 * torch.randn(shape, generator=noise)
            for name, shape in shapes.items()
        }

    def save(self, folder, **keys):
        folder.mkdir(exist_ok=True)
        tensors = {
            f"{name.replace('@', self.prefix + '.')}.weight": each.detach()
            for name, each in self.weights.items()
        }
        vocab_size = self.target.config.vocab_size
        if self.head_ids is not None:
            tensors["d2t"] = self.head_ids - torch.arange(len(self.head_ids))
            tensors["t2d"] = torch.isin(torch.arange(vocab_size), self.head_ids)
            keys["draft_vocab_size"] = len(self.head_ids)
        save_file(tensors, folder / "model.safetensors")
        config = {
            "architectures": ["LlamaForCausalLMEagle3"],
            "vocab_size": vocab_size,
            "hidden_size": HIDDEN,
            "intermediate_size": INNER,
            "num_hidden_layers": 1,
            "num_attention_heads": HEADS,
            "num_key_value_heads": KV_HEADS,
            "head_dim": DIM,
            "rope_theta": THETA,
            "rms_norm_eps": EPS,
            "max_position_embeddings": 512,
        }
        (folder / "config.json").write_text(json.dumps(config | self.switches | keys))
        return str(folder)

    @torch.no_grad()
    def tapped(self, tokens):
        """The target's residual stream at each tap, for tokens [sequence, position]."""
        last = []  # transformers norms the last of its hidden states
        with self.target.model.norm.register_forward_pre_hook(lambda _, inputs: last.append(inputs[0])):
            states = self.target(tokens, output_hidden_states=True).hidden_states
        return [[*states[:-1], *last][tap] for tap in self.taps]

    def features(self, tapped):
        if self.switches.get("fc_norm"):
            tapped = [self._norm(f"fc_norm.{number}", each) for number, each in enumerate(tapped)]
        joined = torch.cat(tapped, -1)
        if self.switches.get("norm_before_fc"):
            joined = self._norm("input_norm", joined)
        return self._linear("fc", joined)

    def layer(self, features, tokens):
        """The next features and the head's logits, for each slot."""
        table = self.weights.get("embed_tokens", self.target.model.embed_tokens.weight.detach())
        normed = self._norm("@hidden_norm", features)
        both = torch.cat([self._norm("@input_layernorm", table[tokens]), normed], -1)
        query, key, value = (
            self._linear(f"@self_attn.{part}_proj", both).unflatten(-1, (-1, DIM)).transpose(1, 2)
            for part in "qkv"
        )
        scores = _turn(query) @ _turn(key).mT / DIM**0.5
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
        mixed = (scores.softmax(-1) @ value).transpose(1, 2).flatten(2)
        out = normed if self.switches.get("norm_before_residual") else features
        out = out + self._linear("@self_attn.o_proj", mixed)
        inner = self._norm("@post_attention_layernorm", out)
        gated = F.silu(self._linear("@mlp.gate_proj", inner)) * self._linear("@mlp.up_proj", inner)
        out = out + self._linear("@mlp.down_proj", gated)
        final = self._norm("norm", out)
        return final if self.switches.get("norm_output") else out, self._linear("lm_head", final)

    @torch.no_grad()
    def draft(self, tokens, length):
        """The greedy draft after `tokens`, and the logits of its tokens over the head's rows."""
        features = self.features(self.tapped(torch.tensor([tokens[:-1]])))
        following, all_logits = list(tokens[1:]), []
        for _ in range(length):
            out, logits = self.layer(features, torch.tensor([following]))
            best = logits[0, -1].argmax()
            following.append(int(best if self.head_ids is None else self.head_ids[best]))
            features = torch.cat([features, out[:, -1:]], 1)
            all_logits.append(logits[0, -1])
        return following[-length:], torch.stack(all_logits)

    def _linear(self, name, values):
        return values @ self.weights[name].T

    def _norm(self, name, values):
        return values / (values.square().mean(-1, keepdim=True) + EPS).sqrt() * self.weights[name]


def _turn(heads):
    angles = torch.arange(heads.shape[-2])[:, None] * THETA ** (-torch.arange(0, DIM, 2) / DIM)
    low, high = heads.chunk(2, -1)
    return torch.cat([low * angles.cos() - high * angles.sin(), high * angles.cos() + low * angles.sin()], -1)
