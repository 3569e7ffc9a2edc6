"""Which layers one rank caches, in what format and on what pages. It imports no torch."""

from dataclasses import replace
from itertools import cycle

from fmha_serve.config.settings import Settings
from fmha_serve.core.case import Dtype, LayerKind, LayerSpec, Role
from fmha_serve.core.device import Device
from fmha_serve.core.errors import ConfigError, SetupError
from fmha_serve.core.mapping import Mapping
from fmha_serve.core.routes import format_layers
from fmha_serve.engine.speculation.draft_plan import mtp_layers
from fmha_serve.kvcache.manager import CachedLayer, KVCacheManager, Resolver
from fmha_serve.models.model_config import ModelConfig


def plan_caches(
    settings: Settings,
    model: ModelConfig,
    draft: ModelConfig | None,
    dtype: Dtype,
    mapping: Mapping,
    device: Device,
    resolver: Resolver,
) -> list[KVCacheManager]:
    """The target's manager, then the draft's if it has its own. One error and one fix cover both."""
    layers = _cached_layers(settings, model, draft, dtype, mapping)
    speculation = settings.speculative_config
    page_size, draft_len = _page_size(settings, model), speculation.max_draft_len if speculation else 0
    try:
        # Both caches follow one chain, so a fix has to be found for all layers at once.
        whole = KVCacheManager(layers, page_size, device, resolver, draft_len, mapping.cp)
    except SetupError as error:
        if "TLLM_FMHA_LIBS" not in settings.env_overrides:
            raise
        where = "env_overrides sets TLLM_FMHA_LIBS and wins over the shell, so change it there."
        raise SetupError([*error.faults, where]) from None
    if not speculation or speculation.shares_cache or layers[-1].spec.role is Role.TARGET:
        return [whole]
    return [whole.only(role) for role in Role]


def _cached_layers(
    settings: Settings, model: ModelConfig, draft: ModelConfig | None, dtype: Dtype, mapping: Mapping
) -> list[CachedLayer]:
    """One rank's share of the target's layers and then of the draft's, which are numbered on from them."""
    drafting = draft.layers() if draft else mtp_layers(settings, model)
    specs = [*model.layers(), *(replace(spec, role=Role.DRAFT) for spec in drafting)]
    specs = _with_windows(settings, model, specs)
    if recurrent := [index for index, spec in enumerate(specs) if spec.kind is LayerKind.RECURRENT]:
        _refuse_what_states_cannot_do(settings, recurrent)
    kv_dtypes = settings.kv_cache_config.dtypes_by_layer(len(specs))
    return [
        CachedLayer(
            index,
            replace(mapping.layer(spec), dtype=dtype),
            dtype if index in recurrent else asked or _declared_kv(model) or dtype,
        )
        for index, (spec, asked) in enumerate(zip(specs, kv_dtypes, strict=True))
    ]


def _with_windows(settings: Settings, model: ModelConfig, specs: list[LayerSpec]) -> list[LayerSpec]:
    """Applies `max_attention_window`. A draft's layers take its largest entry."""
    key, asked = "kv_cache_config.max_attention_window", settings.kv_cache_config.max_attention_window
    if not asked:
        return specs
    if len(asked) > model.num_hidden_layers:
        raise ConfigError(
            f"{key} has {len(asked)} entries, but the model has {model.num_hidden_layers} layers. Shorten it."
        )
    context = settings.max_seq_len or model.context_length
    limits = [
        limit if spec.role is Role.TARGET else max(asked)
        for spec, limit in zip(specs, cycle(asked), strict=False)
    ]
    narrowed = [
        index for index, spec in enumerate(specs) if limits[index] < min(spec.window or context, context)
    ]
    if refused := [index for index in narrowed if specs[index].kind is not LayerKind.GQA]:
        kinds = " and ".join(dict.fromkeys(specs[index].kind for index in refused))
        raise ConfigError(
            f"{key} gives a window to the {kinds} layers {format_layers(refused)}, but only gqa layers take "
            f"one. Remove the key, or give those layers {context} or more."
        )
    return [replace(spec, window=limits[at]) if at in narrowed else spec for at, spec in enumerate(specs)]


def _refuse_what_states_cannot_do(settings: Settings, layers: list[int]) -> None:
    why = f"layers {format_layers(layers)} are recurrent, and keep only a sequence's latest state"
    config = settings.kv_cache_config
    if config.enable_block_reuse and "enable_block_reuse" in config.model_fields_set:
        raise ConfigError(
            f"kv_cache_config.enable_block_reuse is true, but no prefix can be reused: {why}. "
            "Remove the key, or set it to false."
        )
    if settings.speculative_config:
        raise ConfigError(f"speculative_config is set, but no draft could be taken back: {why}. Remove it.")


def _declared_kv(model: ModelConfig) -> Dtype | None:
    declared = model.quantization.kv_cache
    if declared not in (None, Dtype.FP8, Dtype.NVFP4):
        raise ConfigError(
            f"The checkpoint declares a KV cache in {declared}, which fmha-serve does not have. "
            "Choose one with --kv_cache_dtype bf16, fp16, fp8 or nvfp4."
        )
    return Dtype(declared) if declared else None


def _page_size(settings: Settings, model: ModelConfig) -> int:
    asked, required = settings.kv_cache_config.tokens_per_block, model.required_page_size
    if required not in (None, asked) and "tokens_per_block" in settings.kv_cache_config.model_fields_set:
        raise ConfigError(
            f"kv_cache_config.tokens_per_block is {asked}, but {model.architecture} needs pages of "
            f"{required} tokens. Remove the key, or set it to {required}."
        )
    if settings.cp_config.tokens_per_block not in (None, required or asked):
        raise ConfigError(
            f"cp_config.tokens_per_block is {settings.cp_config.tokens_per_block}, but pages hold "
            f"{required or asked} tokens. Remove it, or set kv_cache_config.tokens_per_block to match."
        )
    return required or asked
