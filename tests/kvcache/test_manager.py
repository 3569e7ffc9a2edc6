from dataclasses import replace

import pytest
import torch

from fmha_serve.core.case import BlockSparsity, Dtype, LatentHeads, LayerKind, LayerSpec, Phase, ScaleOrder
from fmha_serve.core.device import CPU, describe_gpu
from fmha_serve.core.errors import SetupError
from fmha_serve.kvcache.manager import CachedLayer, KVCacheManager
from fmha_serve.selector.selector import Selector
from tests.backends.platforms import gpu_on_cpu

SPEC = LayerSpec(4, 2, 128)
WINDOWED = replace(SPEC, window=33)
SPARSE = replace(SPEC, kind=LayerKind.SPARSE, sparsity=BlockSparsity(128, 128, 16, index_dtype=Dtype.FP8))
LATENT = LayerSpec(16, 1, 576, kind=LayerKind.MLA, latent=LatentHeads(512, 128, 128))
RECURRENT = LayerSpec(4, 4, 128, kind=LayerKind.RECURRENT, conv_taps=4)
EVERY_KIND = (Dtype.BF16, Dtype.FP8, (SPARSE, Dtype.NVFP4), (LATENT, Dtype.FP8), (RECURRENT, Dtype.BF16))
PAGE_SIZE = 16


def manager_of(*layers, device=CPU, chain=None, draft_len=0, page_size=PAGE_SIZE):
    """Each layer is a KV dtype, or a pair of its spec and that."""
    pairs = [layer if isinstance(layer, tuple) else (SPEC, layer) for layer in layers]
    cached = [CachedLayer(index, *pair) for index, pair in enumerate(pairs)]
    return KVCacheManager(cached, page_size, device, Selector(chain), draft_len)


def tensors_of(pages):
    sides = filter(None, (pages.keys, not pages.layout.latent_dim and pages.values, pages.index_keys))
    return [tensor for side in sides for tensor in (side.data, side.block_scales) if tensor is not None]


def test_routes_are_resolved_or_refused_before_any_page_is_made(monkeypatch):
    monkeypatch.setattr("fmha_serve.kvcache.pools.allocate_pools", lambda *_, **__: pytest.fail("allocated"))
    manager = manager_of(Dtype.BF16, Dtype.FP8, Dtype.BF16, device=describe_gpu(90), draft_len=2)
    assert [(route.layers, route.case.phase, route.case.query_len) for route in manager.routes.routes] == [
        (layers, phase, query_len)
        for layers in ((0, 2), (1,))
        for phase, query_len in zip(Phase, (1, 1, 3), strict=True)
    ]
    with pytest.raises(SetupError, match=r"target layer 0 \(decode"):
        manager_of(Dtype.BF16, device=describe_gpu(90), chain="flashinfer_fa3")


def test_verify_is_reachable_only_with_a_draft():
    assert [route.case.phase for route in manager_of(Dtype.BF16).routes.routes] == [
        Phase.PREFILL,
        Phase.DECODE,
    ]


def test_layers_of_one_layout_share_a_pool_and_no_bytes():
    same_layout = replace(SPEC, num_heads=8)
    manager = manager_of(
        Dtype.NVFP4, Dtype.FP8, (same_layout, Dtype.NVFP4), (replace(SPEC, num_kv_heads=1), Dtype.NVFP4)
    )
    manager.allocate(64)
    pools = [manager.pages[layer].keys.data.untyped_storage().data_ptr() for layer in range(4)]
    assert [pools.index(pool) for pool in pools] == [0, 1, 0, 3]
    tensors = [tensor.view(torch.uint8) for pages in manager.pages.values() for tensor in tensors_of(pages)]
    for mark, tensor in enumerate(tensors):
        tensor.fill_(mark)
    assert [tensor.unique().tolist() for tensor in tensors] == [[mark] for mark in range(len(tensors))]


def test_each_layer_has_its_own_dtype_and_only_quantized_ones_take_scales():
    manager = manager_of(Dtype.BF16, Dtype.FP8, Dtype.NVFP4, Dtype.FP8_NVFP4)
    manager.allocate(5 * PAGE_SIZE - 1, scales={0: (2.0, 3.0), 1: (4.0, 5.0), 3: (6.0, 7.0)})
    layers = [manager.pages[layer] for layer in range(4)]
    bf16, fp8 = [(torch.bfloat16, 128)], [(torch.float8_e4m3fn, 128)]
    nvfp4 = [(torch.uint8, 64), (torch.float8_e4m3fn, 8)]
    formats = [[(tensor.dtype, tensor.shape[3]) for tensor in tensors_of(pages)] for pages in layers]
    assert formats == [bf16 * 2, fp8 * 2, nvfp4 * 2, fp8 + nvfp4]
    assert [(pages.keys.scale, pages.values.scale) for pages in layers] == [(1, 1), (4, 5), (1, 1), (6, 7)]
    assert manager.allocator.num_free_pages == 4
    num_bytes = sum(tensor.nbytes for pages in layers for tensor in tensors_of(pages))
    assert num_bytes == manager.bytes_per_token * PAGE_SIZE * 5  # with the null page


def test_value_scales_lie_in_the_order_of_each_layers_library():
    manager = manager_of(Dtype.NVFP4, (replace(SPEC, head_dim=96), Dtype.NVFP4), device=gpu_on_cpu(100))
    manager.allocate(64)
    orders = [(pages.keys.scale_order, pages.values.scale_order) for pages in manager.pages.values()]
    assert orders == [(ScaleOrder.LINEAR, ScaleOrder.INTERLEAVED), (ScaleOrder.LINEAR, ScaleOrder.LINEAR)]


def test_a_downgraded_dtype_reaches_the_routes_and_pools_with_one_warning():
    manager = manager_of(Dtype.NVFP4, Dtype.NVFP4, device=gpu_on_cpu(107))
    manager.allocate(64)
    assert {route.case.kv_dtype for route in manager.routes.routes} == {Dtype.FP8}
    assert {t.dtype for pages in manager.pages.values() for t in tensors_of(pages)} == {torch.float8_e4m3fn}
    assert manager.routes.warnings == ("An nvfp4 KV cache is not supported on SM107: using fp8 instead.",)


@pytest.mark.parametrize(("value", "zeroed"), [(None, True), ("1", True), ("0", False), ("true", False)])
def test_every_kind_of_page_starts_at_zero_unless_that_is_turned_off(monkeypatch, value, zeroed):
    monkeypatch.delenv("TRTLLM_M3_KV_POOL_ZERO_INIT", raising=False)
    if value:
        monkeypatch.setenv("TRTLLM_M3_KV_POOL_ZERO_INIT", value)
    empty = torch.empty

    def dirty(*shape, **options):  # fresh memory is often zero by chance
        tensor = empty(*shape, **options)
        tensor.view(torch.uint8).fill_(0xFF)
        return tensor

    monkeypatch.setattr(torch, "empty", dirty)
    manager = manager_of(*EVERY_KIND, page_size=128)
    manager.allocate(256)
    tensors = [tensor.view(torch.uint8) for pages in manager.pages.values() for tensor in tensors_of(pages)]
    assert len(tensors) == 12
    for tensor in tensors:
        assert tensor[1:].unique().tolist() == [0 if zeroed else 0xFF]
        assert not tensor[0].any()  # it stands for the pages behind a window


def test_every_kind_of_page_takes_the_bytes_that_are_counted():
    manager = manager_of(*EVERY_KIND, page_size=128)
    manager.allocate_pages([3, 5])
    num_bytes = sum(tensor.nbytes for pages in manager.pages.values() for tensor in tensors_of(pages))
    assert num_bytes == manager.paging.bytes_of([4, 6])  # with the null pages
    assert manager.paging.page_bytes[0] == 128 * manager.bytes_per_token


@pytest.mark.parametrize(
    ("specs", "pools", "num_tensors"),
    [
        ([WINDOWED, SPEC] * 2, [0, 0], 2),
        ([WINDOWED, SPEC] * 3 + [SPEC], [0, 0], 4),
        ([WINDOWED, WINDOWED, SPEC], [0, 1], 3),
        ([replace(WINDOWED, head_dim=64, num_kv_heads=4), SPEC], [0, 1], 2),
    ],
)
def test_groups_draw_on_one_pool_where_their_layers_pair_up(specs, pools, num_tensors):
    manager = manager_of(*((spec, Dtype.BF16) for spec in specs))
    manager.allocate(64)
    assert [group.pool for group in manager.paging.groups] == pools
    addresses = {layer: pages.keys.data.data_ptr() for layer, pages in manager.pages.items()}
    assert len(set(addresses.values())) == num_tensors
    for group in manager.paging.groups:
        assert len({addresses[layer] for layer in group.layers}) == len(group.layers)


@pytest.mark.parametrize("max_tokens", [-5, PAGE_SIZE - 1])
def test_less_than_a_page_is_refused_with_a_fix(max_tokens):
    with pytest.raises(
        SetupError, match=r"no room for one sequence.*\nFix: raise --free_gpu_memory_fraction"
    ):
        manager_of(Dtype.BF16).allocate(max_tokens)
