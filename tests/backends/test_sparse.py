"""The libraries for sparse layers against their definition. Without a GPU, the kernels are interpreted."""

from dataclasses import replace

import pytest
import torch

from fmha_serve.backends.msa import MsaDecode, MsaPrefill, SparseSdpa, picker, plan, tiling
from fmha_serve.core.batch import Batch, BatchLimits
from fmha_serve.core.case import AttentionCase, BlockSparsity, Dtype, LayerKind, LayerSpec, Phase
from fmha_serve.core.device import describe_gpu, detect_device
from tests.backends import deployed
from tests.backends.deployed import Request
from tests.backends.platforms import Platform, gpu_on_cpu, interpret_kernels
from tests.backends.sparse_layer import SparseLayer, with_rule

PREFILL, DECODE, VERIFY = Phase
M3 = LayerSpec(64, 4, 128, kind=LayerKind.SPARSE, sparsity=BlockSparsity(128, 128, 16))
SMALL = with_rule(replace(M3, num_heads=6, num_kv_heads=2), top_blocks=3)

DEVICE, MSA = detect_device(), "msa_prefill,msa_decode"
SDPA = Platform("sdpa", DEVICE)
KERNELS = Platform(MSA, DEVICE)
if not DEVICE.is_gpu:
    KERNELS = Platform(MSA, gpu_on_cpu(90), interpret_kernels, dtype=Dtype.FP16)
PORTABLE = replace(KERNELS, device=replace(KERNELS.device, sm=80))
both_libraries = pytest.mark.parametrize("platform", [SDPA, KERNELS], ids=["sdpa", "msa"])
FORMATS = [(Dtype.BF16, None), (Dtype.FP8, Dtype.FP8), (Dtype.NVFP4, Dtype.FP8), (Dtype.FP8_NVFP4, None)]


@pytest.fixture
def deploy(monkeypatch):
    def make(platform=KERNELS, layer=SMALL, kv_dtype=Dtype.BF16, capacity=4096):
        platform.prepare(monkeypatch)
        return SparseLayer(platform, layer, kv_dtype, capacity)

    return make


@both_libraries
@pytest.mark.parametrize(("kv_dtype", "index_dtype"), FORMATS)
def test_a_mixed_step_matches_the_reference(deploy, platform, kv_dtype, index_dtype):
    layer = deploy(platform, with_rule(SMALL, index_dtype=index_dtype), kv_dtype)
    # Choosing starts at 384, within the second request. The last one crosses into a new block.
    prompts = [(Request(), 2), (layer.cached(382), 3), (layer.cached(895), 2)]
    layer.step({PREFILL: prompts, DECODE: [(layer.cached(1000), 1), (layer.cached(5), 1)]})


@pytest.mark.parametrize(("kv_dtype", "index_dtype"), [FORMATS[0], FORMATS[2]])
def test_the_kernels_for_other_architectures_match_the_reference(deploy, kv_dtype, index_dtype):
    spec, cached, new = (M3, 3000, 500) if DEVICE.is_gpu else (SMALL, 895, 2)
    layer = deploy(PORTABLE, with_rule(spec, index_dtype=index_dtype), kv_dtype)
    layer.step({PREFILL: [(layer.cached(cached), new)]})


def test_prompts_that_leave_no_block_out_need_no_selection(deploy, monkeypatch):
    layer = deploy()
    layer.step({PREFILL: [(layer.cached(383), 2)]})
    monkeypatch.delattr(picker.BlockPicker, "pick")
    layer.step({PREFILL: [(layer.cached(382), 2), (Request(), 3)]})


@both_libraries
def test_each_draft_token_picks_for_itself(deploy, platform):
    layer = deploy(platform)
    layer.step({VERIFY: [(layer.cached(1022), 4)]})


@both_libraries
def test_initial_and_local_blocks_are_always_picked(deploy, platform):
    layer = deploy(platform, with_rule(SMALL, top_blocks=4, initial_blocks=1, local_blocks=2))
    layer.step({PREFILL: [(layer.cached(1500), 2)], DECODE: [(layer.cached(1400), 1)]})


@both_libraries
def test_the_lower_of_equal_blocks_wins(deploy, platform, monkeypatch):
    monkeypatch.setattr(tiling, "select_piece", lambda case: 16)
    layer = deploy(platform, capacity=6000)
    # Blocks repeat, in every piece of the scores, so the best one always has equals.
    pattern = layer.index_keys(5 * 128)
    layer.index_keys = lambda tokens: pattern.repeat(10, 1, 1)[:tokens]
    layer.step({PREFILL: [(layer.cached(5500), 3)]})


def test_tokens_whose_scores_or_parts_do_not_fit_at_once_take_turns(deploy, monkeypatch):
    monkeypatch.setattr(plan, "MAX_CHUNK_TOKENS", 4)
    monkeypatch.setattr(picker, "SCORE_BYTES", 0)
    layer = deploy()
    prompts = [(layer.cached(700), 3), (layer.cached(800), 3)]
    layer.step({PREFILL: prompts, VERIFY: [(layer.cached(cached), 4) for cached in (600, 0)]})


def test_a_padded_step_serves_each_phase_in_its_own_rows(deploy):
    layer = deploy()
    layer.step({PREFILL: [(layer.cached(700), 3)], DECODE: [(layer.cached(900), 1)]}, pad_to=8)


def test_prefill_gives_the_same_bits_however_it_is_chunked(deploy):
    spec, cached, new = (M3, 1500, 6000) if DEVICE.is_gpu else (SMALL, 637, 5)
    layer = deploy(layer=spec, capacity=8192)
    request = layer.cached(cached)
    whole, query = layer.grow(PREFILL, [(request, new)]), layer.query(new)

    def read(batch, tokens):
        layer.attention.plan([batch])
        return layer.read(query[tokens])

    chunks = [
        read(Batch.of(PREFILL, 128, [end - start], [cached + end], [request.pages]), slice(start, end))
        for start, end in ((0, new // 3), (new // 3, new))
    ]
    assert torch.equal(torch.cat(chunks), read(whole, slice(None)))


@pytest.mark.filterwarnings("ignore:All-NaN slice")
def test_nan_queries_harm_no_other_request(deploy):
    layer = deploy()
    prefix = layer.cached(640)
    for phase in (PREFILL, DECODE):
        rows = [(layer.cached(3, after=prefix), 1) for _ in range(2)]
        query = layer.query(2)
        query.heads[1], query.index_heads[1] = torch.nan, torch.nan
        layer.attention.plan([layer.grow(phase, rows)])
        layer.check({phase: rows[:1]}, query, layer.read(query))


@both_libraries
def test_the_self_test_passes(deploy, platform):
    if platform is KERNELS and not DEVICE.is_gpu:
        pytest.skip("takes minutes under the interpreter")
    deploy(platform, M3 if DEVICE.is_gpu else SMALL, Dtype.NVFP4).attention.self_test()


@pytest.mark.parametrize(
    ("library", "layer", "reason"),
    [
        (SparseSdpa, replace(M3, window=4096), "no window"),
        (SparseSdpa, with_rule(M3, initial_blocks=16), "among the top 16"),
        (MsaPrefill, with_rule(M3, block_size=64), "blocks of 128 keys, not 64"),
        (MsaPrefill, with_rule(M3, top_blocks=64), "at most 32 blocks"),
        (MsaDecode, M3, "serves decode or verify, not prefill"),
    ],
)
def test_a_refusal_names_the_limit(library, layer, reason):
    (refusal,) = library().refusals(AttentionCase(layer, PREFILL, 128, Dtype.FP8, describe_gpu(90)))
    assert reason in refusal.reason


@pytest.mark.gpu
@pytest.mark.parametrize(("kv_dtype", "index_dtype"), FORMATS)
def test_long_requests_match_the_reference_at_full_width(deploy, kv_dtype, index_dtype):
    layer = deploy(layer=with_rule(M3, index_dtype=index_dtype), kv_dtype=kv_dtype, capacity=200_000)
    longest = layer.cached(165_000)
    prompts = [(Request(), 4500), (longest, 300), (layer.cached(2000), 97)]
    others = [layer.cached(cached) for cached in (2047, 16383, 640, 0)]
    layer.step({PREFILL: prompts, DECODE: [(request, 1) for request in others]})
    for phase, new in ((DECODE, 1), (VERIFY, 4)):
        layer.step({phase: [(request, new) for request in (*others, longest)]})


@pytest.mark.gpu
@pytest.mark.parametrize("padded", [False, True], ids=["verify", "mixed"])
def test_a_graph_replays_other_lengths_as_an_eager_step_runs_them(deploy, padded):
    layer = deploy(layer=with_rule(M3, index_dtype=Dtype.FP8), kv_dtype=Dtype.FP8, capacity=100_000)
    query, graph = layer.query(256 if padded else 16), torch.cuda.CUDAGraph()
    for lengths in ((10, 20, 30), (40_000, 3000), (127, 9000, 2046, 20_000)):
        rows = {PREFILL: [(layer.cached(lengths[-1]), 50 * len(lengths))]} if padded else {}
        rows[VERIFY] = [(layer.cached(cached), 4) for cached in lengths]
        batches = [layer.grow(phase, each, None if padded else 4) for phase, each in rows.items()]
        layer.attention.plan(batches, 256 if padded else None)
        eager = layer.read(query)
        if lengths[0] == 10:
            with torch.cuda.graph(graph):
                out = layer.read(query)
        graph.replay()
        real = sum(new for each in rows.values() for _, new in each)
        assert torch.equal(out[:real], eager[:real])
        layer.check(rows, query, out)


@pytest.mark.gpu
def test_a_million_tokens_are_served_from_bounded_scratch(deploy, monkeypatch):
    monkeypatch.setattr(deployed, "LIMITS", BatchLimits(256, 16384, 1 << 20))
    before = torch.cuda.memory_allocated()
    one_rank = with_rule(replace(M3, num_heads=8, num_kv_heads=1), index_dtype=Dtype.FP8)
    layer = deploy(layer=one_rank, kv_dtype=Dtype.FP8, capacity=1 << 20)
    sides = layer.pages.keys, layer.pages.values, layer.pages.index_keys
    assert torch.cuda.memory_allocated() - before - sum(side.data.nbytes for side in sides) < 320 << 20
    request = layer.cached((1 << 20) - 105)
    for phase, new in ((PREFILL, 100), (VERIFY, 4), (DECODE, 1)):
        layer.step({phase: [(request, new)]})


@pytest.mark.gpu
def test_pages_beyond_four_gibibytes_are_reached(deploy):
    layer = deploy(layer=M3, capacity=4_220_000)
    layer.free_pages.sort()
    layer.step({PREFILL: [(layer.cached(3000), 40)], DECODE: [(layer.cached(3000), 1)]})
