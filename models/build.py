"""Makes the model that a configuration describes."""

from fmha_serve.models.decoder import Decoder
from fmha_serve.models.model_config import ModelConfig
from fmha_serve.models.weights import Weights


def build_model(config: ModelConfig, weights: Weights, first_layer: int = 0) -> Decoder:
    """A draft model's layers are numbered on from the target's, starting at `first_layer`."""
    return Decoder(config, weights, first_layer)
