"""The tensors that hold the pages."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import zip_longest

import torch

from fmha_serve.core.batch import NULL_PAGE
from fmha_serve.core.case import Dtype, ScaleOrder
from fmha_serve.core.device import Device
from fmha_serve.core.tensors import TORCH_DTYPES
from fmha_serve.kvcache import codecs
from fmha_serve.kvcache.layout import NVFP4_BLOCK, PoolLayout


@dataclass(frozen=True)
class PagedTensor:
    """The keys, or the values, of one layer."""

    data: torch.Tensor
    """[page, head, token, dim], where NVFP4 has half as many bytes as channels."""

    block_scales: torch.Tensor | None = None
    """NVFP4 only: E4M3 [page, head, token, dim / 16], whose last two axes lie in `scale_order`."""

    scale: float = 1.0
    scale_order: ScaleOrder = ScaleOrder.LINEAR

    @cached_property
    def as_pointers(self) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The data and block scales for a Triton kernel, which takes no FP8 pointer before SM89."""
        data = self.data.view(torch.uint8) if self.data.element_size() == 1 else self.data
        return data, None if self.block_scales is None else self.block_scales.view(torch.uint8)

    def scale_offsets(self) -> torch.Tensor:
        """[token, block]: where each block scale lies among those of its page and head."""
        assert self.block_scales is not None
        tokens, blocks = self.block_scales.shape[2:]
        offsets = torch.arange(tokens * blocks, device=self.data.device)
        if self.scale_order is ScaleOrder.INTERLEAVED:
            offsets = offsets.view(tokens // 4, blocks, 4).transpose(1, 2)
        return offsets.reshape(tokens, blocks)

    def read(self, page_ids: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """The given pages as [head, token, dim], still to be multiplied by `scale`.

        Without that factor, every quantized value is exact in BF16 and in FP16.
        """
        data = self.data.transpose(0, 1)[:, page_ids]
        if self.block_scales is not None:
            block_scales = self.block_scales.transpose(0, 1)[:, page_ids].flatten(2)
            data = codecs.decode_nvfp4(data, block_scales[:, :, self.scale_offsets()], dtype)
        return data.to(dtype).flatten(1, 2)


@dataclass(frozen=True)
class LayerPages:
    """For a recurrent layer, `keys` holds its FP32 states [page, head, dim, dim], and `values` the last
    inputs of its convolution, [page, tap, query | key | value, head * dim]."""

    layout: PoolLayout
    keys: PagedTensor
    values: PagedTensor
    index_keys: PagedTensor | None = None
    """Of a sparse layer, with one head."""


def allocate_pools(
    layouts: Mapping[int, PoolLayout],
    num_pages: int,
    device: Device,
    scales: Mapping[int, tuple[float, float]],
    *,
    zeroed: bool = True,
    groups: Sequence[Collection[int]] = (),
) -> dict[int, LayerPages]:
    """The pages of each layer, as views of one allocation for each distinct layout.

    Layers of different `groups` lie in the same memory, so no two groups may use one page at a time.
    """
    # Some libraries read the unwritten tail of a page and weigh it by zero, and 0 * NaN is NaN.
    allocate = partial(torch.zeros if zeroed else _with_a_zero_null_page, device=device.torch_name)
    pages = {}
    for layout in dict.fromkeys(layouts.values()):
        alike = [layer for layer in layouts if layouts[layer] == layout]
        by_group = [[layer for layer in alike if layer in group] for group in groups or [alike]]
        pool = _state_pool if layout.conv_taps else _token_pool
        views = list(pool(allocate, layout, max(map(len, by_group)), num_pages))
        for layers in by_group:
            for layer, unscaled in zip(layers, views, strict=False):
                is_scaled = layout.kv_dtype.is_quantized and layer in scales
                pages[layer] = _with_scales(unscaled, *scales[layer]) if is_scaled else unscaled
    return pages


def _with_a_zero_null_page(shape: tuple[int, ...], dtype: torch.dtype, device: str) -> torch.Tensor:
    """For a shape that starts [layer, page]."""
    tensor = torch.empty(shape, dtype=dtype, device=device)
    tensor.view(torch.uint8)[:, NULL_PAGE] = 0
    return tensor


def _with_scales(pages: LayerPages, key_scale: float, value_scale: float) -> LayerPages:
    if pages.layout.latent_dim:
        value_scale = key_scale
    return replace(
        pages, keys=replace(pages.keys, scale=key_scale), values=replace(pages.values, scale=value_scale)
    )


def _token_pool(
    allocate: Callable[..., torch.Tensor], layout: PoolLayout, num_layers: int, num_pages: int
) -> Iterator[LayerPages]:
    def side(heads: int, dim: int, dtype: Dtype) -> list[PagedTensor]:
        return _side_pool(allocate, (num_layers, num_pages, heads, layout.page_size), dim, dtype)

    keys = side(layout.num_kv_heads, layout.head_dim, layout.kv_dtype.of_keys)
    if layout.latent_dim:
        values = [PagedTensor(each.data[..., : layout.latent_dim]) for each in keys]
    else:
        values = side(layout.num_kv_heads, layout.head_dim, layout.kv_dtype.of_values)
    index_keys = side(1, layout.index_dim, layout.index_dtype) if layout.index_dtype else []
    for key, value, index_key in zip_longest(keys, values, index_keys):
        yield LayerPages(layout, key, replace(value, scale_order=layout.scale_order), index_key)


def _state_pool(
    allocate: Callable[..., torch.Tensor], layout: PoolLayout, num_layers: int, num_pages: int
) -> Iterator[LayerPages]:
    heads, dim = layout.num_kv_heads, layout.head_dim
    states = allocate((num_layers, num_pages, heads, dim, dim), dtype=torch.float32)
    inputs = allocate(
        (num_layers, num_pages, layout.conv_taps - 1, 3, heads * dim), dtype=TORCH_DTYPES[layout.kv_dtype]
    )
    for state, last_inputs in zip(states, inputs, strict=True):
        yield LayerPages(layout, PagedTensor(state), PagedTensor(last_inputs))


def _side_pool(
    allocate: Callable[..., torch.Tensor], shape: tuple[int, ...], head_dim: int, dtype: Dtype
) -> list[PagedTensor]:
    """Each layer's keys, or its values."""
    if dtype is not Dtype.NVFP4:
        return [PagedTensor(data) for data in allocate((*shape, head_dim), dtype=TORCH_DTYPES[dtype])]
    packed = allocate((*shape, head_dim // 2), dtype=TORCH_DTYPES[dtype])
    block_scales = allocate((*shape, head_dim // NVFP4_BLOCK), dtype=torch.float8_e4m3fn)
    return list(map(PagedTensor, packed, block_scales))
