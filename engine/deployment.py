"""Turns settings into a deployment whose every attention call has a route. `check` and the engine share it.

Nothing here reads a weight or allocates a page, and only detecting the device imports torch.
"""

import logging
import os
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from fmha_serve.config.settings import Settings
from fmha_serve.core.batch import BatchLimits
from fmha_serve.core.case import Dtype
from fmha_serve.core.device import CPU, Device, detect_device
from fmha_serve.core.errors import ConfigError
from fmha_serve.core.mapping import Mapping
from fmha_serve.core.routes import Routes
from fmha_serve.engine.cache_plan import plan_caches
from fmha_serve.engine.modeling import Modeling, choose_modeling
from fmha_serve.engine.parallel.stage import stage_cache
from fmha_serve.engine.speculation.draft_plan import read_draft_config, unserved_speculation
from fmha_serve.kvcache.manager import KVCacheManager
from fmha_serve.models.families.registry import read_model_config
from fmha_serve.models.layer_weights import mean_layer_weights
from fmha_serve.models.model_config import ModelConfig
from fmha_serve.models.sharding import unsplittable
from fmha_serve.selector.node import detect_card
from fmha_serve.selector.profile import load_profile
from fmha_serve.selector.rules import require_triton_for
from fmha_serve.selector.selector import Selector

if TYPE_CHECKING:
    from fmha_serve.core.collectives import Ranks

logger = logging.getLogger(__name__)

GRAPH_TOKEN_COUNTS = (16, 32, 64, 128, 192, 256, 320, 384, 512, 768, 1024, 1536, 2048)
LAUNCH_BOUND_PRODUCTS = 1e11
"""Tokens times a layer's weights. Above this, a GPU takes longer over a layer than Python to launch it."""

COMPUTE_BOUND_TOKENS = 1024
TOKENS_PER_WEIGHT = 256
"""Each weight that a step reads must meet this many tokens to hide the read. An expert meets only some."""


@dataclass(frozen=True)
class Deployment:
    settings: Settings
    device: Device
    model_config: ModelConfig
    dtype: Dtype
    """What the model computes in. Never `auto`."""

    cache: KVCacheManager
    draft_cache: KVCacheManager | None
    """Set where the draft model has a cache of its own."""

    routes: Routes
    """Of both caches, and of all stages of a pipeline."""

    limits: BatchLimits
    graph_batch_sizes: tuple[int, ...]
    """The decode batch sizes to capture, in rising order. Empty if CUDA graphs are off, as on the CPU."""

    mapping: Mapping
    modeling: Modeling
    draft_config: ModelConfig | None = None
    """Of the draft checkpoint, if there is one."""

    ranks: "Ranks | None" = None
    """Set in each rank's own process, if there are several."""

    def to_json(self) -> dict[str, Any]:
        return self.routes.to_json() | self.modeling.to_json()

    def on_rank(self, rank: int, ranks: "Ranks | None" = None) -> "Deployment":
        """With caches for that rank's layers alone. A draft's layers are the last stage's."""
        mapping, count = self.mapping.at(rank), self.model_config.num_hidden_layers
        own = mapping.layers(count)
        layers = range(own.start, self.caches[-1].layers[-1].index + 1 if mapping.is_last_stage else own.stop)
        cache, *drafts = (
            stage_cache(each, self.caches, layers) if mapping.pp > 1 else each for each in self.caches
        )
        return replace(
            self, mapping=mapping, ranks=ranks, cache=cache, draft_cache=drafts[0] if drafts else None
        )

    @property
    def graph_token_counts(self) -> tuple[int, ...]:
        """What a step with a prefill is padded to. Beyond these, padding would cost more than launches do."""
        most = min(max(self._launch_bound_tokens, 128), self.limits.max_tokens)
        return tuple(count for count in GRAPH_TOKEN_COUNTS if count <= most and self.graph_batch_sizes)

    @property
    def efficient_step_tokens(self) -> int:
        """From here on, a larger step computes a token hardly any cheaper."""
        weights = mean_layer_weights(self.model_config)
        read_bound_tokens = int(TOKENS_PER_WEIGHT * weights.stored / weights.active)
        return max(self._launch_bound_tokens, COMPUTE_BOUND_TOKENS, read_bound_tokens)

    @property
    def _launch_bound_tokens(self) -> int:
        return int(LAUNCH_BOUND_PRODUCTS / mean_layer_weights(self.model_config).active)

    @property
    def draft_len(self) -> int:
        speculation = self.settings.speculative_config
        return speculation.max_draft_len if speculation else 0

    @property
    def page_lookahead(self) -> int:
        """An Eagle3 or MTP layer's slot holds the token after its own."""
        speculation = self.settings.speculative_config
        return 1 if speculation and (speculation.is_eagle or speculation.decoding_type == "mtp") else 0

    @property
    def caches(self) -> list[KVCacheManager]:
        return [cache for cache in (self.cache, self.draft_cache) if cache]

    @property
    def bytes_per_token(self) -> int:
        """Cache bytes that one token takes on one rank, in both caches."""
        return sum(cache.bytes_per_token for cache in self.caches)


def plan_deployment(
    settings: Settings, device: Device | None = None, *, serving: bool = True, card: str | None = None
) -> Deployment:
    """Resolves every route, or raises. Without `serving`, what the engine cannot run is only a warning.

    A GPU given as `device` is only described, unless `card` gives its name on this machine.
    """
    os.environ.update(settings.env_overrides)
    if settings.ignored_keys:
        logger.warning("Accepted, with no effect in fmha-serve: %s", ", ".join(settings.ignored_keys))
    model = read_model_config(settings.model, settings.revision, settings.model_kwargs).configured(settings)
    mean_layer_weights(model)  # describes every layer, and so finds a faulty one
    draft = read_draft_config(settings)
    warnings = []
    if unserved := "; ".join(_unserved(settings, model, draft)):
        if serving:
            raise ConfigError(
                f"fmha-serve cannot serve this deployment. It does not run: {unserved}.\n"
                "`fmha-serve check` with the same arguments describes its attention."
            )
        warnings.append(f"`fmha-serve serve` refuses this deployment. It does not run: {unserved}.")
    limits = _limits(settings, model)
    traits = model.traits(settings)
    is_described = device is not None and device.is_gpu
    device = device or _requested_device(settings)
    if card or not is_described:
        require_triton_for(device)
    profile = None
    if settings.profile:
        profile, doubts = load_profile(
            settings.profile, device, card if is_described else detect_card(device)
        )
        warnings += doubts
    selector = Selector.from_environment(traits, profile)
    dtype = settings.dtype or model.dtype or Dtype.BF16
    if device.is_gpu and dtype is Dtype.FP32 and not settings.dtype:
        dtype = Dtype.BF16
        warnings.append("The checkpoint is in fp32, and runs in bf16 on a GPU. --dtype chooses another type.")
    mapping = mapping_of(settings)
    cache, *draft_caches = plan_caches(settings, model, draft, dtype, mapping, device, selector)
    routes = sum((each.routes for each in (cache, *draft_caches)), Routes(warnings=tuple(warnings)))
    graphs = settings.cuda_graph_config if device.is_gpu else None
    graph_sizes = graphs.sizes_up_to(limits.max_requests) if graphs else ()
    draft_cache = draft_caches[0] if draft_caches else None
    modeling = choose_modeling(settings, model, mapping, device, dtype, cache.layers)
    return Deployment(
        settings=settings,
        device=device,
        model_config=modeling.applied_to(model),
        dtype=dtype,
        cache=cache,
        draft_cache=draft_cache,
        routes=routes,
        limits=limits,
        graph_batch_sizes=graph_sizes,
        mapping=mapping,
        modeling=modeling,
        draft_config=draft,
    )


def mapping_of(settings: Settings) -> Mapping:
    """Rank 0's. Raises `ConfigError` for sizes that do not fit together."""
    return Mapping.of(
        settings.tensor_parallel_size,
        settings.pipeline_parallel_size,
        settings.context_parallel_size,
        attention_dp=settings.enable_attention_dp,
        moe_tp=settings.moe_tensor_parallel_size,
        moe_ep=settings.moe_expert_parallel_size,
    )


def _unserved(settings: Settings, model: ModelConfig, draft: ModelConfig | None) -> list[str]:
    mapping, speculation = mapping_of(settings), settings.speculative_config
    features = [*model.unserved(), *unsplittable(model, mapping)]
    if mapping.pp > 1 and mapping.dp > 1:
        features.append("enable_attention_dp together with pipeline parallelism")
    if mapping.pp > 1 and speculation and speculation.has_draft_model:
        features.append(f"{speculation.decoding_type} drafts under pipeline parallelism (MTP and NGram run)")
    elif draft:
        features += unsplittable(draft, mapping)
    if settings.speculative_config:
        features += unserved_speculation(settings, model, draft)
    return [*features, *(f"the key {key}" for key in settings.unserved_keys)]


def _requested_device(settings: Settings) -> Device:
    device = CPU if settings.device == "cpu" else detect_device()
    if settings.device == "cuda" and not device.is_gpu:
        raise ConfigError(
            "--device cuda was asked for, but torch sees no GPU. Check the driver, CUDA_VISIBLE_DEVICES "
            "and that torch is a CUDA build, or pass --device cpu."
        )
    return device


def _limits(settings: Settings, model: ModelConfig) -> BatchLimits:
    max_seq_len = settings.max_seq_len or model.context_length
    if max_seq_len > model.context_length:
        raise ConfigError(
            f"max_seq_len is {max_seq_len}, but the model's context is {model.context_length} tokens. Lower "
            f"it, or overrule the model with --set model_kwargs.max_position_embeddings={max_seq_len}"
        )
    # Each request in a step brings at least one token.
    return BatchLimits(
        min(settings.max_batch_size, settings.max_num_tokens), settings.max_num_tokens, max_seq_len
    )
