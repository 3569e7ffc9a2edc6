"""Qwen2 and Qwen3: Llama with an optional sliding window in the later layers. Qwen3-MoE has experts."""

from pydantic import AliasChoices, Field, PositiveInt

from fmha_serve.core.case import LayerSpec
from fmha_serve.models.feed_forward_spec import ExpertsSpec, FeedForwardSpec, Routing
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
    head_dim: PositiveInt
    """Unlike Qwen3's, it follows from the hidden size unless it is stated."""

    num_experts: PositiveInt = Field(validation_alias=AliasChoices("num_experts", "num_local_experts"))
    num_experts_per_tok: PositiveInt
    moe_intermediate_size: PositiveInt
    norm_topk_prob: bool = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: frozenset[int] = frozenset()

    def layers(self) -> list[LayerSpec]:
        """Its window, if any, is in all layers."""
        window = self.sliding_window if self.use_sliding_window else None
        return [self._gqa_layer(window=window)] * self.num_hidden_layers

    def feed_forward(self, number: int) -> FeedForwardSpec:
        if number in self.mlp_only_layers or (number + 1) % self.decoder_sparse_step:
            return super().feed_forward(number)
        routing = Routing(self.num_experts_per_tok, renormalises=self.norm_topk_prob)
        return ExpertsSpec(self.num_experts, self.moe_intermediate_size, routing)
