"""The libraries for MiniMax-M3's block-sparse layers. Their queries are `query.SparseQuery`."""

from collections.abc import Iterator

from fmha_serve.backends.family_kernels import FamilyKernels
from fmha_serve.backends.library import FmhaLibrary, Kernel, Refusal
from fmha_serve.backends.sdpa import Sdpa
from fmha_serve.core.batch import BatchLimits
from fmha_serve.core.case import AttentionCase, Dtype, LayerKind, Phase

BLOCK_SIZE = INDEX_DIM = 128
MAX_GROUP = 16
MAX_TOP_BLOCKS = 32

KERNELS = FamilyKernels("fmha_minimax_m3", "fmha_serve.backends.msa.ops", ("pick_blocks", "attend_to_picks"))


class _SparseLibrary(FmhaLibrary):
    kind = LayerKind.SPARSE
    gives_statistics = caps_logits = False

    def refusals(self, case: AttentionCase) -> Iterator[Refusal]:
        yield from super().refusals(case)
        if not (sparsity := case.layer.sparsity):
            return
        if case.layer.window:
            yield Refusal("takes no window on a sparse layer", "leave out max_attention_window")
        if case.layer.has_sinks:
            yield Refusal("takes no sinks on a sparse layer")
        if not 0 < sparsity.local_blocks <= sparsity.top_blocks - sparsity.initial_blocks:
            yield Refusal(
                f"needs a local block, and room for {sparsity.initial_blocks} initial and "
                f"{sparsity.local_blocks} local ones among the top {sparsity.top_blocks}",
                "raise sparse_attention_config.sparse_topk_blocks",
            )


class SparseSdpa(_SparseLibrary, Sdpa):
    def build(self, case: AttentionCase, limits: BatchLimits) -> Kernel:
        from fmha_serve.backends.msa.sdpa import SparseSdpaKernel

        return SparseSdpaKernel(case)


class _Msa(_SparseLibrary):
    """Our Triton kernels. A block is a page."""

    package = "triton"
    sms = KERNELS.sms
    page_sizes = (BLOCK_SIZE,)
    head_dims = (128,)
    quantized_dtypes = (Dtype.FP8, Dtype.NVFP4, Dtype.FP8_NVFP4)
    pads_steps = True

    def refusals(self, case: AttentionCase) -> Iterator[Refusal]:
        yield from super().refusals(case)
        layer = case.layer
        if not (sparsity := layer.sparsity):
            return
        if sparsity.block_size != BLOCK_SIZE:
            yield Refusal(f"takes blocks of {BLOCK_SIZE} keys, not {sparsity.block_size}")
        if sparsity.index_dim != INDEX_DIM:
            yield Refusal(f"takes index heads of size {INDEX_DIM}, not {sparsity.index_dim}")
        if sparsity.index_dtype not in (None, layer.dtype, Dtype.FP8):
            yield Refusal(
                f"reads {layer.dtype} or fp8 index keys here, not {sparsity.index_dtype}",
                "leave out sparse_attention_config.indexer_kv_dtype",
            )
        if sparsity.top_blocks > MAX_TOP_BLOCKS:
            yield Refusal(f"picks at most {MAX_TOP_BLOCKS} blocks, not {sparsity.top_blocks}")
        if layer.group_size > MAX_GROUP:
            yield Refusal(f"takes at most {MAX_GROUP} query heads for each KV head, not {layer.group_size}")

    def build(self, case: AttentionCase, limits: BatchLimits) -> Kernel:
        KERNELS.load()
        from fmha_serve.backends.msa.decode import SparseDecodeKernel
        from fmha_serve.backends.msa.prefill import SparsePrefillKernel

        return (SparsePrefillKernel if case.phase is Phase.PREFILL else SparseDecodeKernel)(case, limits)


class MsaPrefill(_Msa):
    name = "msa_prefill"
    phases = (Phase.PREFILL,)


class MsaDecode(_Msa):
    name = "msa_decode"
    phases = (Phase.DECODE, Phase.VERIFY)


class SparseNative(_Msa):
    """The same kernels, so that an exact list with `native` or `fallback` serves the whole model."""

    name = "native"


LIBRARIES: tuple[type[FmhaLibrary], ...] = (MsaPrefill, MsaDecode, SparseNative, SparseSdpa)
