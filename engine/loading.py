"""Reads a deployment's models, and fits each to its cache."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fmha_serve.core.case import Role
from fmha_serve.core.errors import ConfigError
from fmha_serve.core.tensors import TORCH_DTYPES
from fmha_serve.engine.deployment import Deployment
from fmha_serve.engine.speculation.draft_plan import mtp_layers
from fmha_serve.engine.speculation.drafter import Drafter
from fmha_serve.engine.speculation.model_drafters import DraftTarget, Eagle
from fmha_serve.engine.speculation.ngram import NGram
from fmha_serve.engine.transfer import TokenTable
from fmha_serve.kvcache.manager import CachedLayer
from fmha_serve.models.build import Model, build_model, fit_to_cache
from fmha_serve.models.calibration import NUM_TOKENS, calibrate
from fmha_serve.models.checkpoint.weights import Checkpoint, Weights, open_weights
from fmha_serve.models.decoder import Decoder
from fmha_serve.models.eagle3 import EagleModel
from fmha_serve.models.families.llama import Eagle3
from fmha_serve.models.mtp import MtpModel
from fmha_serve.models.one_prompt import OnePrompt
from fmha_serve.models.parts import Attention
from fmha_serve.selector.attention import RoutedAttention

logger = logging.getLogger(__name__)

Scales = dict[int, tuple[float, float]]


def load_model(deployment: Deployment) -> Model:
    if deployment.mapping.world_size > 1 and not deployment.ranks:
        raise ConfigError(
            f"This command runs a model on one rank, but the layout is {deployment.mapping.name}. "
            "Remove the parallel sizes."
        )
    with weights_of(deployment, Role.TARGET) as weights:
        model = build_model(deployment.model_config, weights)
    return fit_to_cache(model, cached_layers(deployment, Role.TARGET))


def load_drafter(
    deployment: Deployment, target: Model, attention: RoutedAttention, table: TokenTable
) -> tuple[Drafter, Scales]:
    speculation = deployment.settings.speculative_config
    assert speculation
    if speculation.decoding_type == "ngram":
        return NGram(speculation.max_draft_len, speculation.max_matching_ngram_size), {}
    model = load_draft_model(deployment, target)
    kind = DraftTarget if speculation.decoding_type == "draft_target" else Eagle
    drafter = kind(model, attention, table, deployment.cache.page_size, deployment.limits.max_tokens)
    return drafter, model.kv_scales


def load_draft_model(deployment: Deployment, target: Model) -> Model | EagleModel | MtpModel:
    config, speculation = deployment.draft_config, deployment.settings.speculative_config
    assert speculation
    layers = cached_layers(deployment, Role.DRAFT)
    with weights_of(deployment, Role.DRAFT) as weights:
        if config and not isinstance(config, Eagle3):
            return fit_to_cache(build_model(config, weights, target.config.num_hidden_layers), layers)
        assert isinstance(target, Decoder)
        if config is None:
            return MtpModel(weights, target, deployment.limits.max_tokens)
        assert isinstance(config, Eagle3)
        taps = config.taps(len(target.layers), speculation.eagle3_layers_to_capture)
        logger.info("Eagle3 reads the outputs of the target's layers %s", [tap - 1 for tap in taps])
        eagle = EagleModel(config, weights, target, taps, max(deployment.limits.max_tokens, NUM_TOKENS))

    def after_target(tokens: torch.Tensor, positions: torch.Tensor, attention: Attention) -> None:
        eagle.run_target(tokens, positions, OnePrompt(target, len(tokens)))
        eagle.take_target_features(len(tokens))
        eagle.forward(tokens.roll(-1), positions, attention)

    return calibrate(eagle, layers, after_target)


@contextmanager
def weights_of(deployment: Deployment, role: Role) -> Iterator[Weights]:
    """Entering it downloads them, if need be. An MTP layer's are among the target's."""
    settings = deployment.settings
    name, revision, config = settings.model, settings.revision, deployment.model_config
    if role is Role.DRAFT and deployment.draft_config:
        assert settings.speculative_config
        name, revision = str(settings.speculative_config.speculative_model), None
        config = deployment.draft_config
    dtype, device = TORCH_DTYPES[deployment.dtype], torch.device(deployment.device.torch_name)
    is_dummy = settings.load_format == "dummy"
    with open_weights(
        name, revision, config.quantization, dtype, device, is_dummy=is_dummy, ranks=deployment.ranks
    ) as weights:
        _require_mtp_layer(deployment, weights)
        yield weights


def _require_mtp_layer(deployment: Deployment, weights: Weights) -> None:
    """A converted checkpoint may drop it and keep its config.json. Say so before the target is read."""
    config = deployment.model_config
    name = f"model.layers.{config.num_hidden_layers}.enorm.weight"
    if mtp_layers(deployment.settings, config) and isinstance(weights, Checkpoint) and name not in weights:
        raise ConfigError(
            f"speculative_config asks for MTP, but the weights in {weights.folder} have no MTP layer "
            f"({name} is missing). Choose another decoding_type, or remove speculative_config."
        )


def cached_layers(deployment: Deployment, role: Role) -> list[CachedLayer]:
    return [layer for cache in deployment.caches for layer in cache.layers if layer.spec.role is role]
