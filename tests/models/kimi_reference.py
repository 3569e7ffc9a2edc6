"""Kimi K3's text model, written from its mathematics over the tensors of a checkpoint. It has no cache."""

import torch
import torch.nn.functional as F


class K3:
    """Called with token ids, it gives the logits after each.

    Its weights come into being as the mathematics asks for them, so `tensors` is then a checkpoint.
    """

    def __init__(self, config):
        self.config, self.tensors = config, {}
        self._random = torch.Generator().manual_seed(0)
        self([0])

    def weight(self, name, *shape, mean=0.0, std=None):
        if name not in self.tensors:
            drawn = mean + torch.randn(shape, generator=self._random) * (std or 0.8 * shape[-1] ** -0.5)
            self.tensors[name] = drawn.bfloat16().float()
        return self.tensors[name]

    def linear(self, name, x, outputs):
        return x @ self.weight(f"{name}.weight", outputs, x.shape[-1]).T

    def norm(self, name, x, eps=None):
        size = (x.square().mean(-1, keepdim=True) + (eps or self.config["rms_norm_eps"])).sqrt()
        return self.weight(f"{name}.weight", x.shape[-1], mean=1.0, std=0.3) * x / size

    def __call__(self, tokens):
        config = self.config
        table = self.weight("model.embed_tokens.weight", config["vocab_size"], config["hidden_size"], std=0.5)
        snapshots, total = [], table[tokens]
        for number in range(config["num_hidden_layers"]):
            layer = f"model.layers.{number}"
            mixed = self.mix(f"{layer}.self_attention_res", [*snapshots, total])
            if number % config["attn_res_block_size"] == 0:
                snapshots, total = [*snapshots, total], 0
            attend = self.kda if number + 1 in config["linear_attn_config"]["kda_layers"] else self.mla
            total = total + attend(f"{layer}.self_attn", self.norm(f"{layer}.input_layernorm", mixed))
            x = self.norm(
                f"{layer}.post_attention_layernorm", self.mix(f"{layer}.mlp_res", [*snapshots, total])
            )
            if number < config["first_k_dense_replace"]:
                total = total + self.mlp(f"{layer}.mlp", x, config["intermediate_size"])
            else:
                total = total + self.experts(f"{layer}.block_sparse_moe", x)
        hidden = self.norm("model.norm", self.mix("model.output_attn_res", [*snapshots, total]))
        return self.linear("lm_head", hidden, config["vocab_size"])

    def mix(self, name, candidates):
        stacked = torch.stack(candidates)
        return (self.linear(f"{name}_proj", self.norm(f"{name}_norm", stacked), 1).softmax(0) * stacked).sum(
            0
        )

    def kda(self, name, x):
        sizes = self.config["linear_attn_config"]
        heads, dim, taps = sizes["num_heads"], sizes["head_dim"], sizes["short_conv_kernel_size"]
        width = heads * dim

        def convolved(part):
            inputs = F.pad(self.linear(f"{name}.{part}_proj", x, width).T, (taps - 1, 0))
            filters = self.weight(f"{name}.{part}_conv1d.weight", width, 1, taps)
            return F.silu(F.conv1d(inputs, filters, groups=width)).T.reshape(-1, heads, dim)

        q, k, v = map(convolved, "qkv")
        q, k = (side / (side.square().sum(-1, keepdim=True) + 1e-6).sqrt() for side in (q, k))
        z = self.linear(f"{name}.f_b_proj", self.linear(f"{name}.f_a_proj", x, dim), width)
        z = (z + self.weight(f"{name}.dt_bias", width, mean=-3.0, std=2.0)).view(-1, heads, dim)
        rate = self.weight(f"{name}.A_log", dim, std=0.5)[:heads, None].exp()
        decay = (sizes["gate_lower_bound"] * (rate * z).sigmoid()).exp()
        beta = self.linear(f"{name}.b_proj", x, heads).sigmoid()
        state, outputs = torch.zeros(heads, dim, dim), []  # [head, key, value]
        for t in range(len(x)):
            state = decay[t, :, :, None] * state
            state = state + (beta[t, :, None] * k[t])[:, :, None] * (v[t, :, None] - k[t, :, None] @ state)
            outputs.append((q[t, :, None] @ state)[:, 0] / dim**0.5)
        normed = self.norm(f"{name}.o_norm", torch.stack(outputs)).flatten(1)
        return self.linear(
            f"{name}.o_proj", normed * self.linear(f"{name}.g_proj", x, width).sigmoid(), x.shape[1]
        )

    def mla(self, name, x):
        keys = (
            "num_attention_heads",
            "q_lora_rank",
            "kv_lora_rank",
            "qk_nope_head_dim",
            "qk_rope_head_dim",
            "v_head_dim",
        )
        heads, q_rank, rank, own, shared, value = map(self.config.get, keys)
        q = self.norm(f"{name}.q_a_layernorm", self.linear(f"{name}.q_a_proj", x, q_rank), 1e-6)
        q = self.linear(f"{name}.q_b_proj", q, heads * (own + shared)).view(len(x), heads, -1)
        latent, shared_key = self.linear(f"{name}.kv_a_proj_with_mqa", x, rank + shared).split(
            [rank, shared], 1
        )
        latent = self.norm(f"{name}.kv_a_layernorm", latent, 1e-6)
        expanded = self.linear(f"{name}.kv_b_proj", latent, heads * (own + value)).view(len(x), heads, -1)
        k = torch.cat([expanded[..., :own], shared_key[:, None].expand(-1, heads, -1)], -1)
        logits = torch.einsum("thd,jhd->htj", q, k) / (own + shared) ** 0.5
        shares = (logits + torch.full(logits.shape[1:], -torch.inf).triu(1)).softmax(-1)
        mixed = torch.einsum("htj,jhd->thd", shares, expanded[..., own:]).flatten(1)
        gate = self.linear(f"{name}.g_proj", x, heads * value).sigmoid()
        return self.linear(f"{name}.o_proj", mixed * gate, x.shape[1])

    def mlp(self, name, x, width, parts=("gate_proj", "up_proj", "down_proj")):
        gate, up = (self.linear(f"{name}.{part}", x, width) for part in parts[:2])
        a, b = self.config["activation_situ_beta"], self.config["activation_situ_linear_beta"]
        return self.linear(
            f"{name}.{parts[2]}", a * (gate / a).tanh() * gate.sigmoid() * b * (up / b).tanh(), x.shape[1]
        )

    def experts(self, name, x):
        config, width = self.config, self.config["moe_intermediate_size"]
        scores = self.linear(f"{name}.gate", x, config["num_experts"]).sigmoid()
        correction = self.weight(f"{name}.gate.e_score_correction_bias", config["num_experts"], std=0.1)
        chosen = (scores + correction).topk(config["num_experts_per_token"]).indices
        shares = torch.zeros_like(scores).scatter(1, chosen, scores.gather(1, chosen))
        shares = shares / shares.sum(1, keepdim=True) * config["routed_scaling_factor"]
        narrow = self.linear(f"{name}.routed_expert_down_proj", x, config["routed_expert_hidden_size"])
        routed = sum(
            share[:, None] * self.mlp(f"{name}.experts.{number}", narrow, width, ("w1", "w3", "w2"))
            for number, share in enumerate(shares.T)
        )
        routed = self.linear(
            f"{name}.routed_expert_up_proj", self.norm(f"{name}.routed_expert_norm", routed), x.shape[1]
        )
        return routed + self.mlp(f"{name}.shared_experts", x, width * config["num_shared_experts"])
