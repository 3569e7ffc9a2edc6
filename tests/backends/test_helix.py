"""Helix's ranks, run in turn in one process, against attention over whole contexts. On a GPU, if any."""

# ruff: noqa: F811

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fmha_serve.backends.latent import expanding
from fmha_serve.backends.latent.helix import across_ranks
from fmha_serve.backends.latent.kernels.partitions import merge_partitions
from fmha_serve.backends.latent.libraries import LatentSdpa
from fmha_serve.backends.latent.sdpa import SdpaAbsorbed
from fmha_serve.core.batch import NO_SLOT, NULL_PAGE, Batch, BatchLimits
from fmha_serve.core.case import LayerSpec, Role
from fmha_serve.core.device import CPU
from fmha_serve.core.errors import SetupError
from fmha_serve.core.partition import Partition
from fmha_serve.kvcache.manager import CachedLayer, KVCacheManager
from fmha_serve.kvcache.pools import allocate_pools
from fmha_serve.selector.attention import RoutedAttention
from fmha_serve.selector.selector import Selector
from tests.backends.platforms import gpu_on_cpu
from tests.backends.test_latent import (  # noqa: F401
    BF16,
    DEVICE,
    FP8,
    FP8_SCALE,
    LIMITS,
    PREFILL,
    SIZES,
    VERIFY,
    cases,
    is_quick,
    layer,
    long,
    mla,
    pytestmark,
)


@given(
    ranks=st.integers(2, 5),
    page_size=st.integers(1, 4),
    requests=st.lists(st.tuples(st.integers(0, 50), st.integers(1, 9)), min_size=1, max_size=3),
)
def test_page_b_lives_on_rank_b_mod_cp_and_a_bound_counts_the_visible_keys_there(ranks, page_size, requests):
    kv_lens = [cached + new for cached, new in requests]
    pages = [range(100 * (1 + at), 100 * (2 + at)) for at in range(len(requests))]
    batch = Batch.of(VERIFY, ranks * page_size, [new for _, new in requests], kv_lens, pages)
    for rank in range(ranks):
        held = Partition(ranks, rank).with_gaps(batch)
        own, slots, bounds = Partition(ranks, rank).own_keys(held), [], []
        for at, (cached, new) in enumerate(requests):
            here = [key for key in range(cached + new) if key // page_size % ranks == rank]
            slots += [
                pages[at][0] * page_size + here.index(key) if key in here else NO_SLOT
                for key in range(cached, cached + new)
            ]
            bounds += [sum(key <= position for key in here) for position in range(cached, cached + new)]
            page_ids = own.page_ids[own.page_starts[at] : own.page_starts[at + 1]].tolist()
            assert page_ids == (list(pages[at][: -(-len(here) // page_size)]) or [NULL_PAGE])
            assert own.kv_lens[at] == max(1, len(here))
        assert (held.slots.tolist(), own.kv_bounds.tolist()) == (slots, bounds)
        assert own.page_ids.dtype == own.kv_lens.dtype == own.kv_bounds.dtype == np.int32


@pytest.mark.parametrize(("ranks", "heads", "dim"), [(3, 2, 24), (2, 1, 128)])
def test_the_merge_kernel_weighs_large_logits_and_skips_an_empty_partition(ranks, heads, dim):
    torch.manual_seed(0)
    received = torch.randn(ranks, 3, heads, dim + 2, device=DEVICE.torch_name)
    outs, stats = received.tensor_split([dim], 3)
    stats[..., 0] += 200
    stats[..., 1].exp_()
    outs[0, 1], stats[0, 1, :, 0], stats[0, 1, :, 1] = 0, -torch.inf, 0
    out = outs.new_zeros(3, 2 * heads, dim)
    merge_partitions(outs, stats, out[:, heads:])
    sums = stats[..., :1].double().exp() * stats[..., 1:]
    torch.testing.assert_close(out[:, heads:], ((outs * sums).sum(0) / sums.sum(0)).float())
    assert not out[:, :heads].any()


class Rank:
    """A rank's kernel and pages, and its end of the group. What it sends does not depend on what it
    receives, so the second time that all have run, each has had what the others send."""

    def __init__(self, layer, index, everyone, size):
        self.layer, self.index, self.everyone, self.size = layer, index, everyone, size
        case = replace(layer.case, context_ranks=size)
        if case.phase is PREFILL:
            case = replace(case, layer=replace(case.layer, num_heads=case.layer.num_heads // size))
        self.kernel = across_ranks(layer.library.build(case, LIMITS), case.phase, self)
        layouts = {0: layer.pages.layout}
        self.pages = allocate_pools(layouts, 1 + layer.num_pages, case.device, {0: (FP8_SCALE, 1.0)})[0]
        self.sent = {}

    def plan(self, whole):
        """Takes its pages of the batch, under the numbers of the first in each round."""
        pages = np.split(whole.page_ids, whole.page_starts[1:-1])
        for ids in pages:
            for number, source in zip(ids[:: self.size], ids[self.index :: self.size], strict=False):
                self.pages.keys.data[number] = self.layer.pages.keys.data[source]
        page_ids = np.concatenate([ids[:: self.size] for ids in pages])
        batch = replace(whole, page_size=whole.page_size * self.size, page_ids=page_ids)
        self.kernel.plan(Partition(self.size, self.index).with_gaps(batch))

    def run(self, query):
        self.calls, out = 0, self.layer.results(len(query.heads))[0]
        self.kernel.run(query, self.pages, out)
        return out.chunk(self.size, 1)[self.index]

    def from_all(self, values):
        self.calls += 1
        self.sent[self.calls] = values.clone()
        return torch.stack([other.sent.get(self.calls, values) for other in self.everyone])

    def sum(self, values):
        values.copy_(self.from_all(values).sum(0))

    def exchange(self, parts):
        return self.from_all(parts)[:, self.index].contiguous()


def start_ranks(layer, size):
    everyone = []
    everyone += [Rank(layer, index, everyone, size) for index in range(size)]
    return everyone


def run_all(ranks, query):
    for rank in ranks[1:]:
        rank.run(query)
    return torch.cat([rank.run(query) for rank in ranks], 1)


def assert_like_whole_attention(layer, size, requests):
    ranks, batch = start_ranks(layer, size), layer.batch(requests)
    query = layer.queries(batch.num_tokens)
    for rank in ranks:
        rank.plan(batch)
    layer.check(layer.expected(batch, query), run_all(ranks, query))


GENERATION = [(96, SIZES[0], FP8, 128, 1), (16, SIZES[0], BF16, 64, 1), (16, SIZES[0], FP8, 32, 6)]


@cases(GENERATION, [(4, SIZES[0], FP8, 32, 4)])
def test_partitions_merge_into_whole_attention(layer):
    """Short requests leave ranks empty, and in some groups only the later tokens have keys on a rank."""
    page_size, new = layer.case.page_size, layer.case.query_len
    cached = [0, page_size - new // 2, 4 * page_size - 1, *([3000] if DEVICE.is_gpu else [])]
    assert_like_whole_attention(layer, 16 if layer.spec.num_heads == 96 else 4, [(n, new) for n in cached])


@cases([(24, SIZES[0], FP8, 128, 0), (4, SIZES[0], BF16, 32, 0)], [(4, SIZES[0], FP8, 32, 0)], where=is_quick)
@pytest.mark.parametrize("calls", ["one call", "several calls"])
def test_a_prefill_sees_the_keys_of_all_ranks(layer, calls, monkeypatch):
    if calls == "several calls":
        monkeypatch.setattr(expanding, "EXPANDED_BYTES", 0)
    assert_like_whole_attention(layer, 4, [(long(2400), long(300)), (0, long(600)), (0, 1)])


@pytest.mark.gpu
@cases(GENERATION[1:], [], where=lambda library: library.capturable)
def test_a_graph_follows_partitions_that_fill_and_empty(layer):
    ranks, new, size = start_ranks(layer, 2), layer.case.query_len, 3
    query = layer.queries(size * new)

    def plan(cached):
        batch = layer.batch([(length, new) for length in cached], size)
        for rank in ranks:
            rank.plan(batch)
        return batch

    plan([0])
    run_all(ranks, query)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = run_all(ranks, query)
    for cached in ([2900, 0, layer.case.page_size - 1], [1]):
        batch, real = plan(cached), slice(len(cached) * new)
        graph.replay()
        layer.check([part[real] for part in layer.expected(batch, query)], out[real])


def manager(layers, ranks, chain=None, device=CPU):
    cached = [CachedLayer(index, spec, BF16) for index, spec in enumerate(layers)]
    return KVCacheManager(cached, 16, device, Selector(chain), 2, ranks)


def self_test(ranks):
    alone = SimpleNamespace(context=SimpleNamespace(size=ranks, index=0))  # it can say nothing to the others
    RoutedAttention(manager([mla(4)], ranks), BatchLimits(4, 24, 200), ranks=alone).self_test()


def test_a_rank_allocates_its_share_of_each_token():
    sizes = []
    for ranks in (1, 4):
        cache = manager([mla(4)] * 3, ranks)
        cache.allocate(1024)
        assert cache.allocator.reserve_up_to(cache.allocator.lease(), 5000) == 1024
        sizes.append(sum(pages.keys.data[1:].nbytes for pages in cache.pages.values()))
        assert (
            sizes[-1] == 1024 * cache.bytes_per_token == cache.paging.bytes_of(cache.paging.pages_for(1024))
        )
    assert sizes == [1024 * 3 * 576 * 2, 256 * 3 * 576 * 2]


def test_other_kinds_of_layer_are_refused_by_name():
    layers = [mla(4), mla(4), LayerSpec(4, 2, 32, role=Role.DRAFT)]
    with pytest.raises(SetupError, match=r"not the draft model's gqa layers \(2\)"):
        manager(layers, 2)


@pytest.mark.parametrize(
    ("ability", "words"), [("takes_bounds", "bound"), ("gives_statistics", "statistics")]
)
def test_a_library_without_bounds_or_statistics_is_passed_over(monkeypatch, ability, words):
    monkeypatch.setattr(LatentSdpa, ability, False)
    alone, split = (manager([mla(4)], ranks, "sdpa,native", gpu_on_cpu(90)).routes.routes for ranks in (1, 2))
    assert {route.library for route in alone} == {"sdpa"}
    assert all(route.library == "native" and words in route.passed_over["sdpa"][0] for route in split)


@pytest.mark.parametrize("fault", ["no bounds", "statistics in base 2", "NaN where it has no key"])
def test_the_self_test_stops_a_library_that_is_wrong_only_under_helix(monkeypatch, fault):
    self_test(2)
    plan, run = SdpaAbsorbed.plan, SdpaAbsorbed.run

    def run_wrongly(self, query, pages, out, stats):
        run(self, query, pages, out, stats)
        if stats is not None and fault == "statistics in base 2":
            stats[..., 0] /= np.log(2)
        elif stats is not None:
            out[stats[..., 1] == 0] = torch.nan

    if fault == "no bounds":
        monkeypatch.setattr(SdpaAbsorbed, "plan", lambda self, it: plan(self, replace(it, kv_bounds=None)))
    else:
        monkeypatch.setattr(SdpaAbsorbed, "run", run_wrongly)
    self_test(1)
    with pytest.raises(SetupError, match=r"verify.* is wrong"):
        self_test(2)
