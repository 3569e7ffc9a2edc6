"""An Eagle3 drafter: one layer that continues the target's own features.

Slot t pairs the features at t with token t + 1, and predicts token t + 2. The features are the target's
where it has run, and further on the drafter's own output for the slot before.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F

from fmha_serve.core.errors import ConfigError
from fmha_serve.models.checkpoint.weights import Weights
from fmha_serve.models.decoder import Decoder
from fmha_serve.models.families.llama import Eagle3
from fmha_serve.models.feed_forward import load_feed_forward
from fmha_serve.models.model_config import ModelConfig
from fmha_serve.models.parts import Attention, FeedForward, load_norm
from fmha_serve.models.products.linear import Norm, load_linear
from fmha_serve.models.products.split_products import joined, summed
from fmha_serve.models.rope import Rotary
from fmha_serve.models.self_attention import SelfAttention


class EagleLayer(NamedTuple):
    token_norm: Norm
    feature_norm: Norm
    attention: SelfAttention
    feed_forward_norm: Norm
    feed_forward: FeedForward


class EagleModel:
    def __init__(
        self, config: Eagle3, weights: Weights, target: Decoder, taps: Sequence[int], max_tokens: int
    ) -> None:
        """`taps` are the target's layers whose inputs it reads. Its own layer follows the target's last."""
        hidden, self.first_layer = config.hidden_size, len(target.layers)
        self.config: ModelConfig = config
        self.device, self._target, self._switches = weights.device, target, config
        self.ranks = weights.ranks
        self.rotary = Rotary(config.rope, config.head_dim, weights.device)
        self.embedding = target.embedding
        if "embed_tokens.weight" in weights:
            self.embedding = weights.read("embed_tokens.weight", config.vocab_size, hidden)
        name = "midlayer" if "midlayer.hidden_norm.weight" in weights else "layers.0"
        (spec,) = config.layers()
        self.layers = [
            EagleLayer(
                load_norm(config, weights, f"{name}.input_layernorm"),
                load_norm(config, weights, f"{name}.hidden_norm"),
                SelfAttention(config, weights, f"{name}.self_attn", self.first_layer, spec, 2 * hidden),
                load_norm(config, weights, f"{name}.post_attention_layernorm"),
                load_feed_forward(config, weights, name, 0),
            )
        ]
        self._add_mixed = summed(self.layers[0].attention.output.add_to, self.ranks.tensor)
        self._add_fed = summed(self.layers[0].feed_forward.add_to, self.ranks.tensor)
        self._taps, width = taps, len(taps) * hidden
        self._tap_norms = [
            load_norm(config, weights, f"fc_norm.{number}") for number in range(len(taps) * config.fc_norm)
        ]
        self._joint_norm = None
        if config.norm_before_fc:
            self._joint_norm = Norm(weights.read("input_norm.weight", width), config.rms_norm_eps)
        self._fc = load_linear(weights, {"fc": hidden}, width)
        self._final_norm = load_norm(config, weights, "norm")
        head_size = config.draft_vocab_size or config.vocab_size
        self._head = joined(
            lambda rows: load_linear(weights, {"lm_head": rows}, hidden), head_size, self.ranks.tensor
        )
        self._target_ids = _target_ids(config, weights) if head_size != config.vocab_size else None

        # Graphs write and read these two, so they stay where they are.
        self._tapped = self.embedding.new_zeros(max_tokens, len(taps), hidden)
        self.features = self.embedding.new_zeros(max_tokens, hidden)
        """What `forward` pairs with its tokens, row by row."""

    @property
    def kv_scales(self) -> dict[int, tuple[float, float]]:
        scales = self.layers[0].attention.kv_scales
        return {self.first_layer: scales} if scales else {}

    def run_target(
        self,
        tokens: torch.Tensor,
        positions: torch.Tensor,
        attention: Attention,
        rows: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """The target's forward pass, of which it keeps the taps."""
        if rows is not None and self.first_layer in self._taps:  # the last layer may then skip no row
            return self.run_target(tokens, positions, attention)[rows]
        return self._target.forward(tokens, positions, attention, rows, self._tap)

    def _tap(self, layer: int, residual: torch.Tensor) -> None:
        for number, tapped_layer in enumerate(self._taps):
            if layer == tapped_layer:
                self._tapped[: len(residual), number] = (
                    self._tap_norms[number](residual) if self._tap_norms else residual
                )

    def take_target_features(self, num_tokens: int) -> None:
        """Fills `features` from the target's last pass."""
        tapped = self._tapped[:num_tokens].flatten(1)
        self.features[:num_tokens] = self._fc(self._joint_norm(tapped) if self._joint_norm else tapped)

    def forward(
        self,
        tokens: torch.Tensor,
        positions: torch.Tensor,
        attention: Attention,
        rows: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """The features for the next slot, of the given rows or of all."""
        (layer,), features = self.layers, self.features[: len(tokens)]
        normed = layer.feature_norm(features)
        inputs = torch.cat([layer.token_norm(F.embedding(tokens, self.embedding)), normed], dim=1)
        mixed = layer.attention(inputs, None, self.rotary.turns(positions), attention)
        residual = normed if self._switches.norm_before_residual else features.clone()
        if rows is not None:
            mixed, residual = mixed[rows], residual[rows]
        self._add_mixed(residual, mixed)
        self._add_fed(residual, residual, layer.feed_forward_norm)
        return self._final_norm(residual) if self._switches.norm_output else residual

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """Over the target's vocabulary. Tokens that its head lacks have -inf."""
        is_normed = self._switches.norm_output
        logits = self._head(hidden) if is_normed else self._head.normed(hidden, self._final_norm)
        if self._target_ids is None:
            return logits
        spread = logits.new_full((len(logits), self.config.vocab_size), -torch.inf)
        return spread.index_copy_(1, self._target_ids, logits)


def _target_ids(config: Eagle3, weights: Weights) -> torch.Tensor:
    assert config.draft_vocab_size
    offsets = weights.read("d2t", config.draft_vocab_size, dtype=torch.int64)
    ids = offsets + torch.arange(len(offsets), device=offsets.device)
    if ids.min() < 0 or ids.max() >= config.vocab_size:
        raise ConfigError(
            f"The Eagle3 checkpoint's d2t leads outside its vocabulary of {config.vocab_size} tokens. "
            "It must hold offsets: the target's id of row i of lm_head is i + d2t[i]."
        )
    return ids
