"""Llama is the plain decoder. An Eagle3 drafter is one such layer, fed by the target's features."""

from collections.abc import Sequence
from typing import Any

from pydantic import NonNegativeInt, PositiveInt, model_validator

from fmha_serve.models.model_config import ModelConfig


class Llama(ModelConfig):
    pass


class Eagle3(Llama):
    missing_support = "a draft model: name it under speculative_config.speculative_model"

    draft_vocab_size: PositiveInt | None = None
    """The rows of its head, if they are not the whole vocabulary."""

    eagle_aux_hidden_state_layer_ids: tuple[NonNegativeInt, ...] = ()
    fc_norm: bool = False
    """Each tap has a norm of its own."""

    norm_before_fc: bool = False
    """One norm covers the taps together."""

    norm_before_residual: bool = False
    """The residual stream starts from the normed features."""

    norm_output: bool = False
    """The next draft step takes the normed output as its features."""

    @model_validator(mode="before")
    @classmethod
    def _lift_eagle_config(cls, keys: dict[str, Any]) -> dict[str, Any]:
        nested = keys.get("eagle_config")
        stated = nested.items() if isinstance(nested, dict) else ()
        return {key: value for key, value in stated if value is not None} | keys

    def unserved_as_drafter(self) -> list[str]:
        return Llama.model_construct(**dict(self)).unserved()

    def taps(self, num_target_layers: int, producers: Sequence[int] = ()) -> tuple[int, ...]:
        """The target's layers whose inputs it reads. `num_target_layers` stands for the last one's output.

        `producers` overrules the checkpoint, and names each tap by the layer that gives it.
        """
        # Drafters are trained on taps in the order of the layers, and trtllm-serve takes them as a set.
        stated = tuple(sorted(self.eagle_aux_hidden_state_layer_ids))
        # Most checkpoints name the producers too. One that names a layer past the last cannot mean that.
        if not producers and num_target_layers in stated:
            return stated
        if producers or stated:
            return tuple(layer + 1 for layer in sorted(producers or stated))
        return 2, num_target_layers // 2, num_target_layers - 3
