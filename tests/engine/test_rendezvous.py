"""How machines meet and watch each other, with a store in this process for torchrun's."""

import pytest
import torch.distributed as dist

from fmha_serve.engine.parallel import rendezvous
from fmha_serve.engine.parallel.torchrun import Place
from tests.server.process import wait_for

FIRST_OF_TWO = Place(rank=0, world_size=2, local_rank=0, local_size=1)


@pytest.fixture
def store(monkeypatch):
    store = dist.HashStore()
    monkeypatch.setattr(rendezvous, "_torchrun_store", lambda purpose: store)
    monkeypatch.setattr(rendezvous, "torchrun_place", lambda: FIRST_OF_TWO)
    return store


@pytest.mark.parametrize(
    ("beats", "verdict"),
    [(0, "Rank 1 has not joined within 0.1 s"), (1, "Rank 1 has been silent for 0.05 s")],
)
def test_a_machine_that_never_joins_or_falls_silent_is_named_to_all(store, monkeypatch, beats, verdict):
    for name, seconds in {"BEAT_S": 0.01, "SILENCE_S": 0.05, "ARRIVAL_S": 0.1}.items():
        monkeypatch.setattr(rendezvous, name, seconds)
    store.add("beats/1", beats)
    first = rendezvous.OtherKeepers(FIRST_OF_TWO)
    wait_for(lambda: store.check(["informed"]))
    late = rendezvous.OtherKeepers(Place(1, 2, 0, 1))
    assert first.verdict.startswith(verdict)
    assert late.agree_on("Another fault.") == first.verdict


def test_a_wrong_interface_is_named_with_its_fix(store, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "no-such-device")
    with pytest.raises(ConnectionError, match="set GLOO_SOCKET_IFNAME"):
        rendezvous.join_ranks(FIRST_OF_TWO)
