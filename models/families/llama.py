"""Llama is the plain decoder. An Eagle3 drafter is one such layer, fed by the target's features."""

from fmha_serve.models.model_config import ModelConfig


class Llama(ModelConfig):
    pass


class Eagle3(Llama):
    missing_support = "a draft model: name it under speculative_config.speculative_model"
