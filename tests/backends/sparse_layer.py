"""One sparse layer, deployed through the real selector and manager, and a reference from its definition."""

from dataclasses import replace

import torch

from fmha_serve.backends.msa.query import SparseQuery
from fmha_serve.core.case import Phase
from fmha_serve.kvcache.write import index_pages, write_kv
from tests.backends import reference
from tests.backends.deployed import EXACT_QUERY_BOUNDS, MAX_RELATIVE_L2, Deployed

MARGIN = 1e-3
"""Scores near 30 that differ by less may be ordered either way in FP32."""


def selection(index_heads, index_keys, rule):
    """For the last tokens of these keys and one index head: [token, block] of whether it is picked, and
    [token] of whether the choice is clear. An exact tie is clear, since the lower block wins it."""
    positions = torch.arange(len(index_keys), device=index_keys.device)[-len(index_heads) :, None]
    own = positions // rule.block_size
    products = index_heads.double() @ index_keys.double().T
    scores = torch.stack([block.amax(1) for block in products.split(rule.block_size, 1)], 1)
    blocks = torch.arange(scores.shape[1], device=scores.device)
    scores[(blocks < rule.initial_blocks) | (blocks > own - rule.local_blocks)] = torch.inf
    scores[blocks > own] = -torch.inf
    picked = torch.zeros_like(scores, dtype=torch.bool)
    for _ in range(rule.top_blocks):
        picked.scatter_(1, scores.masked_fill(picked, -torch.inf).argmax(1, keepdim=True), True)
    gap = scores.masked_fill(~picked, torch.inf).amin(1) - scores.masked_fill(picked, -torch.inf).amax(1)
    return picked, ~((gap > 0) & (gap < MARGIN))


def attention(query, keys, values, index_keys, rule):
    """Outputs [token, head, dim], and [token] of whether all its selections are clear."""
    key_at = torch.arange(len(keys), device=keys.device)
    causal = key_at <= key_at[-len(query.heads) :, None]
    outputs, clear = [], True
    for kv_head, group in enumerate(query.heads.float().chunk(keys.shape[1], 1)):
        picked, is_clear = selection(query.index_heads[:, kv_head], index_keys[:, 0], rule)
        hidden, clear = ~(picked[:, key_at // rule.block_size] & causal), clear & is_clear
        for head in group.unbind(1):
            logits = head @ keys[:, kv_head].T / keys.shape[2] ** 0.5
            outputs.append(logits.masked_fill_(hidden, -torch.inf).softmax(1) @ values[:, kv_head])
    return torch.stack(outputs, 1), clear


class SparseLayer(Deployed):
    def __init__(self, platform, layer, kv_dtype, capacity):
        super().__init__(platform, layer, kv_dtype, layer.sparsity.block_size, capacity)
        assert {route.library for route in self.routes.values()} == set(platform.library.split(","))
        self.index_pages = index_pages(self.pages)
        # Whatever is not written later is NaN: the tails of pages, and free pages.
        self.fill_with_nan()
        self.index_pages.keys.data[1:].view(torch.uint8).fill_(0xFF)

    def write(self, batch, keys, values):
        super().write(batch, keys, values)
        write_kv(self.index_pages, torch.from_numpy(batch.slots).to(self.device), self.index_keys(len(keys)))

    def index_keys(self, tokens):
        return self.normal(tokens, 1, self.layer.sparsity.index_dim)

    def query(self, tokens):
        index_heads = self.normal(tokens, self.layer.num_kv_heads + 1, self.layer.sparsity.index_dim)
        return SparseQuery(self.projections(tokens)[0], index_heads[:, :-1])

    def grow(self, phase, rows, pad_to=None):
        """The batch of `rows`, with its new tokens in the cache."""
        batch = self.batch(phase, rows, pad_to)
        self.write(batch, *self.projections(batch.num_tokens)[1:])
        return batch

    def read(self, query):
        return self.attention.read_into(torch.full_like(query.heads.contiguous(), torch.nan), 0, query)

    def step(self, rows_by_phase, pad_to=None):
        """Runs one step and checks it."""
        batches = [self.grow(phase, rows) for phase, rows in rows_by_phase.items()]
        query = self.query(pad_to or sum(batch.num_tokens for batch in batches))
        self.attention.plan(batches, pad_to)
        self.check(rows_by_phase, query, self.read(query))

    def check(self, rows_by_phase, query, out):
        start = 0
        for phase, rows in rows_by_phase.items():
            for request, new in rows:
                sides = self.pages.keys, self.pages.values, self.pages.index_keys
                cached = (reference.cached_values(side, request.pages, request.length) for side in sides)
                tokens, start = slice(start, start + new), start + new
                expected, clear = attention(query[tokens], *cached, self.layer.sparsity)
                assert (~clear).sum() <= 1 + new // 10
                if clear.any():
                    pair = out[tokens][clear], expected[clear]
                    assert reference.worst_row_error(*pair) <= EXACT_QUERY_BOUNDS[phase is not Phase.PREFILL]
                    assert reference.relative_l2(*pair) <= MAX_RELATIVE_L2


def with_rule(layer, **changes):
    return replace(layer, sparsity=replace(layer.sparsity, **changes))
