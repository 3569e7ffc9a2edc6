"""DeepSeek V2, V3 and R1: latent attention, and in V3 and R1 a layer that drafts the next token."""

from pydantic import NonNegativeInt, PositiveInt

from fmha_serve.core.case import LayerKind, LayerSpec
from fmha_serve.models.model_config import ModelConfig


class DeepSeek(ModelConfig):
    missing_support = "latent attention and mixture-of-experts layers"

    kv_lora_rank: PositiveInt
    qk_rope_head_dim: PositiveInt
    num_nextn_predict_layers: NonNegativeInt = 0

    def layers(self) -> list[LayerSpec]:
        return [self._latent_layer()] * self.num_hidden_layers

    def mtp_layers(self) -> list[LayerSpec]:
        return [self._latent_layer()] * self.num_nextn_predict_layers

    def _latent_layer(self) -> LayerSpec:
        # All heads share one cached vector: the latent, then the rotary part of the key.
        width = self.kv_lora_rank + self.qk_rope_head_dim
        return LayerSpec(self.num_attention_heads, 1, width, kind=LayerKind.MLA)
