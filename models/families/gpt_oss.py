"""gpt-oss: sinks and experts in every layer, and windowed layers that alternate with full ones."""

from collections.abc import Iterator

from pydantic import Field, PositiveFloat, PositiveInt

from fmha_serve.backends.family_kernels import FamilyKernels
from fmha_serve.core.case import Dtype, LayerKind, LayerSpec
from fmha_serve.models.families.targets import BLACKWELL, MULTI_GPU_LAYOUTS, Facts, Target, TargetFamily
from fmha_serve.models.feed_forward_spec import ClampedSwiGlu, ExpertsSpec, FeedForwardSpec, Routing
from fmha_serve.models.model_config import LayerType, Rope, WeightFormat

# On SM90 the products of a few tokens take in both the norm and the bias, which is faster still.
KERNELS = FamilyKernels("fmha_gpt_oss", "fmha_serve.models.fused.gpt_oss", ("norm_and_add_bias",), BLACKWELL)


class GptOssRope(Rope):
    rope_type: str
    """Required, since transformers takes a config without it for YaRN."""

    rope_theta: PositiveFloat = 150000.0


class GptOss(TargetFamily):
    target = Target(
        "gpt_oss_120b",
        "adds attention's output bias in the norm's launch",
        (KERNELS,),
        {LayerKind.GQA: "fused.gpt_oss:EarlyBiasAttention"},
    )

    head_dim: PositiveInt = 64
    attention_bias: bool = True
    rms_norm_eps: PositiveFloat = 1e-5
    rope: GptOssRope = Field(validation_alias="rope_parameters")
    sliding_window: PositiveInt
    layer_types: tuple[LayerType, ...]
    num_local_experts: PositiveInt
    num_experts_per_tok: PositiveInt
    swiglu_alpha: PositiveFloat = 1.702
    swiglu_limit: PositiveFloat = 7.0

    @property
    def output_bias(self) -> bool:
        return self.attention_bias and not self.is_target

    def misfits(self, facts: Facts) -> Iterator[str]:
        yield from self._unless_shape_is(
            num_hidden_layers=36, hidden_size=2880, num_local_experts=128, attention_bias=True
        )
        output = "model.layers.0.self_attn.o_proj"
        if not self.unserved() and self.quantization.format_of(output) is not WeightFormat.PLAIN:
            yield "needs unquantized attention weights"  # other products add a bias themselves
        yield from facts.unless_layout_in(("tp1", *MULTI_GPU_LAYOUTS))
        yield from facts.unless_cache_is(Dtype.BF16)
        if facts.speculation:
            yield f"runs without speculation, not with {facts.speculation}"

    def layers(self) -> list[LayerSpec]:
        return self._windowed_layers(self.layer_types, self.sliding_window, has_sinks=True)

    def feed_forward(self, number: int) -> FeedForwardSpec:
        routing = Routing(self.num_experts_per_tok, router="router", has_bias=True)
        activation = ClampedSwiGlu(self.swiglu_limit, self.swiglu_alpha)  # although hidden_act says silu
        return ExpertsSpec(self.num_local_experts, self.intermediate_size, routing, activation, is_fused=True)
