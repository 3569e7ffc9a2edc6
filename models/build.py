"""Makes the model that a configuration describes."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol, cast

import torch

from fmha_serve.kvcache.manager import CachedLayer
from fmha_serve.models.calibration import calibrate
from fmha_serve.models.checkpoint.weights import Weights
from fmha_serve.models.decoder import Decoder
from fmha_serve.models.families.adapted import Adapted
from fmha_serve.models.model_config import ModelConfig
from fmha_serve.models.parts import Attention

if TYPE_CHECKING:
    from fmha_serve.models.adapter.model import AdaptedModel


class Model(Protocol):
    """What the engine needs of a model: our own decoder, or one of transformers' behind the adapter."""

    @property
    def config(self) -> ModelConfig: ...

    @property
    def device(self) -> torch.device: ...

    @property
    def embedding(self) -> torch.Tensor:
        """[vocabulary, width], in the dtype that the model computes in."""

    @property
    def kv_scales(self) -> dict[int, tuple[float, float]]:
        """Key and value scales for a quantized cache, for the layers that have them."""

    def forward(
        self,
        tokens: torch.Tensor,
        positions: torch.Tensor,
        attention: Attention,
        rows: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """The final hidden states of the given rows, or of all tokens."""

    def logits(self, hidden: torch.Tensor) -> torch.Tensor: ...


def build_model(config: ModelConfig, weights: Weights, first_layer: int = 0) -> Model:
    """A draft model's layers are numbered on from the target's, starting at `first_layer`."""
    if not isinstance(config, Adapted):
        return Decoder(config, weights, first_layer)
    # Imported late: transformers' models take seconds to load, and our own families need none of them.
    from fmha_serve.models.adapter.model import AdaptedModel

    return AdaptedModel(config, weights, first_layer)


def builds_alone(config: ModelConfig) -> bool:
    """Whether building it changes torch's defaults for a while, so that no other thread may use torch."""
    return isinstance(config, Adapted)


def fit_to_cache(model: Model, layers: Sequence[CachedLayer]) -> Model:
    """Calibrates, in place and once, those layers whose cache is quantized."""
    if isinstance(model, Decoder):
        return calibrate(model, layers)
    cast("AdaptedModel", model).calibrate(layers)
    return model


def is_capturable(model: Model) -> bool:
    """Whether its forward pass can run under a CUDA graph."""
    return isinstance(model, Decoder) or cast("AdaptedModel", model).is_capturable
