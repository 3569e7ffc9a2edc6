"""Who serves an MLA layer on each architecture, and what a setup error says where nobody may."""

from contextlib import nullcontext

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fmha_serve.backends.latent.chunks import chunks_of
from fmha_serve.core.batch import Batch, BatchLimits
from fmha_serve.core.case import Dtype, LayerKind, LayerSpec, Phase
from fmha_serve.core.errors import SetupError
from fmha_serve.kvcache.manager import CachedLayer, KVCacheManager
from fmha_serve.selector.attention import RoutedAttention
from fmha_serve.selector.selector import Selector
from tests.backends import latent_doubles
from tests.backends.platforms import gpu_on_cpu
from tests.backends.test_latent import BF16, FP8, mla, pytestmark  # noqa: F401

TRTLLM_GEN = "flashinfer_trtllm_gen"
LIMITS = BatchLimits(max_requests=6, max_tokens=48, max_seq_len=200)


def manager(chain, sm, heads=16, kv_dtype=BF16, page_size=32):
    return KVCacheManager(
        [CachedLayer(0, mla(heads), kv_dtype)], page_size, gpu_on_cpu(sm), Selector(chain), 3
    )


@pytest.mark.parametrize(
    ("deployment", "prefill", "generation", "rounds"),
    [
        ((None, 90, 128, FP8), "native", "native", False),
        (("flashinfer", 90, 128, FP8), "flashinfer_mla", "flashinfer_mla", False),
        ((None, 100, 128, BF16), TRTLLM_GEN, TRTLLM_GEN, False),
        ((None, 103, 12, FP8, 64), TRTLLM_GEN, TRTLLM_GEN, True),
        ((None, 100, 96), TRTLLM_GEN, "native", False),
        ((None, 107, 16, FP8, 64), "native", "native", False),
        ((None, 107, 16, FP8, 128), TRTLLM_GEN, "native", False),
        (("+prims_ts", 107, 96, FP8, 128), "prims_ts", "prims_ts", True),
        (("+prims_ts", 90), "native", "native", False),
    ],
)
def test_routes(deployment, prefill, generation, rounds):
    found = {
        each.case.phase: (each.library, each.rounds_queries) for each in manager(*deployment).routes.routes
    }
    generating = generation, rounds
    assert found == {Phase.PREFILL: (prefill, False), Phase.DECODE: generating, Phase.VERIFY: generating}


@pytest.mark.parametrize(
    ("deployment", "reason", "num_faults"),
    [
        (("prims_ts", 90), "needs SM100, SM103 or SM107, not SM90", 3),
        ((TRTLLM_GEN, 100, 96), "up to 64 MLA heads", 2),
        ((TRTLLM_GEN, 100, 16, BF16, 128), "not 128 (--set kv_cache_config.tokens_per_block=64)", 2),
        (("flashinfer_mla", 80, 16, FP8), "only on SM90, with bf16 queries (--kv_cache_dtype bf16)", 2),
        ((None, 90, 16, Dtype.NVFP4), "not nvfp4 (--kv_cache_dtype bf16)", 3),
    ],
)
def test_what_the_listed_libraries_cannot_serve_stops_the_setup(deployment, reason, num_faults):
    with pytest.raises(SetupError) as error:
        manager(*deployment)
    assert [reason in fault for fault in error.value.faults] == [True] * num_faults


@pytest.mark.parametrize("page_size", [64, 128])
def test_on_sm107_trtllm_gen_says_that_no_page_size_lets_it_decode(page_size):
    with pytest.raises(SetupError, match="has no page size for MLA in decode on SM107") as error:
        manager(TRTLLM_GEN, 107, page_size=page_size)
    assert "tokens_per_block=64" not in str(error.value)
    assert not any("tokens_per_block" in fault for fault in error.value.faults if "has no page" in fault)


@pytest.mark.parametrize(
    ("chain", "served"),
    [("prims_ts", ["prims_ts", "native"]), ("prims_ts,sdpa", ["prims_ts", "sdpa"]), ("-native", None)],
)
def test_a_list_with_no_recurrent_library_leaves_those_layers_their_default(chain, served):
    recurrent = LayerSpec(4, 4, 128, kind=LayerKind.RECURRENT, conv_taps=4)
    layers = [CachedLayer(0, mla(16), BF16), CachedLayer(1, recurrent, BF16)]
    with nullcontext() if served else pytest.raises(SetupError, match="layer 1"):
        routes = KVCacheManager(layers, 128, gpu_on_cpu(107), Selector(chain), 0).routes.routes
        assert {(*route.layers, route.library) for route in routes} == set(enumerate(served))


def test_the_start_up_runs_trtllm_gen_at_every_batch_size(monkeypatch):
    calls = latent_doubles.install_trtllm_gen(monkeypatch)
    RoutedAttention(manager(TRTLLM_GEN, 100, 2, FP8), LIMITS).self_test()
    generating = {(call.max_q_len, call.batch_size) for call in calls if hasattr(call, "key_cache")}
    assert generating == {(query_len, size) for query_len in (1, 4) for size in range(1, 7)}


def test_prims_ts_compiles_no_other_kernel_after_the_start_up(monkeypatch):
    compiled = latent_doubles.install_prims_ts(monkeypatch)
    attention = RoutedAttention(manager("prims_ts", 107, 2), LIMITS)
    attention.self_test()
    at_start = list(compiled)
    assert {("context", "causal"), ("context", "dense")} <= set(at_start)
    for size in range(1, 7):
        attention.plan([Batch.of(Phase.DECODE, 32, [1] * size, [9] * size, [[0]] * size)])
    assert compiled == at_start


@given(st.lists(st.tuples(st.integers(0, 90), st.integers(1, 9)), min_size=1, max_size=6), st.integers(0, 70))
def test_chunks_are_bounded_and_give_each_request_each_of_its_keys_once(requests, spare):
    query_lens, kv_lens = [new for _, new in requests], [cached + new for cached, new in requests]
    pages = np.arange(1, 1 + 7 * len(requests))[::-1].reshape(-1, 7).tolist()
    batch, max_keys = Batch.of(Phase.PREFILL, 16, query_lens, kv_lens, pages), sum(query_lens) + spare
    chunks, seen = list(chunks_of(batch, max_keys)), {start: [] for start in batch.query_starts[:-1]}
    assert len(chunks) == -(-sum(kv_lens) // max_keys)
    for (own_lens, counts, causal), tokens, slots in [*chunks[1:], chunks[0]]:
        assert len(slots) <= max_keys and causal == (slots is chunks[0].slots)
        starts = tokens.start + np.cumsum(own_lens) - own_lens
        for start, part in zip(starts, np.split(slots, np.cumsum(counts)[:-1]), strict=True):
            seen[start] += part.tolist()
    wanted = [
        [own[at // 16] * 16 + at % 16 for at in range(n)] for own, n in zip(pages, kv_lens, strict=True)
    ]
    assert list(seen.values()) == wanted
