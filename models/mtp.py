"""DeepSeek's multi-token prediction: one more layer of the target's own checkpoint, which drafts.

As in Eagle3, slot t pairs the features at t with token t + 1, and predicts token t + 2. The features are
the target's final hidden states where it has run, and further on this layer's own.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from fmha_serve.models.checkpoint.weights import Weights
from fmha_serve.models.decoder import Decoder, Layer, read_embedding
from fmha_serve.models.parts import Attention, load_norm
from fmha_serve.models.products.linear import plain_linear
from fmha_serve.models.stream import Stream


class MtpModel:
    def __init__(self, weights: Weights, target: Decoder, max_tokens: int) -> None:
        config, self._target, self._number = target.config, target, target.config.num_hidden_layers
        name, hidden = f"model.layers.{self._number}", config.hidden_size
        # The checkpoint repeats the target's embedding and head under this layer. They are not read twice.
        self.embedding, self.logits = target.embedding, target.logits
        if not len(self.embedding):  # the last of several stages
            self.embedding = read_embedding(config, weights, config.vocab_size)
        self._token_norm = load_norm(config, weights, f"{name}.enorm")
        self._feature_norm = load_norm(config, weights, f"{name}.hnorm")
        self._join = plain_linear(weights.read(f"{name}.eh_proj.weight", hidden, 2 * hidden))
        self._layer = Layer(config, weights, self._number, self._number, *config.mtp_layers())
        self._final_norm = load_norm(config, weights, f"{name}.shared_head.norm")
        self.features = self.embedding.new_zeros(max_tokens, hidden)
        """What `forward` pairs with its tokens, row by row. Graphs write and read it."""

    @property
    def kv_scales(self) -> dict[int, tuple[float, float]]:
        scales = self._layer.attention.kv_scales
        return {self._number: scales} if scales else {}

    def run_target(
        self, tokens: Tensor, positions: Tensor, attention: Attention, rows: Tensor | None = None
    ) -> Tensor:
        """The target's forward pass, of which it keeps every row."""
        hidden = self._target.forward(tokens, positions, attention)
        self.features[: len(hidden)] = hidden
        return hidden if rows is None else hidden[rows]

    def take_target_features(self, num_tokens: int) -> None:
        """`run_target` has left them in `features` as they are needed."""

    def forward(
        self, tokens: Tensor, positions: Tensor, attention: Attention, rows: Tensor | None = None
    ) -> Tensor:
        """The features for the next slot, of the given rows or of all."""
        embedded, features = F.embedding(tokens, self.embedding), self.features[: len(tokens)]
        stream = Stream(self._join(torch.cat([self._token_norm(embedded), self._feature_norm(features)], 1)))
        self._layer(stream, self._target.rotary.turns(positions), attention, rows)
        return stream.end(self._final_norm)
