"""Qwen2 and Qwen3: Llama with an optional sliding window in the later layers."""

from pydantic import PositiveInt

from fmha_serve.core.case import LayerSpec
from fmha_serve.models.model_config import LayerType, ModelConfig


class Qwen(ModelConfig):
    use_sliding_window: bool = False
    sliding_window: PositiveInt | None = 4096
    max_window_layers: int = 28
    """Despite its name, the number of leading layers that have no window."""

    layer_types: tuple[LayerType, ...] = ()

    def layers(self) -> list[LayerSpec]:
        window = self.sliding_window if self.use_sliding_window else None
        kinds = self.layer_types or tuple(
            "sliding_attention" if index >= self.max_window_layers else "full_attention"
            for index in range(self.num_hidden_layers)
        )
        return self._windowed_layers(kinds, window)


class Qwen2(Qwen):
    @property
    def qkv_bias(self) -> bool:
        return True

    @property
    def output_bias(self) -> bool:
        return False


class Qwen3(Qwen):
    qk_norm = True
    head_dim: PositiveInt = 128


class Qwen3Moe(Qwen3):
    missing_support = "mixture-of-experts layers"
