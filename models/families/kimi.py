"""Kimi Linear and Kimi K3: latent attention without RoPE in some layers, recurrent KDA in the rest.

K3's text model calls itself a Kimi Linear, so its additions go by their keys and not by a name.
"""

import os
from collections.abc import Iterator
from typing import Literal, Self

from pydantic import (
    AliasChoices,
    Field,
    NegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
)

from fmha_serve.backends.family_kernels import FamilyKernels
from fmha_serve.config.settings import Settings
from fmha_serve.core.case import LayerKind, LayerSpec
from fmha_serve.core.errors import ConfigError, did_you_mean
from fmha_serve.models.families.deepseek import LatentModel, corrected_sigmoid
from fmha_serve.models.families.targets import Facts, Target
from fmha_serve.models.feed_forward_spec import (
    NUMBERED_PROJECTIONS,
    SWIGLU,
    DenseSpec,
    ExpertsSpec,
    FeedForwardSpec,
    Groups,
    Latent,
    Situ,
)
from fmha_serve.models.model_config import Quantization, Section

TOPOLOGY_VARIABLE = "KIMI_K3_ATTN_RES_TOPOLOGY"
TOPOLOGIES = ("1", "split", "persistent", "per_token")
MAX_SNAPSHOTS = 8

KERNELS = FamilyKernels("fmha_kimi_k3", "fmha_serve.models.fused.kimi_k3", ("mix_residuals",))


class LinearAttention(Section):
    num_heads: PositiveInt
    head_dim: PositiveInt
    kda_layers: frozenset[PositiveInt]
    """Counted from 1."""

    short_conv_kernel_size: int = Field(4, ge=2)
    gate_lower_bound: NegativeFloat | None = None
    use_full_rank_gate: bool = False


class Kimi(LatentModel):
    target = Target("kimi_k3", "scores, mixes and norms the attention residuals in one launch", (KERNELS,))

    activations = ("silu", "situ")

    rms_norm_eps: PositiveFloat = 1e-5
    linear_attn_config: LinearAttention
    mla_use_nope: Literal[True] = True
    mla_use_output_gate: bool = False

    attn_res_block_size: PositiveInt | None = None
    """Attention residuals take a snapshot of the stream once in this many layers."""

    attn_res_is_persistent: bool = True

    first_k_dense_replace: NonNegativeInt = 1
    moe_layer_freq: PositiveInt = 1
    moe_intermediate_size: PositiveInt
    num_experts: PositiveInt
    num_experts_per_token: PositiveInt
    num_shared_experts: NonNegativeInt = Field(
        1, validation_alias=AliasChoices("num_shared_experts", "n_shared_experts")
    )
    num_expert_group: PositiveInt = Field(1, validation_alias=AliasChoices("num_expert_group", "n_group"))
    topk_group: PositiveInt = 1
    moe_router_activation_func: Literal["sigmoid"] = "sigmoid"
    moe_renormalize: bool = Field(True, validation_alias=AliasChoices("moe_renormalize", "norm_topk_prob"))
    routed_scaling_factor: PositiveFloat = 2.446
    routed_expert_hidden_size: PositiveInt | None = None
    latent_moe_use_norm: bool = False
    activation_situ_beta: PositiveFloat = 4.0
    activation_situ_linear_beta: PositiveFloat = 25.0

    @field_validator("quantization")
    @classmethod
    def _leave_out_latent_projections(cls, declared: Quantization) -> Quantization:
        """K3 stores them unquantized, though its `ignore` list does not say so."""
        return declared.model_copy(update={"left_out": (*declared.left_out, "routed_expert_*_proj")})

    @property
    def rotary_dim(self) -> int:
        return 0

    @property
    def has_output_gate(self) -> bool:
        return self.mla_use_output_gate

    def layers(self) -> list[LayerSpec]:
        kda = self.linear_attn_config
        recurrent = LayerSpec(
            kda.num_heads,
            kda.num_heads,
            kda.head_dim,
            kind=LayerKind.RECURRENT,
            conv_taps=kda.short_conv_kernel_size,
        )
        numbers = range(1, self.num_hidden_layers + 1)
        return [recurrent if number in kda.kda_layers else self._latent_layer() for number in numbers]

    def feed_forward(self, number: int) -> FeedForwardSpec:
        situ = Situ(self.activation_situ_beta, self.activation_situ_linear_beta)
        activation = situ if self.hidden_act == "situ" else SWIGLU
        if number < self.first_k_dense_replace or number % self.moe_layer_freq:
            return DenseSpec(self.intermediate_size, activation)
        groups = Groups(self.num_expert_group, self.topk_group)
        routing = corrected_sigmoid(
            self.num_experts_per_token, groups, self.routed_scaling_factor, renormalises=self.moe_renormalize
        )
        latent = None
        if width := self.routed_expert_hidden_size:
            latent = Latent(width) if self.latent_moe_use_norm else Latent(width, norm=None)
        return ExpertsSpec(
            self.num_experts,
            self.moe_intermediate_size,
            routing,
            activation,
            "block_sparse_moe",
            NUMBERED_PROJECTIONS,
            shared_width=self.moe_intermediate_size * self.num_shared_experts,
            latent=latent,
        )

    def misfits(self, facts: Facts) -> Iterator[str]:
        """Every rank mixes its whole stream, and no cache is involved. So any size and layout will do."""
        if not self.attn_res_block_size:
            yield "needs attention residuals, and this model has none"

    def configured(self, settings: Settings) -> Self:
        topology = os.environ.get(TOPOLOGY_VARIABLE)
        if not (topology and self.attn_res_block_size):
            return self
        if topology not in TOPOLOGIES:
            raise ConfigError(
                f"{TOPOLOGY_VARIABLE} is {topology!r}. Unset it, or set it to one of {', '.join(TOPOLOGIES)}."
                f"{did_you_mean(topology, TOPOLOGIES)}"
            )
        return self.model_copy(update={"attn_res_is_persistent": topology != "per_token"})

    def unserved(self) -> list[str]:
        features = super().unserved()
        if (block := self.attn_res_block_size) and self.num_hidden_layers > block * MAX_SNAPSHOTS:
            features.append(f"attention residuals over more than {MAX_SNAPSHOTS} blocks of layers")
        return features
