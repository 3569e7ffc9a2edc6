"""The nested blocks of the settings, under trtllm-serve's names."""

import re
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from fmha_serve.config.values import ANY_CASE, Block, KvDtype, Text
from fmha_serve.core.case import PAGE_SIZES, Dtype
from fmha_serve.core.errors import ConfigError

DEFAULT_LARGEST_GRAPH = 512
MAX_NGRAM_SIZE = 16


def _layer_ranges(text: str) -> list[range]:
    """Reads `0-2, 60`, the way in which the route table writes layers."""
    runs = [re.fullmatch(r"\s*(\d+)(?:\s*-\s*(\d+))?\s*", run) for run in text.split(",")]
    ranges = [range(int(run[1]), int(run[2] or run[1]) + 1) if run else range(0) for run in runs]
    if not all(ranges):
        raise ValueError(
            f"{text!r} does not name layers. Write a number, a range or a list: 3, 0-2 or '0,5-7'"
        )
    return ranges


class KvCacheConfig(Block):
    dtype: KvDtype = None
    layer_dtypes: dict[str, KvDtype] = Field(default_factory=dict)
    """Exceptions to `dtype`, by layer or range of layers."""

    tokens_per_block: int = 32
    free_gpu_memory_fraction: float = Field(default=0.9, gt=0, le=1)
    max_tokens: PositiveInt | None = None
    max_gpu_total_bytes: NonNegativeInt = 0
    """0 sets no limit."""

    enable_block_reuse: bool = True
    max_attention_window: tuple[PositiveInt, ...] = ()
    """The most keys that a query sees, for each layer. A shorter list repeats."""

    @field_validator("tokens_per_block")
    @classmethod
    def _is_a_page_size(cls, size: int) -> int:
        if size not in PAGE_SIZES:
            raise ValueError(f"expected one of {', '.join(map(str, PAGE_SIZES))}")
        return size

    @field_validator("layer_dtypes")
    @classmethod
    def _names_layers(cls, dtypes: dict[str, Dtype | None]) -> dict[str, Dtype | None]:
        for layers in dtypes:
            _layer_ranges(layers)
        return dtypes

    def dtypes_by_layer(self, num_layers: int) -> list[Dtype | None]:
        """What each layer asks for; None is `auto`. Where entries overlap, the later one wins."""
        dtypes = [self.dtype] * num_layers
        for text, dtype in self.layer_dtypes.items():
            for layers in _layer_ranges(text):
                if layers.stop > num_layers:
                    raise ConfigError(
                        f"kv_cache_config.layer_dtypes names layer {layers[-1]}, "
                        f"but the layers are 0-{num_layers - 1}."
                    )
                dtypes[layers.start : layers.stop] = [dtype] * len(layers)
        return dtypes


class CudaGraphConfig(Block):
    batch_sizes: tuple[PositiveInt, ...] = ()
    max_batch_size: NonNegativeInt = 0
    """0 leaves it unset."""

    @model_validator(mode="after")
    def _agrees_with_itself(self) -> Self:
        if self.batch_sizes and self.max_batch_size not in (0, max(self.batch_sizes)):
            raise ValueError(
                f"max_batch_size is {self.max_batch_size}, but the largest of batch_sizes is "
                f"{max(self.batch_sizes)}. Set only one of the two"
            )
        return self

    def sizes_up_to(self, limit: int) -> tuple[int, ...]:
        """The batch sizes to capture, in rising order, where no batch is larger than `limit`."""
        largest = min(limit, max(self.batch_sizes, default=self.max_batch_size or DEFAULT_LARGEST_GRAPH))
        sizes = self.batch_sizes or (1, 2, 4, *range(8, 128, 8), *range(128, largest, 64))
        return (*sorted({size for size in sizes if size < largest}), largest)


class CpConfig(Block):
    cp_type: Annotated[Literal["helix"], ANY_CASE] = "helix"
    tokens_per_block: PositiveInt | None = None
    """Helix deals out whole pages, so this only repeats the cache's page size."""


class SpeculativeConfig(Block):
    decoding_type: Annotated[Literal["eagle3", "eagle", "mtp", "ngram", "draft_target"], ANY_CASE]
    max_draft_len: PositiveInt = 1
    max_concurrency: PositiveInt | None = None
    """A step in which more requests decode goes without drafts."""

    speculative_model: Text | None = None
    eagle3_one_model: bool = True
    eagle3_layers_to_capture: tuple[Annotated[int, Field(ge=-1)], ...] = ()
    """The target's layers whose outputs Eagle3 reads, -1 being the embedding. It overrules the checkpoint."""

    max_matching_ngram_size: int = Field(default=2, ge=1, le=MAX_NGRAM_SIZE)

    @field_validator("speculative_model", mode="before")
    @classmethod
    def _may_be_a_path(cls, name: object) -> object:
        return str(name) if isinstance(name, Path) else name

    @property
    def idle_keys(self) -> list[str]:
        """Those that were set, but belong to another `decoding_type`."""
        applies = {
            "speculative_model": self.has_draft_model,
            "eagle3_one_model": self.is_eagle or self.decoding_type == "mtp",
            "eagle3_layers_to_capture": self.is_eagle,
            "max_matching_ngram_size": self.decoding_type == "ngram",
        }
        stated = self.model_dump(exclude_unset=True, exclude_none=True)
        return [key for key in stated if not applies.get(key, True)]

    @property
    def is_eagle(self) -> bool:
        """trtllm-serve takes `Eagle` as another name for `Eagle3`."""
        return self.decoding_type in ("eagle3", "eagle")

    @property
    def has_draft_model(self) -> bool:
        return self.decoding_type not in ("mtp", "ngram")

    @property
    def shares_cache(self) -> bool:
        """Whether the draft layers live in the target's KV cache manager."""
        return self.decoding_type != "draft_target" and self.eagle3_one_model

    @model_validator(mode="after")
    def _has_what_its_type_needs(self) -> Self:
        if self.decoding_type != "mtp" and "max_draft_len" not in self.model_fields_set:
            raise ValueError(f"decoding_type {self.decoding_type} needs max_draft_len")
        if self.has_draft_model and not self.speculative_model:
            raise ValueError(
                f"decoding_type {self.decoding_type} needs speculative_model, the draft checkpoint"
            )
        return self


class SparseAttentionConfig(Block):
    algorithm: Annotated[Literal["minimax_m3"], ANY_CASE]
    implementation: Annotated[Literal["triton", "msa"], ANY_CASE] = "triton"
    indexer_kv_dtype: Annotated[Literal["bf16", "fp8"], ANY_CASE] = "bf16"

    # Those that are set overrule the checkpoint.
    sparse_num_index_heads: PositiveInt | None = None
    sparse_index_dim: PositiveInt | None = None
    sparse_block_size: PositiveInt | None = None
    sparse_topk_blocks: PositiveInt | None = None
    sparse_init_blocks: NonNegativeInt | None = None
    sparse_local_blocks: PositiveInt | None = None
