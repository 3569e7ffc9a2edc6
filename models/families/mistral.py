"""Mistral: Llama with a sliding window, in all layers unless `layer_types` says otherwise."""

from pydantic import PositiveInt

from fmha_serve.core.case import LayerSpec
from fmha_serve.models.model_config import LayerType, ModelConfig


class Mistral(ModelConfig):
    sliding_window: PositiveInt | None = 4096
    layer_types: tuple[LayerType, ...] = ()

    def layers(self) -> list[LayerSpec]:
        if self.layer_types:
            return self._windowed_layers(self.layer_types, self.sliding_window)
        return [self._gqa_layer(window=self.sliding_window)] * self.num_hidden_layers
