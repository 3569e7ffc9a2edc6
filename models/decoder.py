"""The decoder of every family. What differs between them is in their `ModelConfig`."""

from collections.abc import Callable
from functools import partial
from pkgutil import resolve_name

import torch
import torch.nn.functional as F

from fmha_serve.core.case import LayerKind, LayerSpec
from fmha_serve.core.mapping import Share, Size
from fmha_serve.models.checkpoint.weights import Weights
from fmha_serve.models.families.targets import fused_mixer
from fmha_serve.models.feed_forward import load_feed_forward
from fmha_serve.models.model_config import ModelConfig
from fmha_serve.models.parts import Attention, Mixer, load_norm
from fmha_serve.models.products.linear import Linear, plain_linear
from fmha_serve.models.products.split_products import joined, summed
from fmha_serve.models.rope import Rotary
from fmha_serve.models.stream import Stream, load_stream, stream_width

Tap = Callable[[int, torch.Tensor], object]
"""Is shown the residual stream before each layer, which overwrites it, and after the last."""

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"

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
        """`number` is its place in the checkpoint, and `index` its place in the cache. `spec` is whole."""
        name, self._number, self.index = f"model.layers.{number}", number, index
        self.spec = weights.ranks.mapping.layer(spec)
        mixer = resolve_name(f"fmha_serve.models.{fused_mixer(config, spec.kind) or _MIXERS[spec.kind]}")
        self.attention_norm = load_norm(config, weights, f"{name}.input_layernorm")
        self.attention: Mixer = mixer(config, weights, f"{name}.self_attn", index, spec)
        self.feed_forward_norm = load_norm(config, weights, f"{name}.post_attention_layernorm")
        self.feed_forward = load_feed_forward(config, weights, name, number)
        self._add_mixed = summed(self.attention.output.add_to, weights.ranks.tensor)
        self._add_fed = summed(self.feed_forward.add_to, weights.ranks.tensor)

    def __call__(
        self, stream: Stream, turns: torch.Tensor, attention: Attention, rows: torch.Tensor | None = None
    ) -> None:
        """With `rows`, the other tokens leave the stream once their keys are cached."""
        mixed = self.attention(*stream.before_attention(self._number, self.attention_norm), turns, attention)
        if rows is not None:
            mixed = mixed[rows]
            stream.keep(rows)
        self._add_mixed(stream.residual, mixed)
        values, norm = stream.before_feed_forward(self._number, self.feed_forward_norm)
        self._add_fed(stream.residual, values, norm)


class Decoder:
    """One rank's share of one pipeline stage. With one rank, that is the whole model."""

    def __init__(self, config: ModelConfig, weights: Weights, first_layer: int = 0) -> None:
        """A draft model's layers are numbered on from the target's, starting at `first_layer`."""
        self.config = config
        self.device = weights.device
        self.ranks = weights.ranks
        self.first_layer = first_layer
        self.rotary = Rotary(config.rope, config.rotary_dim, weights.device)
        specs, vocabulary = config.layers(), config.vocab_size
        stage = self.ranks.mapping.layers(len(specs))
        self._first_number, is_last = stage.start, self.ranks.mapping.is_last_stage
        self.incoming_width = stream_width(config, stage.start) if stage.start else 0
        self.outgoing_width = 0 if is_last else stream_width(config, stage.stop)
        self.incoming: torch.Tensor | None = None
        """[rows, `incoming_width`]. The caller puts the output of the stage before in its first rows."""

        self.embedding = read_embedding(
            config, weights, Share(vocabulary, 0, 0 if stage.start else vocabulary)
        )
        """It has no rows in later stages."""

        self.layers = [
            Layer(config, weights, number, first_layer + number, specs[number]) for number in stage.members
        ]
        self._start_stream = load_stream(config, weights, "model")
        if is_last:
            self._final_norm = load_norm(config, weights, "model.norm")
            self._head = joined(partial(self._load_head, weights), vocabulary, self.ranks.tensor)

    def _load_head(self, weights: Weights, rows: Share) -> Linear:
        config, shared = self.config, self.embedding[rows.as_slice]
        if config.tie_word_embeddings and _HEAD not in weights:
            return plain_linear(shared if len(self.embedding) else read_embedding(config, weights, rows))
        # A fine-tune may train the head and leave the tie in config.json. Others store a mere copy.
        stored = weights.read(_HEAD, rows, config.hidden_size)
        return plain_linear(shared if config.tie_word_embeddings and torch.equal(stored, shared) else stored)

    @property
    def kv_scales(self) -> dict[int, tuple[float, float]]:
        """The checkpoint's key and value scales, for the layers that have them."""
        return {layer.index: scales for layer in self.layers if (scales := layer.attention.kv_scales)}

    def forward(
        self,
        tokens: torch.Tensor,
        positions: torch.Tensor,
        attention: Attention,
        rows: torch.Tensor | None = None,
        tap: Tap | None = None,
    ) -> torch.Tensor:
        """The final hidden states of the given rows, or of all tokens.

        A stage before the last takes no `rows`, and gives [token, `outgoing_width`] for the next.
        """
        turns = self.rotary.turns(positions)
        if self.incoming_width:
            assert self.incoming is not None
            stream = self._start_stream(self.incoming[: len(tokens)].clone())
        else:
            stream = self._start_stream(F.embedding(tokens, self.embedding))
        for number, layer in enumerate(self.layers, self._first_number):
            if tap:
                tap(number, stream.residual)
            layer(stream, turns, attention, rows if layer is self.layers[-1] else None)
        if self.outgoing_width:
            return stream.hand_over()
        if tap:
            tap(self.config.num_hidden_layers, stream.residual)
        return stream.end(self._final_norm)

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """Over the whole vocabulary, on every rank of the last stage."""
        return self._head(hidden)


def read_embedding(config: ModelConfig, weights: Weights, rows: Size) -> torch.Tensor:
    # Of two tied tensors, a checkpoint may keep either.
    is_in_head = config.tie_word_embeddings and _EMBEDDING not in weights and _HEAD in weights
    return weights.read(_HEAD if is_in_head else _EMBEDDING, rows, config.hidden_size)
