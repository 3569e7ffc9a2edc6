"""MiniMax-M3: a few dense layers, which it keeps on SDPA, then block-sparse ones."""

from fmha_serve.config.settings import Settings
from fmha_serve.core.case import LayerKind, LayerSpec
from fmha_serve.models.model_config import ModelConfig, Section
from fmha_serve.selector.rules import MINIMAX_M3_MSA


class SparseAttention(Section):
    sparse_attention_freq: tuple[bool, ...] = ()


class MiniMaxM3(ModelConfig):
    qk_norm = True
    required_page_size = 128  # a page is one block of its sparse attention
    missing_support = "sparse attention and mixture-of-experts layers"

    sparse_attention_config: SparseAttention = SparseAttention()
    layer_types: tuple[str, ...] = ()
    """What transformers saves in place of `sparse_attention_config`."""

    def layers(self) -> list[LayerSpec]:
        pattern = self.sparse_attention_config.sparse_attention_freq or [
            kind != "full_attention" for kind in self.layer_types
        ]
        return [
            self._gqa_layer(kind=LayerKind.SPARSE) if sparse else self._gqa_layer(pinned_library="sdpa")
            for sparse in self._per_layer("sparse_attention_freq", pattern)
        ]

    def traits(self, settings: Settings) -> frozenset[str]:
        sparse = settings.sparse_attention_config
        return frozenset({MINIMAX_M3_MSA} if sparse and sparse.implementation == "msa" else ())
