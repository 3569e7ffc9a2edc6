"""Mistral: Llama with one sliding window for all layers."""

from pydantic import PositiveInt

from fmha_serve.core.case import LayerSpec
from fmha_serve.models.model_config import ModelConfig


class Mistral(ModelConfig):
    sliding_window: PositiveInt | None = 4096

    def layers(self) -> list[LayerSpec]:
        return [self._gqa_layer(window=self.sliding_window)] * self.num_hidden_layers
