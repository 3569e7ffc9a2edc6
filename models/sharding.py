"""Where a model's matrices may be cut, and what a mapping cannot split. `check` loads it without torch."""

from collections.abc import Iterator

from fmha_serve.core.mapping import Mapping
from fmha_serve.models.families.adapted import Adapted
from fmha_serve.models.feed_forward_spec import DenseSpec
from fmha_serve.models.model_config import ModelConfig

VECTOR = 8
"""Kernels load this many 16-bit channels at once. They load twice as many of a quantized matrix."""


def column_unit(model: ModelConfig) -> int:
    """An intermediate width is shared out in runs of this many, so that ranks may differ by one run."""
    quantization = model.quantization
    return max(quantization.block, 2 * VECTOR) if quantization.formats else VECTOR


def unsplittable(model: ModelConfig, mapping: Mapping) -> list[str]:
    """What the engine cannot run in this layout. Raises `ConfigError` if the heads do not split."""
    if mapping.world_size == 1:
        return []
    if isinstance(model, Adapted):
        return [f"{model.architecture} on {mapping.world_size} ranks (the transformers adapter takes one)"]
    last = mapping.at(mapping.world_size - 1)  # no rank has a smaller share of anything
    faults = [*_too_few(model, last), *_cut_blocks(model, last)]
    return [f"the layout {mapping.name} with {fault}" for fault in dict.fromkeys(faults)]


def _too_few(model: ModelConfig, last: Mapping) -> Iterator[str]:
    unit, count = column_unit(model), model.num_hidden_layers
    runs = f"a rank takes whole runs of {unit} columns"
    if not last.layers(count):
        yield f"{count} layers (pipeline_parallel_size must be at most that)"
    for spec in map(model.feed_forward, range(count)):
        if isinstance(spec, DenseSpec):
            dense = [spec.width]
        else:
            dense = [spec.shared_width, spec.latent.width if spec.latent else 0]
            if not last.experts(spec.num_experts):
                yield f"{spec.num_experts} experts (moe_expert_parallel_size must be at most that)"
            if not last.expert_columns(spec.width, unit):
                fix = f"moe_tensor_parallel_size must be at most {-(-spec.width // unit)}"
                yield f"experts {spec.width} wide ({runs}, so {fix})"
        for width in dense:
            if width and not last.columns(width, unit):
                yield f"an MLP {width} wide ({runs}, so use fewer ranks or --enable_attention_dp)"


def _cut_blocks(model: ModelConfig, last: Mapping) -> Iterator[str]:
    block = model.quantization.block
    for spec in dict.fromkeys(model.layers()):
        last.layer(spec)
        inputs = last.merged_heads(spec) * spec.output_dim
        if not inputs.is_whole and len(inputs) % block:
            yield (
                f"quantized o_proj weights (a rank's {len(inputs)} inputs would cut a block of {block}, "
                "so use fewer ranks or --enable_attention_dp)"
            )
