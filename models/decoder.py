"""The decoder of every family. What differs between them is in their `ModelConfig`."""

from collections.abc import Callable
from pkgutil import resolve_name

import torch
import torch.nn.functional as F

from fmha_serve.core.case import LayerKind, LayerSpec
from fmha_serve.models.feed_forward import load_feed_forward
from fmha_serve.models.linear import plain_linear
from fmha_serve.models.model_config import ModelConfig
from fmha_serve.models.parts import Attention, Mixer, load_norm
from fmha_serve.models.rope import Rotary
from fmha_serve.models.stream import Stream, load_stream
from fmha_serve.models.weights import Weights

Tap = Callable[[int, torch.Tensor], object]
"""Is shown the residual stream before each layer, which overwrites it, and after the last."""

# By name, so that a model imports only the kinds that it has.
_MIXERS = {
    LayerKind.GQA: "self_attention:SelfAttention",
    LayerKind.SPARSE: "sparse_attention:SparseAttention",
    LayerKind.MLA: "latent_attention:LatentAttention",
    LayerKind.RECURRENT: "delta_attention:DeltaAttention",
}


class Layer:
    def __init__(
        self, config: ModelConfig, weights: Weights, number: int, index: int, spec: LayerSpec
    ) -> None:
        """`number` is its place in the checkpoint, and `index` its place in the cache."""
        name, self._number, self.spec = f"model.layers.{number}", number, spec
        mixer = resolve_name(f"fmha_serve.models.{_MIXERS[spec.kind]}")
        self.attention_norm = load_norm(config, weights, f"{name}.input_layernorm")
        self.attention: Mixer = mixer(config, weights, f"{name}.self_attn", index, spec)
        self.feed_forward_norm = load_norm(config, weights, f"{name}.post_attention_layernorm")
        self.feed_forward = load_feed_forward(config, weights, name, number)

    def __call__(
        self, stream: Stream, turns: torch.Tensor, attention: Attention, rows: torch.Tensor | None = None
    ) -> None:
        """With `rows`, the other tokens leave the stream once their keys are cached."""
        mixed = self.attention(*stream.before_attention(self._number, self.attention_norm), turns, attention)
        if rows is not None:
            mixed = mixed[rows]
            stream.keep(rows)
        self.attention.output.add_to(stream.residual, mixed)
        values, norm = stream.before_feed_forward(self._number, self.feed_forward_norm)
        self.feed_forward.add_to(stream.residual, values, norm)


class Decoder:
    def __init__(self, config: ModelConfig, weights: Weights, first_layer: int = 0) -> None:
        """A draft model's layers are numbered on from the target's, starting at `first_layer`."""
        self.config = config
        self.device = weights.device
        self.first_layer = first_layer
        self.rotary = Rotary(config.rope, config.rotary_dim, weights.device)
        table_shape = config.vocab_size, config.hidden_size
        self.embedding = weights.read("model.embed_tokens.weight", *table_shape)
        self.layers = [
            Layer(config, weights, number, first_layer + number, spec)
            for number, spec in enumerate(config.layers())
        ]
        self._start_stream = load_stream(config, weights, "model")
        self._final_norm = load_norm(config, weights, "model.norm")
        self._head = plain_linear(
            self.embedding if config.tie_word_embeddings else weights.read("lm_head.weight", *table_shape)
        )

    @property
    def kv_scales(self) -> dict[int, tuple[float, float]]:
        """The checkpoint's key and value scales, for the layers that have them."""
        layers = enumerate(self.layers, self.first_layer)
        return {index: scales for index, layer in layers if (scales := layer.attention.kv_scales)}

    def forward(
        self,
        tokens: torch.Tensor,
        positions: torch.Tensor,
        attention: Attention,
        rows: torch.Tensor | None = None,
        tap: Tap | None = None,
    ) -> torch.Tensor:
        """The final hidden states of the given rows, or of all tokens."""
        turns = self.rotary.turns(positions)
        stream = self._start_stream(F.embedding(tokens, self.embedding))
        for number, layer in enumerate(self.layers):
            if tap:
                tap(number, stream.residual)
            layer(stream, turns, attention, rows if layer is self.layers[-1] else None)
        if tap:
            tap(len(self.layers), stream.residual)
        return stream.end(self._final_norm)

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        return self._head(hidden)
