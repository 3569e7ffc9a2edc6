"""What `speculative_config` asks for, and whether its draft checkpoint suits the target. No torch."""

from collections.abc import Iterator

from fmha_serve.config.settings import Settings
from fmha_serve.core.case import LayerSpec
from fmha_serve.core.errors import ConfigError
from fmha_serve.models.families.llama import Eagle3
from fmha_serve.models.families.registry import read_model_config
from fmha_serve.models.model_config import ModelConfig

MAX_VOCABULARY_PADDING = 1024
"""Models that share a tokenizer may round its size up differently."""


def read_draft_config(settings: Settings) -> ModelConfig | None:
    speculation = settings.speculative_config
    if speculation is None or not speculation.has_draft_model:
        return None
    try:
        return read_model_config(str(speculation.speculative_model))
    except ConfigError as error:
        raise ConfigError(f"speculative_config.speculative_model: {error}") from error


def mtp_layers(settings: Settings, model: ModelConfig) -> list[LayerSpec]:
    """The target's own draft layers, if they are asked for."""
    if not settings.speculative_config or settings.speculative_config.decoding_type != "mtp":
        return []
    if not model.mtp_layers():
        raise ConfigError(
            f"speculative_config asks for MTP, but this {model.architecture} checkpoint has no MTP layer. "
            "Choose another decoding_type."
        )
    return model.mtp_layers()


def unserved_speculation(settings: Settings, model: ModelConfig, draft: ModelConfig | None) -> Iterator[str]:
    speculation = settings.speculative_config
    assert speculation is not None
    limits = {
        "max_num_tokens": settings.max_num_tokens,
        "max_seq_len": settings.max_seq_len or model.context_length,
    }
    for key, limit in limits.items():
        if (length := speculation.max_draft_len) >= limit:
            yield f"drafts of {length} tokens ({key}, {limit}, must be above max_draft_len)"
    if draft is None:
        return
    if speculation.is_eagle != isinstance(draft, Eagle3):
        fitting = "Draft_Target" if speculation.is_eagle else "Eagle3"
        yield f"a {draft.architecture} as this kind of drafter (its decoding_type is {fitting})"
        return
    if abs(draft.vocab_size - model.vocab_size) > MAX_VOCABULARY_PADDING:
        yield f"a draft model with another vocabulary ({draft.vocab_size} tokens, not {model.vocab_size})"
    if isinstance(draft, Eagle3):
        yield from _eagle_faults(draft, model, speculation.eagle3_layers_to_capture)
    features = draft.unserved_as_drafter() if isinstance(draft, Eagle3) else draft.unserved()
    yield from (f"a draft model with {feature}" for feature in features)


def _eagle_faults(draft: Eagle3, model: ModelConfig, producers: tuple[int, ...]) -> Iterator[str]:
    if draft.num_hidden_layers != 1:
        yield f"an Eagle3 drafter of {draft.num_hidden_layers} layers (it must have one)"
    if draft.hidden_size != model.hidden_size:
        yield f"another model's Eagle3 drafter (hidden size {draft.hidden_size}, not {model.hidden_size})"
    taps = draft.taps(model.num_hidden_layers, producers)
    if not all(0 <= tap <= model.num_hidden_layers for tap in taps):
        yield (
            f"an Eagle3 drafter that reads the outputs of layers {[tap - 1 for tap in taps]} from a model "
            f"of {model.num_hidden_layers} (name others with speculative_config.eagle3_layers_to_capture)"
        )
