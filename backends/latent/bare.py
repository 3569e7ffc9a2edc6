"""MLA's attention by itself, for timing. The projections around it are the same for every library."""

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from fmha_serve.backends.latent.library import LatentLibrary, cached_sizes, expanded_sizes
from fmha_serve.backends.latent.primitives import AbsorbedQuery, Expanded, Ragged
from fmha_serve.backends.latent.sdpa import SdpaDense
from fmha_serve.core.batch import Batch, BatchLimits
from fmha_serve.core.case import AttentionCase, Phase
from fmha_serve.core.tensors import TORCH_DTYPES
from fmha_serve.kvcache.pools import LayerPages

Call = Callable[[], object]


def bare_calls(
    library: LatentLibrary,
    case: AttentionCase,
    limits: BatchLimits,
    batch: Batch,
    layers: Iterable[LayerPages],
) -> list[Call]:
    """Calls that have run once: absorbed attention over each layer's pages, or one dense prefill."""
    rows, calls = (batch.num_tokens, case.layer.num_heads), list[Call]()
    if case.phase is Phase.PREFILL:
        query, kv = _dense_inputs(case, batch.num_tokens, int(batch.kv_lens.sum()))
        dense = library.dense(case, limits)
        dense.plan([Ragged(batch.query_lens, batch.kv_lens, causal=True)])
        calls.append(partial(dense.run, 0, query, kv, _normal(case, *rows, case.layer.output_dim), None))
    else:
        parts = AbsorbedQuery(*(_normal(case, *rows, width) for width in cached_sizes(case.layer)))
        absorbed, out = library.absorbed(case, limits), torch.empty_like(parts.latent)
        calls += [partial(absorbed.run, parts, pages, out, None) for pages in layers]
        for _ in range(2):  # the first run may teach the kernel how to plan
            absorbed.plan(batch)
            calls[0]()
    calls[0]()
    return calls


def cudnn_call(case: AttentionCase, count: int, cached: int, new: int) -> tuple[Call, float]:
    """cuDNN over `count` equal prompts, and its relative L2 error in one head.

    It is spared joining the two parts of each key. It takes a prefix in a second, unmasked call, and is
    spared that merge too.
    """
    query, kv = _dense_inputs(case, count * new, count * (cached + new))
    query, keys, values = (
        each.unflatten(0, (count, -1)).transpose(1, 2) for each in (query, kv.whole_keys(), kv.values)
    )
    new_keys, new_values = keys[:, :, cached:], values[:, :, cached:]

    def call() -> torch.Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            if cached:
                scaled_dot_product_attention(query, keys[:, :, :cached], values[:, :, :cached])
            return scaled_dot_product_attention(query, new_keys, new_values, is_causal=True)

    return call, _causal_error(case, *(each[0, 0] for each in (call(), query, new_keys, new_values)))


def fa3_call(case: AttentionCase, count: int, cached: int, new: int) -> tuple[Call, float]:
    """The same for FlashInfer's fa3, which takes a prefix in the one call. It too is spared the joining."""
    from fmha_serve.backends.flashinfer.latent_dense import Operands
    from fmha_serve.backends.flashinfer.latent_wrappers import WrapperDense

    query, kv = _dense_inputs(case, count * new, count * (cached + new))
    out = _normal(case, *query.shape[:2], case.layer.output_dim)
    dense, operands = WrapperDense(case, "fa3"), Operands(query, kv.whole_keys(), kv.values, out, None)
    dense.plan([Ragged(np.full(count, new, np.int32), np.full(count, cached + new, np.int32), causal=True)])
    dense.attend(operands)
    first = operands.part(slice(new), slice(cached + new))
    error = _causal_error(case, *(each[:, 0] for each in (first.out, first.query, first.keys, first.values)))
    return partial(dense.attend, operands), error


def _causal_error(
    case: AttentionCase, out: torch.Tensor, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor
) -> float:
    """For one head of one request, whose queries are the last of its keys."""
    query, keys, values = (each[:, None].float() for each in (query, keys, values))
    reference, expected = SdpaDense(case), values.new_empty(len(query), *values.shape[1:])
    reference.plan([Ragged(np.array([len(query)], np.int32), np.array([len(keys)], np.int32), causal=True)])
    reference.run(0, query, Expanded(keys, keys[:, 0, :0], values), expected, None)  # the keys are whole
    return float((out - expected[:, 0]).norm() / expected.norm())


def _dense_inputs(case: AttentionCase, num_tokens: int, num_keys: int) -> tuple[torch.Tensor, Expanded]:
    """Strided as the expansion leaves them."""
    layer, heads = case.layer, case.layer.num_heads
    (latent_dim, rotary_dim), (key_dim, value_dim) = cached_sizes(layer), expanded_sizes(layer)
    product = _normal(case, num_keys, heads * (key_dim - rotary_dim + value_dim))
    keys, values = (part.unflatten(1, (heads, -1)) for part in product.tensor_split([-heads * value_dim], 1))
    rotary = _normal(case, num_keys, layer.head_dim)[:, latent_dim:]
    return _normal(case, num_tokens, heads, key_dim), Expanded(keys, rotary, values)


def _normal(case: AttentionCase, *shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=TORCH_DTYPES[case.layer.dtype], device=case.device.torch_name)
