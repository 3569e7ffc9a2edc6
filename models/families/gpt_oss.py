"""gpt-oss: sinks in every layer, and windowed layers that alternate with full ones."""

from pydantic import PositiveInt

from fmha_serve.core.case import LayerSpec
from fmha_serve.models.model_config import LayerType, ModelConfig


class GptOss(ModelConfig):
    missing_support = "mixture-of-experts layers"

    sliding_window: PositiveInt
    layer_types: tuple[LayerType, ...]

    def layers(self) -> list[LayerSpec]:
        return self._windowed_layers(self.layer_types, self.sliding_window, has_sinks=True)
