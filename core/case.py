"""What an attention layer needs, and the cases that a deployment can reach with it."""

from dataclasses import dataclass
from enum import StrEnum

from fmha_serve.core.device import Device

PAGE_SIZES = (16, 32, 64, 128)


class Dtype(StrEnum):
    """The format of cached keys and values. Activations use the first three."""

    BF16 = "bf16"
    FP16 = "fp16"
    FP32 = "fp32"
    FP8 = "fp8"
    NVFP4 = "nvfp4"
    FP8_NVFP4 = "fp8_nvfp4"  # FP8 keys and NVFP4 values: keys are where NVFP4 loses accuracy

    @property
    def of_keys(self) -> "Dtype":
        return Dtype.FP8 if self is Dtype.FP8_NVFP4 else self

    @property
    def of_values(self) -> "Dtype":
        return Dtype.NVFP4 if self is Dtype.FP8_NVFP4 else self

    @property
    def is_quantized(self) -> bool:
        return self.of_keys in (Dtype.FP8, Dtype.NVFP4)


class ScaleOrder(StrEnum):
    """Where the NVFP4 scale of token t, block s of S, lies in a value page. Keys are always linear."""

    LINEAR = "linear"  # t * S + s
    INTERLEAVED = "interleaved"  # (t // 4) * 4 * S + 4 * s + t % 4


class Phase(StrEnum):
    PREFILL = "prefill"
    DECODE = "decode"
    VERIFY = "verify"


class LayerKind(StrEnum):
    GQA = "gqa"
    MLA = "mla"
    SPARSE = "sparse"
    RECURRENT = "recurrent"


class Role(StrEnum):
    TARGET = "target"
    DRAFT = "draft"


@dataclass(frozen=True)
class BlockSparsity:
    """For each query token and KV head, an index head picks the blocks of keys that are attended to."""

    index_dim: int
    block_size: int
    top_blocks: int
    """How many it picks, counting the initial and local ones that it always does."""

    initial_blocks: int = 0
    local_blocks: int = 1
    index_dtype: Dtype | None = None
    """The format of the cached index keys. None means that of the queries."""


@dataclass(frozen=True)
class LatentHeads:
    """What a cached latent expands to. The rest of `LayerSpec.head_dim` is the key's rotary part."""

    latent_dim: int
    key_dim: int
    """Without the rotary part."""

    value_dim: int


@dataclass(frozen=True)
class LayerSpec:
    """One attention layer as one rank sees it. Layers that are equal share their routes."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    """The width of a cached key. For MLA, the latent with its rotary part."""

    dtype: Dtype = Dtype.BF16
    """The format of queries and outputs."""

    kind: LayerKind = LayerKind.GQA
    role: Role = Role.TARGET
    window: int | None = None
    """How many keys a query sees, its own included. None means all of them."""

    has_sinks: bool = False
    pinned_library: str | None = None
    """Set where the model itself keeps the layer on one library, on the GPUs that the rules name."""

    scale: float | None = None
    """What logits are multiplied by, if that is not the inverse root of `head_dim`."""

    soft_cap: float | None = None
    """Scaled logits become `soft_cap * tanh(logit / soft_cap)`."""

    sparsity: BlockSparsity | None = None
    latent: LatentHeads | None = None
    conv_taps: int = 0
    """The length of the convolution ahead of a recurrent layer's queries, keys and values."""

    @property
    def group_size(self) -> int:
        return self.num_heads // self.num_kv_heads

    @property
    def output_dim(self) -> int:
        """The width of a head's result."""
        return self.latent.value_dim if self.latent else self.head_dim

    @property
    def window_left(self) -> int:
        """The window as FlashInfer counts it: the keys before a query's own, or -1 for all."""
        return self.window - 1 if self.window else -1

    @property
    def softmax_scale(self) -> float:
        return self.scale or float(self.head_dim**-0.5)


@dataclass(frozen=True)
class AttentionCase:
    """Everything that decides which library can serve an attention call."""

    layer: LayerSpec
    phase: Phase
    page_size: int
    kv_dtype: Dtype
    device: Device
    query_len: int = 1
    """Query tokens per request: 1 + the draft length in verify. Prefill takes any number."""

    context_ranks: int = 1
    """Under Helix, the ranks that each hold a part of every request's pages."""

    def __str__(self) -> str:
        return f"{self.phase}, page size {self.page_size}, {self.kv_dtype} KV cache, {self.device}"
