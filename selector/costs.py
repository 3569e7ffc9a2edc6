"""The least work that a cell asks of any kernel: the bytes of cache that it reads, and its arithmetic."""

from dataclasses import replace

import numpy as np

from fmha_serve.backends.latent.library import expanded_sizes
from fmha_serve.core.case import AttentionCase, BlockSparsity, LayerKind, Phase
from fmha_serve.kvcache.layout import PoolLayout, bytes_per_token
from fmha_serve.selector.cells import Cell


def cache_bytes(cell: Cell, case: AttentionCase) -> int:
    layer = case.layer
    if layer.kind is LayerKind.RECURRENT:  # each state is read, and written back
        return 2 * len(cell.requests) * PoolLayout.for_layer(layer, 1, case.kv_dtype).page_bytes
    if not layer.sparsity:
        return cell.keys_read * bytes_per_token(layer, case.kv_dtype)
    kv_bytes = bytes_per_token(replace(layer, sparsity=None), case.kv_dtype)
    index_bytes = bytes_per_token(layer, case.kv_dtype) - kv_bytes
    picked = sum(_picked_keys(*request, layer.sparsity) for request in cell.requests)
    scored = sum(int(_scored_keys(*request, layer.sparsity)[-1]) for request in cell.requests)
    return min(picked, cell.keys_read) * kv_bytes + min(scored, cell.keys_read) * index_bytes


def flops(cell: Cell) -> int:
    layer = cell.layer
    if layer.kind is LayerKind.RECURRENT:  # three products with the state for each token
        return 6 * sum(new for _, new in cell.requests) * layer.num_heads * layer.head_dim**2
    widths, pairs, scoring = 2 * layer.head_dim, cell.visible_pairs, 0
    if latent := layer.latent:
        widths = (
            sum(expanded_sizes(layer)) if cell.phase is Phase.PREFILL else layer.head_dim + latent.latent_dim
        )
    if rule := layer.sparsity:
        positions = np.concatenate([np.arange(cached, cached + new) for cached, new in cell.requests])
        left_out = np.maximum(positions // rule.block_size + 1 - rule.top_blocks, 0) * rule.block_size
        pairs -= int(left_out.sum())
        scored = sum(int(_scored_keys(*request, rule).sum()) for request in cell.requests)
        scoring = 2 * scored * layer.num_kv_heads * rule.index_dim
    return 2 * pairs * layer.num_heads * widths + scoring


def _scored_keys(cached: int, new: int, rule: BlockSparsity) -> np.ndarray:
    """For each new token, the index keys of the blocks before its own, if it cannot take them all."""
    earlier = np.arange(cached, cached + new) // rule.block_size
    return np.where(earlier < rule.top_blocks, 0, earlier * rule.block_size)


def _picked_keys(cached: int, new: int, rule: BlockSparsity) -> int:
    """The keys of one head that any new token attends to: on average, if each picks at random."""
    earlier, rest = divmod(cached, rule.block_size)
    missed = max(0, 1 - (rule.top_blocks - 1) / max(earlier, 1)) ** new
    return round(earlier * (1 - missed) * rule.block_size) + rest + new
