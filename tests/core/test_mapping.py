"""Layouts, and that the shares which they give add up to the whole."""

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from fmha_serve.core.case import LayerKind, LayerSpec
from fmha_serve.core.collectives import Group, Pass
from fmha_serve.core.errors import ConfigError
from fmha_serve.core.mapping import Axis, Mapping, Share
from fmha_serve.engine.graphs import cuda_recorder
from tests.models.thread_ranks import R1_LAYOUTS, every_rank, layout, on_every_rank


@pytest.mark.parametrize("name", ["tp1", *R1_LAYOUTS, "tp2_pp2", "tp1_cp16_moetp4_ep4", "dep2_cp2"])
def test_a_layout_has_the_name_that_made_it(name):
    assert layout(name).name == name


def test_a_default_that_is_stated_is_the_same_layout():
    assert Mapping.of(4, moe_tp=4, moe_ep=1) == Mapping.of(4)
    assert Mapping.of(4, attention_dp=True, moe_ep=4) == Mapping.of(4, attention_dp=True)
    assert Mapping.of(1, attention_dp=True) == Mapping()


@pytest.mark.parametrize("sizes", [{"moe_ep": 3}, {"moe_ep": 8}, {"moe_tp": 8}, {"moe_tp": 2, "moe_ep": 4}])
def test_a_split_of_the_experts_must_cover_the_ranks(sizes):
    with pytest.raises(ConfigError, match="context_parallel_size, which is 4"):
        Mapping.of(4, **sizes)


@given(st.integers(1, 3000), st.integers(1, 16), st.sampled_from([1, 8, 32, 128]))
def test_shares_tile_the_whole_evenly_and_cut_no_unit(whole, ways, unit):
    shares = [Share.split(whole, ways, index, unit) for index in range(ways)]
    assert [member for share in shares for member in share.members] == list(range(whole))
    assert all(share.start % unit == 0 for share in shares if share)
    assert len(shares[0]) == max(map(len, shares)) < whole / ways + unit


def test_kv_heads_follow_their_query_heads_and_are_replicated_when_too_few():
    spec = LayerSpec(16, 2, 64)
    assert [each.kv_heads(spec).start for each in every_rank("tp4")] == [0, 0, 1, 1]
    assert layout("tp4").layer(spec) == LayerSpec(4, 1, 64)
    assert layout("dep4").layer(spec) == spec


def test_ranks_that_share_a_context_attend_alike_and_each_project_a_part():
    spec, recurrent = LayerSpec(8, 2, 64), LayerSpec(8, 8, 64, kind=LayerKind.RECURRENT)
    ranks = every_rank("tp2_cp2")
    assert [each.heads(spec).members for each in ranks] == [range(4)] * 2 + [range(4, 8)] * 2
    for each in ranks:
        own = Share(8, 2 * each.rank, 2 * each.rank + 2)
        assert each.merged_heads(spec) == each.heads(recurrent) == own


@pytest.mark.parametrize(
    ("name", "fix"), [("tp4", "Use one of 1, 2, 3, 6, 12,"), ("tp1_cp8", "Use a size that divides 12")]
)
def test_heads_that_do_not_split_are_refused_with_the_sizes_that_do(name, fix):
    with pytest.raises(ConfigError, match=fix):
        layout(name).layer(LayerSpec(12, 6, 64))


def test_groups():
    groups = {axis: layout("dep2_cp2_pp2").at(6).group(axis) for axis in Axis}
    assert groups == {Axis.TENSOR: (6, 7), Axis.CONTEXT: (6, 7), Axis.DATA: (4, 6), Axis.PIPELINE: (2, 6)}
    assert layout("tp2_cp2").groups(Axis.CONTEXT) == [(0, 1), (2, 3)]
    assert layout("tp2_cp2").groups(Axis.TENSOR) == [(0, 1, 2, 3)]


def test_collectives():
    device = "cuda" if torch.cuda.is_available() else "cpu"

    def work(ranks):
        group = ranks.tensor
        own = torch.tensor([[1], [2]], dtype=torch.bfloat16, device=device) * 10**group.index
        total, sent, received = own.clone(), own.clone(), own.clone()
        group.sum(total)
        group.broadcast(sent, 1)
        if group.index:
            group.receive(received, 0)
        else:
            group.send(own + 1, 1)
        results = total, sent, received, group.gather(own), group.sum_parts(own), group.exchange(own)
        return [each.flatten().tolist() for each in results]

    assert on_every_rank("tp2", work) == [
        [[11, 22], [10, 20], [1, 2], [1, 2, 10, 20], [11], [1, 10]],
        [[11, 22], [10, 20], [2, 3], [1, 2, 10, 20], [22], [2, 20]],
    ]


@pytest.mark.gpu
def test_a_graph_holds_nccls_collectives():
    """With one member, since NCCL takes no two on one card."""
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        group = Group((0,), 0, dist.new_group([0], backend="nccl"), Pass())
        values = torch.ones(1, 8, dtype=torch.bfloat16, device="cuda")

        def launch(outside=None):
            return group.sum_parts(group.exchange(group.gather(values + 1)))

        replay = cuda_recorder()(launch, is_warm=False)
        values.fill_(4)
        assert replay().tolist() == [[5] * 8]
        del replay  # a communicator cannot close while a graph holds it
    finally:
        dist.destroy_process_group()
