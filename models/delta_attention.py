"""Kimi's delta attention (KDA), from a layer's input to its output projection."""

from dataclasses import replace

import torch

from fmha_serve.backends.recurrent.query import DeltaQuery, DeltaWeights
from fmha_serve.core.case import LayerSpec
from fmha_serve.core.mapping import Size, extent
from fmha_serve.models.checkpoint.weights import Weights
from fmha_serve.models.families.kimi import Kimi
from fmha_serve.models.parts import Attention, load_output
from fmha_serve.models.products.linear import Norm, load_linear

ROW_ALIGNMENT = 16
"""Kernels load whole vectors from the fused projection only if this divides its width."""


class DeltaAttention:
    kv_scales = None

    def __init__(self, config: Kimi, weights: Weights, name: str, index: int, spec: LayerSpec) -> None:
        """`index` is the layer's number in the cache."""
        heads, dim, hidden = weights.ranks.mapping.heads(spec), spec.head_dim, config.hidden_size
        width, is_full_rank = heads * dim, config.linear_attn_config.use_full_rank_gate
        self._index, self._heads = index, (len(heads), dim)
        gate: dict[str, Size] = {"g_proj": width} if is_full_rank else {"g_a_proj": dim}
        parts = {f"{part}_proj": width for part in "qkv"} | gate | {"f_a_proj": dim}
        is_ragged = len(heads) % ROW_ALIGNMENT
        self._widths = [3 * len(width), *map(extent, gate.values()), dim, 0 if is_ragged else len(heads)]
        self._strength = None
        if is_ragged:
            self._strength = load_linear(weights, {f"{name}.b_proj": heads}, hidden)
        else:
            parts["b_proj"] = heads
        self._fused = load_linear(weights, {f"{name}.{part}": size for part, size in parts.items()}, hidden)
        self._forget_up = load_linear(weights, {f"{name}.f_b_proj": width}, dim)
        self._gate_up = None if is_full_rank else load_linear(weights, {f"{name}.g_b_proj": width}, dim)
        self._weights = _load_delta_weights(config, weights, name, spec)
        self.output = load_output(config, weights, name, spec)

    def __call__(
        self, values: torch.Tensor, norm: Norm | None, turns: torch.Tensor, attention: Attention
    ) -> torch.Tensor:
        inputs, gate, forget, strength = self._fused.normed(values, norm).split(self._widths, dim=1)
        if self._strength:
            strength = self._strength.normed(values, norm)
        if self._gate_up:
            gate = self._gate_up(gate.contiguous())
        query = DeltaQuery(
            inputs.unflatten(1, (3, *self._heads)),
            self._forget_up(forget.contiguous()).unflatten(1, self._heads),
            strength,
            gate.unflatten(1, self._heads),
            self._weights,
        )
        return attention.read_into(values.new_empty(len(values), *self._heads), self._index, query).flatten(1)


def _load_delta_weights(config: Kimi, weights: Weights, name: str, spec: LayerSpec) -> DeltaWeights:
    def read(part: str, *shape: Size) -> torch.Tensor:
        return weights.read(f"{name}.{part}", *shape, dtype=torch.float32)

    heads, dim, kda = weights.ranks.mapping.heads(spec), spec.head_dim, config.linear_attn_config
    conv = torch.cat([read(f"{part}_conv1d.weight", heads * dim, 1, spec.conv_taps) for part in "qkv"])
    # K3 stores one rate for each head in a vector as long as a head, and pads it with zeros.
    padded = replace(heads, whole=max(heads.whole, dim))
    log_rate = read("A_log", padded) if kda.use_full_rank_gate else read("A_log", 1, 1, heads, 1)
    return DeltaWeights(
        conv.view(3, len(heads), dim, -1).permute(3, 0, 1, 2).contiguous(),
        read("dt_bias", heads * dim).view(-1, dim),
        log_rate.flatten().exp(),
        kda.gate_lower_bound,
        read("o_norm.weight", dim),
        config.rms_norm_eps,
    )
