"""MiniMax-M3's text model: a few dense layers, then block-sparse ones with experts."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from fmha_serve.backends import msa
from fmha_serve.backends.family_kernels import FamilyKernels
from fmha_serve.config.settings import Settings
from fmha_serve.config.tree import merged
from fmha_serve.core.case import AttentionCase, BlockSparsity, Dtype, LayerKind, LayerSpec, Phase
from fmha_serve.core.errors import ConfigError
from fmha_serve.models.families.targets import Facts, Target, TargetFamily
from fmha_serve.models.feed_forward_spec import (
    NUMBERED_PROJECTIONS,
    ClampedSwiGlu,
    DenseSpec,
    ExpertsSpec,
    FeedForwardSpec,
    Routing,
)
from fmha_serve.models.model_config import Rope, Section
from fmha_serve.selector.rules import HYBRID_CACHE, MINIMAX_M3_MSA

KERNELS = FamilyKernels(msa.KERNELS.namespace, "fmha_serve.models.fused.minimax_m3", ("write_with_index",))

_SAVED_NAMES = {
    "index_n_heads": "sparse_num_index_heads",
    "index_head_dim": "sparse_index_dim",
    "index_block_size": "sparse_block_size",
    "index_topk_blocks": "sparse_topk_blocks",
    "index_local_blocks": "sparse_local_block",
}


class SparseAttention(Section):
    """Under the names of the settings' block, which may overrule it."""

    sparse_attention_freq: tuple[bool, ...] = ()
    sparse_num_index_heads: PositiveInt = 4
    sparse_index_dim: PositiveInt = 128
    sparse_block_size: PositiveInt = 128
    sparse_topk_blocks: PositiveInt = 16
    sparse_init_blocks: NonNegativeInt = Field(default=0, validation_alias="sparse_init_block")
    sparse_local_blocks: PositiveInt = Field(default=1, validation_alias="sparse_local_block")
    sparse_score_type: Literal["max"] = "max"
    sparse_disable_index_value: tuple[bool, ...] = ()
    indexer_kv_dtype: Literal["bf16", "fp8"] = "bf16"


class MiniMaxM3Rope(Rope):
    rope_theta: PositiveFloat = 5e6


class MiniMaxM3(TargetFamily):
    target = Target(
        "minimax_m3",
        "caches a small step's keys, values and index keys in one launch",
        (msa.KERNELS, KERNELS),
        {LayerKind.SPARSE: "fused.minimax_m3:OneWriteSparseAttention"},
    )

    qk_norm = True
    norm_offset = 1.0
    activations = ("swigluoai", "silu")  # transformers saves the first as the second
    required_page_size = 128  # a page is one block of its sparse attention

    head_dim: PositiveInt = 128
    rope: MiniMaxM3Rope = Field(validation_alias="rope_parameters")
    sparse_attention_config: SparseAttention = SparseAttention()
    moe_layer_freq: tuple[bool, ...] | None = None
    dense_intermediate_size: PositiveInt = 12288
    shared_intermediate_size: PositiveInt = 3072
    n_shared_experts: NonNegativeInt = 1
    num_local_experts: PositiveInt = 128
    num_experts_per_tok: PositiveInt = 4
    routed_scaling_factor: PositiveFloat = 2.0
    swiglu_alpha: PositiveFloat = 1.702
    swiglu_limit: PositiveFloat = 7.0

    # Switches that every published checkpoint sets one way.
    use_gemma_norm: Literal[True] = True
    use_qk_norm: Literal[True] = True
    qk_norm_type: Literal["per_head"] = "per_head"
    attention_output_gate: Literal[False] = False
    scoring_func: Literal["sigmoid"] = "sigmoid"
    use_routing_bias: Literal[True] = True

    @model_validator(mode="before")
    @classmethod
    def _read_what_transformers_saves(cls, keys: dict[str, Any]) -> dict[str, Any]:
        sparse = {ours: keys[saved] for saved, ours in _SAVED_NAMES.items() if saved in keys}
        implied: dict[str, Any] = {"sparse_attention_config": sparse}
        if isinstance(kinds := keys.get("layer_types"), list | tuple):
            sparse["sparse_attention_freq"] = [kind != "full_attention" for kind in kinds]
        if isinstance(kinds := keys.get("mlp_layer_types"), list | tuple):
            implied["moe_layer_freq"] = [kind != "dense" for kind in kinds]
        return merged(implied, keys)

    @property
    def rotary_dim(self) -> int:
        return int(self.head_dim * self.rope.partial_rotary_factor)

    def layers(self) -> list[LayerSpec]:
        pattern = self._per_layer("sparse_attention_freq", self.sparse_attention_config.sparse_attention_freq)
        dense = self._gqa_layer(pinned_library="sdpa")
        sparse = self._gqa_layer(kind=LayerKind.SPARSE, sparsity=self._sparsity()) if any(pattern) else dense
        return [sparse if is_sparse else dense for is_sparse in pattern]

    def feed_forward(self, number: int) -> FeedForwardSpec:
        activation = ClampedSwiGlu(self.swiglu_limit, self.swiglu_alpha)
        if self.moe_layer_freq and not self._per_layer("moe_layer_freq", self.moe_layer_freq)[number]:
            return DenseSpec(self.dense_intermediate_size, activation)
        top_k, scale = self.num_experts_per_tok, self.routed_scaling_factor
        return ExpertsSpec(
            self.num_local_experts,
            self.intermediate_size,
            Routing(top_k, "sigmoid", scale=scale, correction="e_score_correction_bias", in_fp32=True),
            activation,
            "block_sparse_moe",
            NUMBERED_PROJECTIONS,
            shared_width=self.n_shared_experts * self.shared_intermediate_size,
        )

    def misfits(self, facts: Facts) -> Iterator[str]:
        """Any size and layout will do, if the sparse kernels take its layers."""
        sparse = next((layer for layer in self.layers() if layer.sparsity), None)
        if sparse is None:
            yield "needs sparse layers, and this model has none"
        elif not any(KERNELS.missing_on(facts.device)):
            layer = replace(facts.mapping.layer(sparse), dtype=facts.dtype)
            case = AttentionCase(layer, Phase.DECODE, msa.BLOCK_SIZE, facts.dtype, facts.device)
            yield from map(str, msa.MsaDecode().refusals(case))

    def configured(self, settings: Settings) -> Self:
        if settings.sparse_attention_config is None:
            return self
        stated = settings.sparse_attention_config.model_dump(
            include=set(SparseAttention.model_fields), exclude_none=True
        )
        sparse = self.sparse_attention_config.model_copy(update=stated)
        return self.model_copy(update={"sparse_attention_config": sparse})

    def traits(self, settings: Settings) -> frozenset[str]:
        sparse = settings.sparse_attention_config
        uses_msa = sparse is not None and sparse.implementation == "msa"
        return frozenset({HYBRID_CACHE, MINIMAX_M3_MSA} if uses_msa else {HYBRID_CACHE})

    def unserved(self) -> list[str]:
        sparse = self.sparse_attention_config
        pairs = zip(sparse.sparse_attention_freq, sparse.sparse_disable_index_value, strict=False)
        has_index_values = any(is_sparse and not is_disabled for is_sparse, is_disabled in pairs)
        return [*super().unserved(), *["values in the index of sparse attention"] * has_index_values]

    def _sparsity(self) -> BlockSparsity:
        sparse = self.sparse_attention_config
        if faults := [f"sparse_attention_config.{fault}" for fault in self._sparsity_faults(sparse)]:
            raise ConfigError("\n".join(faults))
        return BlockSparsity(
            sparse.sparse_index_dim,
            sparse.sparse_block_size,
            sparse.sparse_topk_blocks,
            sparse.sparse_init_blocks,
            sparse.sparse_local_blocks,
            Dtype.FP8 if sparse.indexer_kv_dtype == "fp8" else None,
        )

    def _sparsity_faults(self, sparse: SparseAttention) -> Iterator[str]:
        heads, dim, top = sparse.sparse_num_index_heads, sparse.sparse_index_dim, sparse.sparse_topk_blocks
        if heads != self.num_key_value_heads:
            yield f"sparse_num_index_heads is {heads}. Set it to {self.num_key_value_heads}, one a KV head."
        if dim % 2 or dim < self.rotary_dim:
            yield f"sparse_index_dim is {dim}. It must be even, and hold RoPE's {self.rotary_dim} channels."
        if top < (forced := sparse.sparse_init_blocks + sparse.sparse_local_blocks):
            yield f"sparse_topk_blocks is {top}. It must hold the {forced} initial and local blocks."
