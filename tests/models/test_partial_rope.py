"""RoPE over part of a head, and a cache of index keys. Without a GPU, the kernel runs in the interpreter."""

import pytest
import torch

pytest.importorskip("triton")

from fmha_serve.core.case import Dtype
from fmha_serve.core.device import detect_device
from fmha_serve.kvcache.layout import PoolLayout
from fmha_serve.kvcache.pools import allocate_pools
from fmha_serve.kvcache.write import Destination, index_pages
from fmha_serve.models import torch_ops
from fmha_serve.models.kernels import rotate_kernel

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOKENS = 512 if DEVICE == "cuda" else 2


@pytest.mark.parametrize("ops", [rotate_kernel, torch_ops])
@pytest.mark.parametrize(
    ("head_dim", "turned", "is_normed", "is_index"),
    [(128, 64, True, False), (128, 64, True, True), (128, 96, True, False), (80, 32, False, False)],
)
def test_only_the_first_channels_turn(ops, head_dim, turned, is_normed, is_index):
    torch.manual_seed(0)
    layout = PoolLayout(2, head_dim, TOKENS, Dtype.FP32, index_dim=head_dim, index_dtype=Dtype.FP32)
    pages = allocate_pools({0: layout}, 1, detect_device(), {})[0]
    pages, keys, values = (index_pages(pages), 1, 0) if is_index else (pages, 2, 2)
    heads = torch.randn(TOKENS, 10 + keys + values, head_dim, device=DEVICE)[:, 1:]  # a part of a product
    norms = torch.randn(9 + keys, head_dim, device=DEVICE) if is_normed else None
    turns = torch.randn(TOKENS, turned // 2, dtype=torch.complex64, device=DEVICE)

    expected = heads[:, : 9 + keys].clone()
    if is_normed:
        expected *= norms / (expected.square().mean(-1, keepdim=True) + 0.1).sqrt()
    pairs = torch.complex(*expected[..., :turned].chunk(2, -1)) * turns[:, None]
    expected[..., :turned] = torch.cat([pairs.real, pairs.imag], -1)

    ops.rotate_and_write(
        heads, turns, norms, 0.1, None, Destination(pages, torch.arange(TOKENS, device=DEVICE))
    )
    torch.testing.assert_close(torch.cat([heads[:, :9], pages.keys.data[0].transpose(0, 1)], 1), expected)
    assert is_index or torch.equal(pages.values.data[0].transpose(0, 1), heads[:, -2:])
