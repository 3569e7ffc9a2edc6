"""gpt-oss: sinks and experts in every layer, and windowed layers that alternate with full ones."""

from pydantic import PositiveFloat, PositiveInt

from fmha_serve.core.case import LayerSpec
from fmha_serve.models.feed_forward_spec import ClampedSwiGlu, ExpertsSpec, FeedForwardSpec, Routing
from fmha_serve.models.model_config import LayerType, ModelConfig


class GptOss(ModelConfig):
    head_dim: PositiveInt = 64
    attention_bias: bool = True
    rms_norm_eps: PositiveFloat = 1e-5
    sliding_window: PositiveInt
    layer_types: tuple[LayerType, ...]
    num_local_experts: PositiveInt
    num_experts_per_tok: PositiveInt
    swiglu_limit: PositiveFloat = 7.0

    def layers(self) -> list[LayerSpec]:
        return self._windowed_layers(self.layer_types, self.sliding_window, has_sinks=True)

    def feed_forward(self, number: int) -> FeedForwardSpec:
        routing = Routing(self.num_experts_per_tok, router="router", has_bias=True)
        activation = ClampedSwiGlu(self.swiglu_limit)  # although hidden_act says silu
        return ExpertsSpec(self.num_local_experts, self.intermediate_size, routing, activation, is_fused=True)
