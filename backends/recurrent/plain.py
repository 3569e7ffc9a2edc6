"""Delta attention in plain torch and FP32, one request at a time. It runs anywhere."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from fmha_serve.backends.library import Kernel
from fmha_serve.backends.recurrent.query import LENGTH_EPS, DeltaQuery
from fmha_serve.core.batch import NULL_PAGE, Batch
from fmha_serve.kvcache.pools import LayerPages

CHUNK = 16


class Tokens(NamedTuple):
    """What the delta rule takes, each as [head, token, dim]. `strength` has one channel."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    log_decay: torch.Tensor
    strength: torch.Tensor


DeltaRule = Callable[[Tokens, torch.Tensor], tuple[torch.Tensor, torch.Tensor]]
"""From the tokens and the state before them, to their outputs and the state after them."""


def by_chunks(tokens: Tokens, state: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Within a chunk, what the tokens write to the state is the solution of one triangular system."""
    outputs = []
    for query, key, value, log_decay, strength in zip(
        *(part.split(CHUNK, 1) for part in tokens), strict=True
    ):
        total = log_decay.cumsum(1)
        # [head, i, j, dim]: key j as token i finds it. The clamp touches only j > i, which is dropped.
        decayed = key[:, None] * (total[:, :, None] - total[:, None]).clamp_(max=0).exp_()
        overlaps, scores = (torch.einsum("hid,hijd->hij", side, decayed).tril_() for side in (key, query))
        errors = strength * (value - (key * total.exp()) @ state.mT)
        written = torch.linalg.solve_triangular(strength * overlaps, errors, upper=False, unitriangular=True)
        outputs.append((query * total.exp()) @ state.mT + scores @ written)
        state = state * total[:, -1:].exp() + written.mT @ decayed[:, -1]
    return torch.cat(outputs, 1), state


class PlainKernel(Kernel):
    def __init__(self, rule: DeltaRule = by_chunks) -> None:
        self._rule = rule

    def plan(self, batch: Batch) -> None:
        self._batch = batch

    def run(self, query: DeltaQuery, pages: LayerPages, out: torch.Tensor, *_: Any, **__: Any) -> None:
        batch, weights = self._batch, query.weights
        for request, page in enumerate(batch.page_ids.tolist()):
            rows = slice(*batch.query_starts[request : request + 2])
            own = query[rows]
            state, history = pages.keys.data[page], pages.values.data[page].view(-1, *own.inputs.shape[1:])
            is_fresh = batch.kv_lens[request] == batch.query_lens[request]
            inputs = torch.cat([torch.zeros_like(history) if is_fresh else history, own.inputs])
            mixed, new_state = self._rule(
                _tokens(own, inputs), torch.zeros_like(state) if is_fresh else state
            )
            normed = F.rms_norm(mixed, mixed.shape[-1:], weights.norm_gain, weights.norm_eps)
            out[rows] = normed.transpose(0, 1) * own.gate.float().sigmoid()
            if page != NULL_PAGE:
                state.copy_(new_state)
                history.copy_(inputs[-len(history) :])


def _tokens(query: DeltaQuery, inputs: torch.Tensor) -> Tokens:
    """`inputs` are the query's own, after the earlier ones that the convolution reaches."""
    weights, count = query.weights, len(query.forget)
    convolved = torch.zeros_like(query.inputs, dtype=torch.float32)
    for tap, weight in enumerate(weights.conv):
        convolved.addcmul_(inputs[tap : tap + count], weight)
    q, k, v = F.silu(convolved).unbind(1)
    q, k = (side * (side.square().sum(-1, keepdim=True) + LENGTH_EPS).rsqrt() for side in (q, k))
    z, rate = query.forget + weights.decay_bias, weights.decay_rate[:, None]
    floor = weights.decay_floor
    log_decay = -rate * F.softplus(z) if floor is None else floor * (rate * z).sigmoid()
    parts = q * q.shape[-1] ** -0.5, k, v, log_decay, query.strength.float().sigmoid()[..., None]
    return Tokens(*(part.transpose(0, 1) for part in parts))
