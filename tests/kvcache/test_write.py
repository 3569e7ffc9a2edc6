"""The write path, in torch and in Triton, against the formats' definitions."""

import pytest
import torch

from fmha_serve.core.batch import NO_SLOT
from fmha_serve.core.case import Dtype, ScaleOrder
from fmha_serve.core.device import CPU, detect_device
from fmha_serve.kvcache.layout import PoolLayout
from fmha_serve.kvcache.pools import allocate_pools
from fmha_serve.kvcache.write import write_kv
from fmha_serve.kvcache.write_kernel import write_kv_fused
from tests.backends import reference

HEADS, PAGE, SCALES = 3, 16, (0.37, 2.9)
LAYOUTS = [
    PoolLayout(HEADS, dim, PAGE, dtype, order)
    for dim in (64, 80)
    for dtype, order in [
        (Dtype.FP16, ScaleOrder.LINEAR),
        (Dtype.FP8, ScaleOrder.LINEAR),
        (Dtype.NVFP4, ScaleOrder.LINEAR),
        (Dtype.NVFP4, ScaleOrder.INTERLEAVED),
        (Dtype.FP8_NVFP4, ScaleOrder.LINEAR),
    ]
]
every_layout = pytest.mark.parametrize(
    "layout", LAYOUTS, ids=lambda it: f"{it.kv_dtype}-{it.head_dim}-{it.scale_order}"
)


def pool(layout, device=CPU, scales=SCALES):
    return allocate_pools({0: layout}, 5, device, {0: scales})[0]


def varied(tokens, dim, seed):
    """Blocks of 16 channels whose sizes span six orders of magnitude."""
    generator = torch.Generator().manual_seed(seed)
    sizes = 10 ** (torch.rand(tokens, HEADS, dim // 16, 1, generator=generator) * 6 - 3.5)
    return (torch.randn(tokens, HEADS, dim // 16, 16, generator=generator) * sizes).flatten(2).half()


def written(layout, rows, scales=SCALES):
    pages = pool(layout, scales=scales)
    write_kv(pages, torch.arange(PAGE, PAGE + len(rows)), rows, rows)
    return [reference.cached_values(side, [1, 2, 3, 4], len(rows)) for side in (pages.keys, pages.values)]


@every_layout
def test_each_block_comes_back_as_closely_as_its_format_allows(layout):
    rows = varied(50, layout.head_dim, seed=0)
    sides = (layout.kv_dtype.of_keys, layout.kv_dtype.of_values)
    for values, dtype, scale in zip(written(layout, rows), sides, SCALES, strict=True):
        blocks = rows.float().unflatten(-1, (-1, 16))
        errors, largest = (values.view_as(blocks) - blocks).abs().amax(-1), blocks.abs().amax(-1)
        relative = {Dtype.FP16: 0, Dtype.FP8: 2**-4, Dtype.NVFP4: 1 / 6 * (1 + 2**-4)}[dtype]
        smallest = {Dtype.FP16: 0, Dtype.FP8: 2**-10, Dtype.NVFP4: 6 * 2**-10}[dtype] * scale
        in_range = largest < 448 * scale
        assert (errors <= largest * relative + smallest)[in_range].all()


def test_nvfp4_holds_its_own_values_exactly():
    rows = (torch.tensor(reference.E2M1) * 0.375).repeat(1, HEADS, 4)
    for values in written(PoolLayout(HEADS, 64, PAGE, Dtype.NVFP4), rows, scales=(1, 1)):
        assert torch.equal(values, rows)


def test_nvfp4_has_less_error_than_with_each_peak_at_six():
    rows = torch.randn(64, HEADS, 64, generator=torch.Generator().manual_seed(0))
    blocks = rows.view(-1, 16, 1)
    scales = (blocks.abs().amax(1, keepdim=True) / 6).to(torch.float8_e4m3fn).float()
    plain = (blocks - scales * torch.tensor(reference.E2M1)).square().amin(-1).sum(-1)
    for values in written(PoolLayout(HEADS, 64, PAGE, Dtype.NVFP4), rows, scales=(1, 1)):
        ours = (values - rows).reshape(-1, 16).square().sum(-1)
        assert ours.sum() < 0.8 * plain.sum()
        assert (ours < 1.05 * plain).all()  # the search rounds its inputs, so a near tie may go either way


@pytest.mark.parametrize(
    ("dtype", "largest"), [(Dtype.FP16, 65504), (Dtype.FP8, 448), (Dtype.NVFP4, 6 * 448)]
)
def test_outliers_saturate_and_nan_becomes_zero(dtype, largest):
    rows = torch.tensor([1e30, -1e30, torch.inf, -torch.inf, torch.nan, 0, 0, 0]).repeat(1, HEADS, 8)
    expected = torch.tensor([1.0, -1, 1, -1, 0, 0, 0, 0]).repeat(1, HEADS, 8) * largest
    for values in written(PoolLayout(HEADS, 64, PAGE, dtype), rows, scales=(1, 1)):
        assert torch.equal(values, expected)


@every_layout
def test_the_kernel_writes_the_same_bytes_and_skips_padding(layout):
    device = detect_device()
    slots = torch.randperm(4 * PAGE, generator=torch.Generator().manual_seed(0))[:41] + PAGE
    slots[::5] = NO_SLOT
    both = torch.cat([varied(41, layout.head_dim, seed) for seed in (1, 2)], dim=1)
    both[1, :, :4] = torch.tensor([torch.nan, torch.inf, -torch.inf, 65504])
    both[2] = 0
    expected, ours = pool(layout), pool(layout, device)
    write_kv(expected, slots, *both.split(HEADS, dim=1))
    write_kv_fused(ours, slots.to(device.torch_name), *both.to(device.torch_name).split(HEADS, dim=1))
    for our_side, expected_side in ((ours.keys, expected.keys), (ours.values, expected.values)):
        for tensor, expected_tensor in zip(our_side.as_pointers, expected_side.as_pointers, strict=True):
            if tensor is not None:
                assert torch.equal(tensor.cpu(), expected_tensor)
                assert not tensor[0].any()
