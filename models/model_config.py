"""What the decoder needs from config.json, under the names that transformers gives it.

A family is a subclass that states what differs; `families.registry.read_model_config` picks it.
"""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from enum import StrEnum
from fnmatch import fnmatch
from typing import Any, ClassVar, Literal, Self, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from fmha_serve.config.settings import Settings
from fmha_serve.config.values import ModelDtype
from fmha_serve.core.case import LayerSpec
from fmha_serve.core.errors import ConfigError
from fmha_serve.models.feed_forward_spec import DenseSpec, FeedForwardSpec

SCALED_ROPE_TYPES = ("linear", "llama3", "yarn")
SERVED_ROPE_TYPES = ("default", *SCALED_ROPE_TYPES)

TEXT_MODEL_PREFIX = "language_model."
"""Starts the names of the text model's modules, where a checkpoint also holds an image encoder."""

LayerType = Literal["full_attention", "sliding_attention"]
T = TypeVar("T")


class Section(BaseModel):
    """A mapping in config.json. It holds many keys that are no concern of ours."""

    model_config = ConfigDict(frozen=True, extra="ignore")


class Rope(Section):
    """`rope_parameters`, or the older `rope_theta` and `rope_scaling`."""

    rope_type: str = "default"
    rope_theta: PositiveFloat = 10000.0
    factor: PositiveFloat = 1.0
    original_max_position_embeddings: PositiveInt

    partial_rotary_factor: float = Field(default=1.0, gt=0, le=1)
    """The share of a head that turns, in the families that heed it."""

    # llama3
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0

    # yarn
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    attention_factor: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None

    @model_validator(mode="before")
    @classmethod
    def _leaves_nothing_to_guess(cls, keys: dict[str, Any]) -> dict[str, Any]:
        if nested := [key for key, value in keys.items() if isinstance(value, dict)]:
            raise ValueError(f"this family has one RoPE for all layers, not one for {' and '.join(nested)}")
        if keys.get("rope_type") in SCALED_ROPE_TYPES and "factor" not in keys:
            raise ValueError(f"RoPE scaling of type {keys['rope_type']!r} needs a factor")
        return keys

    def yarn_gain(self, strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(self.factor, 1))


class WeightFormat(StrEnum):
    """The formats that are served. `matrix.Matrix` describes them."""

    PLAIN = "plain"
    FP8 = "fp8"
    MXFP8 = "mxfp8"
    MXFP4 = "mxfp4"
    NVFP4 = "nvfp4"


GROUP_SIZES: dict[str, int] = {WeightFormat.MXFP8: 32, WeightFormat.MXFP4: 32, WeightFormat.NVFP4: 16}
"""How many inputs share a scale."""


def of_first_expert(module: str) -> str:
    """The experts of a layer are one stack in one format, so the first speaks for all."""
    return re.sub(r"(?<=\.experts\.)\d+", "0", module)


class Quantization(Section):
    """What a checkpoint declares, in lower case: `fp8`, `nvfp4`, `awq`. None is not quantized."""

    weights: str | None = None
    by_module: dict[str, str] = Field(default_factory=dict)
    """In place of `weights`, where a checkpoint mixes formats."""

    kv_cache: str | None = None
    has_blocks: bool = False
    """FP8 weights have a scale for each block of 128 x 128."""

    left_out: tuple[str, ...] = ()
    """The modules that stay unquantized: names or parts of them, globs, or `re:` and a regular expression."""

    @property
    def formats(self) -> set[str]:
        return {self.weights} if self.weights else set(self.by_module.values())

    @property
    def block(self) -> int:
        """How many inputs of a matrix share a scale, at most. No split over ranks may part them."""
        return 128 if self.has_blocks else max((GROUP_SIZES.get(each, 1) for each in self.formats), default=1)

    def format_of(self, module: str) -> WeightFormat:
        declared = self.weights or self.by_module.get(of_first_expert(module))
        return WeightFormat(declared) if declared and not self._leaves_out(module) else WeightFormat.PLAIN

    def _leaves_out(self, module: str) -> bool:
        try:
            return any(
                re.match(pattern[3:], name)
                if pattern.startswith("re:")
                else fnmatch(f".{name}.", f"*.{pattern}.*")
                for pattern in self.left_out
                for name in (module, TEXT_MODEL_PREFIX + module)
            )
        except re.error as error:
            raise ConfigError(
                f"quantization_config leaves out {error.pattern!r}, which is no regular expression: {error}."
            ) from error


class ModelConfig(Section):
    """A dense decoder with grouped-query attention, RMS norms and a SwiGLU MLP.

    Where no tensor's shape would show a wrong value, a key is required or has transformers' default.
    """

    qk_norm: ClassVar[bool] = False
    """Each query and key head is normed before RoPE."""

    norm_offset: ClassVar[float] = 0.0
    """Every norm multiplies by this plus its stored weight."""

    activations: ClassVar[tuple[str, ...]] = ("silu",)
    """The values of `hidden_act` that stand for what `feed_forward` describes."""

    required_page_size: ClassVar[int | None] = None
    missing_support: ClassVar[str | None] = None
    """What the engine lacks to serve the family, which `check` describes all the same."""

    architecture: str
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt
    head_dim: PositiveInt
    hidden_act: str = "silu"
    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    is_causal: bool = True
    max_position_embeddings: PositiveInt
    rope: Rope = Field(validation_alias="rope_parameters")
    dtype: ModelDtype = None
    """What the weights are stored in. `Deployment.dtype` is what the model computes in."""

    eos_token_ids: frozenset[int] = frozenset()
    """From config.json and generation_config.json together."""

    quantization: Quantization = Quantization()

    @model_validator(mode="before")
    @classmethod
    def _fill_implied_sizes(cls, keys: dict[str, Any]) -> dict[str, Any]:
        implied: dict[str, Any] = {}
        with suppress(ValidationError):  # the fields themselves report it
            sizes = keys.get("hidden_size"), keys.get("num_attention_heads")
            hidden, heads = map(TypeAdapter(PositiveInt).validate_python, sizes)
            implied["num_key_value_heads"] = heads
            if cls.model_fields["head_dim"].is_required():
                implied["head_dim"] = hidden // heads
        return implied | keys

    @model_validator(mode="after")
    def _heads_are_well_formed(self) -> Self:
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError(
                f"num_attention_heads ({self.num_attention_heads}) is not a multiple of "
                f"num_key_value_heads ({self.num_key_value_heads})"
            )
        if self.head_dim % 2:
            raise ValueError(f"the head size ({self.head_dim}) is odd, and RoPE turns channels in pairs")
        if self.rotary_dim % 2:
            raise ValueError(f"RoPE turns channels in pairs, so it cannot turn {self.rotary_dim} of them")
        return self

    @property
    def qkv_bias(self) -> bool:
        return self.attention_bias

    @property
    def output_bias(self) -> bool:
        """Whether attention's output projection has a bias."""
        return self.attention_bias

    @property
    def rotary_dim(self) -> int:
        """How many channels RoPE turns, the first of a head. It may be 0."""
        return self.head_dim

    @property
    def context_length(self) -> int:
        # Turning YaRN on stretches the context, and model cards leave max_position_embeddings as it was.
        stretched = self.rope.factor * self.rope.original_max_position_embeddings
        return max(self.max_position_embeddings, int(stretched) if self.rope.rope_type == "yarn" else 0)

    def layers(self) -> list[LayerSpec]:
        """The attention layers with all of their heads, before they are split over ranks."""
        return [self._gqa_layer()] * self.num_hidden_layers

    def feed_forward(self, number: int) -> FeedForwardSpec:
        """The second half of the layer of that number."""
        return DenseSpec(self.intermediate_size, has_bias=self.mlp_bias)

    def mtp_layers(self) -> list[LayerSpec]:
        """The checkpoint's own draft layers."""
        return []

    def configured(self, settings: Settings) -> Self:
        """This model as the settings change it."""
        return self

    def traits(self, settings: Settings) -> frozenset[str]:
        """The facts about this model that the selector's rules depend on."""
        if settings.sparse_attention_config:
            raise ConfigError(
                f"sparse_attention_config is for MiniMax-M3, not for {self.architecture}. Remove it."
            )
        return frozenset()

    def unserved(self) -> list[str]:
        """What in this checkpoint the engine cannot run."""
        features = []
        if self.missing_support:
            features.append(f"{self.architecture} ({self.missing_support})")
        elif self.hidden_act not in self.activations:
            features.append(f"the activation {self.hidden_act!r}")
        if not self.is_causal:
            features.append("attention that is not causal")
        if self.rope.rope_type not in SERVED_ROPE_TYPES:
            features.append(f"RoPE scaling of type {self.rope.rope_type!r}")
        if formats := sorted(self.quantization.formats - set(WeightFormat)):
            features.append(f"quantized weights ({', '.join(formats)})")
        return features

    def _gqa_layer(self, **differences: Any) -> LayerSpec:
        return LayerSpec(self.num_attention_heads, self.num_key_value_heads, self.head_dim, **differences)

    def _windowed_layers(
        self, layer_types: Sequence[LayerType], window: int | None, **differences: Any
    ) -> list[LayerSpec]:
        return [
            self._gqa_layer(window=window if kind == "sliding_attention" else None, **differences)
            for kind in self._per_layer("layer_types", layer_types)
        ]

    def _per_layer(self, name: str, values: Sequence[T]) -> Sequence[T]:
        """A list with one entry a layer. It may be longer, since model_kwargs can cut a model short."""
        if len(values) < self.num_hidden_layers:
            raise ConfigError(
                f"config.json has {self.num_hidden_layers} layers, but its {name} covers only {len(values)}."
            )
        return values[: self.num_hidden_layers]
