"""Fits a decoder to its quantized cache, by transforms that leave exact attention as it is.

Keys lose a constant vector, which moves all logits of a row alike. Keys and values then trade magnitude,
channel by channel, with what they are multiplied by, and are rotated. The cache and the attention
libraries see ordinary keys and values. Quantized weights would have to be rounded again to take the values'
transform, so with them the values are only brought into the cache's range, through its scale.
Latent and recurrent layers are left as they are.

The statistics come from one pass over seeded random tokens, which needs no text and no tokenizer: a
model's outlier channels are much the same for any input. All ranks make that pass together, and each
fits the heads that it has, to a range that is taken over all heads, as on one rank.
Under Helix, ranks merge results that each has made of its own pages, so their values are only scaled.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol, TypeVar, cast

import numpy as np
import torch

from fmha_serve.core.collectives import Group
from fmha_serve.kvcache.codecs import E4M3_MAX
from fmha_serve.kvcache.manager import CachedLayer
from fmha_serve.models import one_prompt, torch_ops
from fmha_serve.models.decoder import Decoder
from fmha_serve.models.head_transform import HeadTransform, hadamard, inverse_gain
from fmha_serve.models.one_prompt import KINDS_WITH_KV_HEADS, OnePrompt
from fmha_serve.models.parts import Attention, Mixer
from fmha_serve.models.products.linear import PlainLinear
from fmha_serve.models.rope import Rotary
from fmha_serve.models.self_attention import SelfAttention

NUM_TOKENS = 512

FIRST_KEY_SHARE = 0.4
"""The weight of the first key in the statistics. It is unlike the others, and most heads attend to it."""

STORED_PEAK = 16.0
"""What the largest value seen is stored as: 28 times below FP8's limit, and far above E4M3's subnormals."""

CHECKPOINT_HEADROOM = 4.0
"""A checkpoint's scale suits the untransformed range. The transformed peak is this far below that one,
and no nearer than this to FP8's limit."""

POWER_FLOOR = 1e-3
"""Of a head's mean power. It bounds the gain of a channel that happened to be quiet."""


class AttendingLayer(Protocol):
    @property
    def attention(self) -> Mixer: ...


class Model(one_prompt.Model, Protocol):
    """A decoder, or a drafter that is made of the same parts."""

    device: torch.device
    rotary: Rotary

    @property
    def layers(self) -> Sequence[AttendingLayer]: ...


M = TypeVar("M", bound=Model)


@torch.no_grad()
def calibrate(
    model: M,
    layers: Sequence[CachedLayer],
    forward: Callable[[torch.Tensor, torch.Tensor, Attention], object] | None = None,
) -> M:
    """Transforms, in place and once, those layers of the model whose cache is quantized.

    A model that needs more than tokens, positions and attention to run gives its own `forward`.
    """
    quantized = {
        layer.index: layer.spec
        for layer in layers
        if layer.kv_dtype.is_quantized and layer.spec.kind in KINDS_WITH_KV_HEADS
    }
    in_all_stages = torch.tensor([len(quantized)], device=model.device)
    model.ranks.pipeline.sum(in_all_stages)
    if not in_all_stages:
        return model
    first = model.first_layer + model.ranks.mapping.layers(model.config.num_hidden_layers).start
    positions = torch.arange(NUM_TOKENS, device=model.device)
    turns = model.rotary.turns(spread_positions(model.config.context_length, model.device) - positions)
    turns /= turns[0, 0].real.item()  # the first does not turn, so that is YaRN's gain, which the heads have
    fitted, sharers = [], model.ranks.tensor

    def observe(index: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> None:
        if index in quantized:
            attention = model.layers[index - first].attention
            assert isinstance(attention, SelfAttention)
            heads, kv_heads = torch_ops.rotate(torch.cat([query, key], 1).float(), turns), key.shape[1]
            peak = _peak(attention, heads[:, -kv_heads:], 0, sharers)
            # A learned sink's logit would not move with the others.
            transform = fit_keys(
                heads, kv_heads, centres=not quantized[index].has_sinks, peak=peak, sharers=sharers
            )
            fitted.append((attention, transform, _fit_values(attention, value.float(), sharers)))

    run = forward or partial(forward_in_stages, cast(Decoder, model))
    run(
        sample_tokens(model.config.vocab_size, model.device), positions, OnePrompt(model, NUM_TOKENS, observe)
    )
    for attention, transform, value_gain in fitted:
        attention.transform = transform
        if _can_transform_values(attention):
            _transform_values(attention, value_gain)
        else:
            key_scale, value_scale = attention.kv_scales or (1.0, 1.0)
            attention.kv_scales = key_scale, value_scale / float(value_gain)
    return model


def forward_in_stages(
    decoder: Decoder, tokens: torch.Tensor, positions: torch.Tensor, attention: Attention
) -> torch.Tensor:
    """One pass, for which each stage of a pipeline waits for the one before."""
    pipeline, engines = decoder.ranks.pipeline, decoder.incoming
    if decoder.incoming_width:
        decoder.incoming = decoder.embedding.new_empty(len(tokens), decoder.incoming_width)
        pipeline.receive(decoder.incoming, pipeline.index - 1)
    hidden = decoder.forward(tokens, positions, attention)
    decoder.incoming = engines
    if decoder.outgoing_width:
        pipeline.send(hidden, pipeline.index + 1)
    return hidden


def sample_tokens(vocab_size: int, device: torch.device) -> torch.Tensor:
    """Low ids are drawn more often, since vocabularies list their common tokens first."""
    return torch.from_numpy(vocab_size ** np.random.default_rng(0).random(NUM_TOKENS) - 1).long().to(device)


def spread_positions(context_length: int, device: torch.device) -> torch.Tensor:
    """Positions for those tokens all over the context, most of them early in it.

    A channel that turns slowly would otherwise pass for a constant one.
    """
    return context_length * (torch.arange(NUM_TOKENS, device=device) / NUM_TOKENS) ** 4


def _can_transform_values(attention: SelfAttention) -> bool:
    return isinstance(attention.qkv, PlainLinear) and isinstance(attention.output, PlainLinear)


def _transform_values(attention: SelfAttention, gain: torch.Tensor) -> None:
    """From now on, values are `hadamard(value * gain)`, which the output projection undoes.

    `gain` is [KV heads, dim]. Both steps become part of the weights, and cost nothing per token.
    """
    assert isinstance(attention.qkv, PlainLinear)
    kv_heads, dim = gain.shape
    for tensor in (attention.qkv.weight, attention.qkv.bias):
        if tensor is not None:
            by_input = tensor[-kv_heads * dim :].view(kv_heads, dim, -1).permute(2, 0, 1)
            by_input.copy_(hadamard(by_input * gain))
    readers = _value_readers(attention, kv_heads, dim)
    readers.copy_(hadamard(readers * inverse_gain(gain)[:, None]))


def _value_readers(attention: SelfAttention, kv_heads: int, dim: int) -> torch.Tensor:
    """The output projection as [output, KV head, query head of its group, dim]."""
    assert isinstance(attention.output, PlainLinear)
    readers: torch.Tensor = attention.output.weight.unflatten(1, (kv_heads, -1, dim))
    return readers


def fit_keys(
    heads: torch.Tensor,
    kv_heads: int,
    *,
    centres: bool,
    peak: torch.Tensor | float = STORED_PEAK,
    sharers: Group | None = None,
) -> HeadTransform:
    """`heads` is FP32 [token, queries | keys, dim]. `centres` needs a softmax that a shift leaves alone.

    `sharers` are the ranks that split the layer's heads. Each of them calls it.
    """
    queries, keys = heads[:, :-kv_heads].unflatten(1, (kv_heads, -1)), heads[:, -kv_heads:]

    def mean(rows: torch.Tensor) -> torch.Tensor:
        return rows[1:].mean(0).lerp(rows[0], FIRST_KEY_SHARE)

    centre = mean(keys).nan_to_num(0, 0, 0) if centres else torch.zeros_like(keys[0])
    centred = keys - centre
    gain = _balance(mean(centred.square()), queries)
    gain = _fit_range(gain, centred, peak, sharers)
    query_gain = inverse_gain(gain)[:, None].expand_as(queries[0]).flatten(0, 1)
    return HeadTransform(torch.cat([torch.zeros_like(query_gain), centre]), torch.cat([query_gain, gain]))


def _fit_values(attention: SelfAttention, values: torch.Tensor, sharers: Group) -> torch.Tensor:
    peak = _peak(attention, values, 1, sharers)
    if not _can_transform_values(attention):
        # A power of two changes no rounding.
        return _factor_to(peak, values, sharers).log2().floor().exp2()
    gain = _balance(values.square().mean(0), _value_readers(attention, *values.shape[1:]).float())
    return _fit_range(gain, values, peak, sharers)


def _balance(power: torch.Tensor, readers: torch.Tensor) -> torch.Tensor:
    """The gain [head, dim] that makes each channel as strong as in `readers` [row, head, group, dim].

    After a rotation, the error of a dot product grows with the product of both sides' lengths.
    This gain makes that product least.
    """
    ours, theirs = (
        each / each.mean(-1, keepdim=True) + POWER_FLOOR for each in (power, readers.square().mean((0, 2)))
    )
    return (theirs / ours).sqrt().sqrt().nan_to_num(1)


def _peak(attention: SelfAttention, rows: torch.Tensor, side: int, sharers: Group) -> torch.Tensor | float:
    """What the largest of the keys (side 0) or values (1) becomes, before the cache divides by its scale."""
    if not attention.kv_scales:
        return STORED_PEAK
    # The scale may be a placeholder of 1, or have been calibrated for another format.
    scale = attention.kv_scales[side]
    peak = _largest(rows, sharers).clamp_max(E4M3_MAX * scale) / CHECKPOINT_HEADROOM
    return peak.clamp_min(STORED_PEAK * scale)


def _fit_range(
    gain: torch.Tensor, rows: torch.Tensor, peak: torch.Tensor | float, sharers: Group | None
) -> torch.Tensor:
    """Scaling here, and not by the cache's own scale, spares some libraries a pass over their output."""
    return gain * _factor_to(peak, hadamard(rows * gain), sharers)


def _factor_to(peak: torch.Tensor | float, rows: torch.Tensor, sharers: Group | None) -> torch.Tensor:
    factor = peak / _largest(rows, sharers)
    return torch.where(factor.isfinite() & (factor > 0), factor, 1)  # all zeros, or an overflow


def _largest(rows: torch.Tensor, sharers: Group | None) -> torch.Tensor:
    own = rows.abs().max()
    return sharers.gather(own).max() if sharers and sharers.size > 1 else own
