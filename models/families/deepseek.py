"""DeepSeek V2, V3 and R1: latent attention, experts, and in V3 and R1 a layer that drafts the next token."""

from collections.abc import Iterator
from typing import ClassVar, Literal, Self

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from fmha_serve.backends.family_kernels import FamilyKernels
from fmha_serve.core.case import Dtype, LatentHeads, LayerKind, LayerSpec
from fmha_serve.models.families.targets import BLACKWELL, MULTI_GPU_LAYOUTS, Facts, Target, TargetFamily
from fmha_serve.models.feed_forward_spec import ExpertsSpec, FeedForwardSpec, Groups, Routing

KERNELS = FamilyKernels(
    "fmha_deepseek", "fmha_serve.models.fused.deepseek", ("norm_query_latents",), BLACKWELL
)
LAYOUTS = (
    *MULTI_GPU_LAYOUTS,
    *("tp8_moetp4_ep2", "tp8_moetp2_ep4", "dep4_moetp4", "dep8_moetp8", "dep8_moetp2_ep4", "dep16"),
)
MTP_LAYOUTS = ("tp4", "tp4_ep4", "tp8_moetp2_ep4", "dep4", "dep4_moetp4", "dep8")


class LatentModel(TargetFamily):
    """A model with MLA layers."""

    q_lora_rank: PositiveInt | None = None
    kv_lora_rank: PositiveInt
    qk_nope_head_dim: PositiveInt
    qk_rope_head_dim: PositiveInt
    v_head_dim: PositiveInt

    @model_validator(mode="after")
    def _heads_are_well_formed(self) -> Self:
        """MLA has no KV heads and no one head size, so configs may give those any value."""
        if self.rotary_dim % 2:
            raise ValueError(f"qk_rope_head_dim ({self.rotary_dim}) is odd, and RoPE turns channels in pairs")
        return self

    @property
    def rotary_dim(self) -> int:
        return self.qk_rope_head_dim

    @property
    def has_output_gate(self) -> bool:
        """Whether the heads' results are multiplied by sigmoid(`g_proj` x)."""
        return False

    def layers(self) -> list[LayerSpec]:
        return [self._latent_layer()] * self.num_hidden_layers

    def unserved(self) -> list[str]:
        return [*super().unserved(), *["biases in latent attention"] * self.attention_bias]

    def _latent_layer(self) -> LayerSpec:
        scale = (self.qk_nope_head_dim + self.qk_rope_head_dim) ** -0.5
        if self.rotary_dim and self.rope.rope_type != "default" and self.rope.mscale_all_dim:
            scale *= self.rope.yarn_gain(self.rope.mscale_all_dim) ** 2
        # All heads share one cached vector: the latent, then the rotary part of the key.
        width = self.kv_lora_rank + self.qk_rope_head_dim
        latent = LatentHeads(self.kv_lora_rank, self.qk_nope_head_dim, self.v_head_dim)
        return LayerSpec(self.num_attention_heads, 1, width, kind=LayerKind.MLA, scale=scale, latent=latent)


class DeepSeekV2(LatentModel):
    routings: ClassVar[tuple[tuple[str, str], ...]] = (
        ("softmax", "greedy"),
        ("softmax", "group_limited_greedy"),
    )
    """The pairs of `scoring_func` and `topk_method` that `_routing` describes."""

    first_k_dense_replace: NonNegativeInt = 0
    moe_layer_freq: PositiveInt = 1
    moe_intermediate_size: PositiveInt
    n_routed_experts: PositiveInt
    n_shared_experts: NonNegativeInt = 2
    num_experts_per_tok: PositiveInt
    n_group: PositiveInt = 1
    topk_group: PositiveInt = 1
    scoring_func: str = "softmax"
    topk_method: str = "greedy"
    norm_topk_prob: bool = False
    routed_scaling_factor: PositiveFloat = 1.0

    def feed_forward(self, number: int) -> FeedForwardSpec:
        if number < self.first_k_dense_replace or number % self.moe_layer_freq:
            return super().feed_forward(number)
        width = self.moe_intermediate_size
        return ExpertsSpec(
            self.n_routed_experts, width, self._routing(), shared_width=width * self.n_shared_experts
        )

    def unserved(self) -> list[str]:
        features = super().unserved()
        if self.mlp_bias:
            features.append("biases in shared experts")
        if (self.scoring_func, self.topk_method) not in self.routings:
            features.append(f"scoring_func {self.scoring_func!r} with topk_method {self.topk_method!r}")
        return features

    def _routing(self) -> Routing:
        groups = None if self.topk_method == "greedy" else Groups(self.n_group, self.topk_group, ranked_by=1)
        scale = 1.0 if self.norm_topk_prob else self.routed_scaling_factor
        return Routing(self.num_experts_per_tok, renormalises=self.norm_topk_prob, scale=scale, groups=groups)


class DeepSeekV3(DeepSeekV2):
    """R1 is one too."""

    target = Target(
        "deepseek_r1",
        "norms the queries' latent without first copying it",
        (KERNELS,),
        {LayerKind.MLA: "fused.deepseek:UncopiedLatentAttention"},
    )
    routings = (("sigmoid", "noaux_tc"),)

    first_k_dense_replace: NonNegativeInt = 3
    n_shared_experts: NonNegativeInt = 1
    n_group: PositiveInt = 8
    topk_group: PositiveInt = 4
    routed_scaling_factor: PositiveFloat = 2.5
    scoring_func: str = "sigmoid"
    topk_method: str = "noaux_tc"
    norm_topk_prob: bool = True
    rope_interleave: Literal[True] = True
    num_nextn_predict_layers: NonNegativeInt = 0

    def misfits(self, facts: Facts) -> Iterator[str]:
        yield from self._unless_shape_is(
            num_hidden_layers=61, hidden_size=7168, n_routed_experts=256, q_lora_rank=1536
        )
        if facts.speculation == "mtp":
            yield from facts.unless_layout_in(MTP_LAYOUTS, "runs MTP")
        else:
            yield from facts.unless_layout_in(LAYOUTS)
        yield from facts.unless_cache_is(Dtype.FP8)
        if facts.speculation not in (None, "mtp"):
            yield f"speculates by one-model MTP, not by {facts.speculation}"

    def mtp_layers(self) -> list[LayerSpec]:
        """One layer drafts every token. It is stored after the model's last."""
        return [self._latent_layer()] * min(self.num_nextn_predict_layers, 1)

    def _routing(self) -> Routing:
        groups = Groups(self.n_group, self.topk_group)
        return corrected_sigmoid(
            self.num_experts_per_tok, groups, self.routed_scaling_factor, renormalises=self.norm_topk_prob
        )


def corrected_sigmoid(top_k: int, groups: Groups, scale: float, *, renormalises: bool) -> Routing:
    """V3's routing, which Kimi has too."""
    return Routing(
        top_k,
        "sigmoid",
        renormalises=renormalises,
        scale=scale,
        groups=groups if groups.count > 1 else None,
        correction="gate.e_score_correction_bias",
    )
