"""The tensors that hold the pages."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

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
    layout: PoolLayout
    keys: PagedTensor
    values: PagedTensor


def allocate_pools(
    layouts: Mapping[int, PoolLayout],
    num_pages: int,
    device: Device,
    scales: Mapping[int, tuple[float, float]],
    *,
    zeroed: bool = True,
) -> dict[int, LayerPages]:
    """The pages of each layer, as views of one pool for each distinct layout."""
    # Some libraries read the unwritten tail of a page and weigh it by zero, and 0 * NaN is NaN.
    make = torch.zeros if zeroed else torch.empty
    pages = {}
    for layout in dict.fromkeys(layouts.values()):
        layers = [layer for layer in layouts if layouts[layer] == layout]
        shape = (len(layers), 2, num_pages, layout.num_kv_heads, layout.page_size)
        packed = layout.kv_dtype is Dtype.NVFP4
        width = layout.head_dim // 2 if packed else layout.head_dim
        data = make((*shape, width), dtype=TORCH_DTYPES[layout.kv_dtype], device=device.torch_name)
        block_scales = None
        if packed:
            blocks = layout.head_dim // NVFP4_BLOCK
            block_scales = make((*shape, blocks), dtype=torch.float8_e4m3fn, device=device.torch_name)
        for place, layer in enumerate(layers):
            layer_scales = scales.get(layer, (1.0, 1.0)) if layout.kv_dtype.is_quantized else (1.0, 1.0)
            keys, values = (
                PagedTensor(
                    data[place, side],
                    None if block_scales is None else block_scales[place, side],
                    layer_scales[side],
                    order,
                )
                for side, order in enumerate((ScaleOrder.LINEAR, layout.scale_order))
            )
            pages[layer] = LayerPages(layout, keys, values)
    return pages
