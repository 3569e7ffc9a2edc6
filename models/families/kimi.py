"""Kimi Linear and Kimi K3: DeepSeek's latent attention in some layers, recurrent KDA in the rest."""

from pydantic import PositiveInt

from fmha_serve.core.case import LayerKind, LayerSpec
from fmha_serve.models.families.deepseek import DeepSeek
from fmha_serve.models.model_config import Section


class LinearAttention(Section):
    num_heads: PositiveInt
    head_dim: PositiveInt
    kda_layers: frozenset[int]
    """Counted from 1."""


class Kimi(DeepSeek):
    missing_support = "recurrent, latent attention and mixture-of-experts layers"

    linear_attn_config: LinearAttention

    def layers(self) -> list[LayerSpec]:
        kda = self.linear_attn_config
        recurrent = LayerSpec(kda.num_heads, kda.num_heads, kda.head_dim, kind=LayerKind.RECURRENT)
        numbers = range(1, self.num_hidden_layers + 1)
        return [recurrent if number in kda.kda_layers else self._latent_layer() for number in numbers]
