"""The one path by which keys and values enter the cache."""

from typing import NamedTuple

import torch

from fmha_serve.core.batch import NO_SLOT
from fmha_serve.kvcache import codecs
from fmha_serve.kvcache.layout import PoolLayout
from fmha_serve.kvcache.pools import LayerPages, PagedTensor


class Destination(NamedTuple):
    """Where one layer keeps the keys and values of a step's tokens."""

    pages: LayerPages
    slots: torch.Tensor


def index_pages(pages: LayerPages) -> LayerPages:
    """A sparse layer's index keys as a cache of their own. Like a latent one, it has no separate values."""
    layout = pages.layout
    assert pages.index_keys and layout.index_dtype
    own = PoolLayout(1, layout.index_dim, layout.page_size, layout.index_dtype, latent_dim=layout.index_dim)
    return LayerPages(own, pages.index_keys, pages.index_keys)


def value_heads(layout: PoolLayout) -> int:
    """How many heads of values are written for each token."""
    return 0 if layout.latent_dim else layout.num_kv_heads


def write_kv(
    pages: LayerPages, slots: torch.Tensor, keys: torch.Tensor, values: torch.Tensor | None = None
) -> None:
    """Scales, encodes and stores keys and values [token, head, dim] at their slots. Graph-safe.

    NaN is stored as zero and anything too large as the largest value. So a page stays finite for
    whoever holds it next, whatever its last holder computed. Values that are part of the keys need no write.
    """
    values = values if value_heads(pages.layout) else None
    if keys.is_cuda:
        from fmha_serve.kvcache.write_kernel import write_kv_fused

        write_kv_fused(pages, slots, keys, values)
    else:
        real = slots != NO_SLOT
        _store(pages.keys, slots[real], keys[real])
        if values is not None:
            _store(pages.values, slots[real], values[real])


def _store(target: PagedTensor, slots: torch.Tensor, rows: torch.Tensor) -> None:
    page_size = target.data.shape[2]
    page, place = slots // page_size, slots % page_size
    scaled = rows.float() * (1 / target.scale)
    if target.block_scales is None:
        target.data[page, :, place] = codecs.encode_float(scaled, target.data.dtype)
        return
    target.data[page, :, place], block_scales = codecs.encode_nvfp4(scaled)
    by_offset = target.block_scales.flatten(2)
    by_offset[page[:, None], :, target.scale_offsets()[place]] = block_scales.transpose(1, 2)
