"""Where ranks find each other, and how the keepers of several machines come to one verdict."""

import logging
import os
import sys
import tempfile
import threading
import time
from datetime import timedelta

import torch.distributed as dist
from torch._C._distributed_c10d import FileStore, PrefixStore, Store, TCPStore  # where their types are

from fmha_serve.engine.parallel.torchrun import Place, torchrun_place

logger = logging.getLogger(__name__)

FOREVER = timedelta(days=3650)
"""An idle rank waits for the next step, and a quick one for the others to load. Keepers set deadlines."""

BEAT_S = 0.5
SILENCE_S = 30
"""A keeper that has not beaten for this long has lost its machine or its network."""

ARRIVAL_S = 600
"""For a first beat. A cold machine can take minutes to import torch."""

AGREEMENT_S = 3
_LOOPBACK = "lo" if sys.platform == "linux" else "lo0"


def join_ranks(place: Place) -> None:
    """Makes the default process group, over gloo. Ranks of one machine listen on loopback alone."""
    if place.local_size == place.world_size:
        os.environ.update(GLOO_SOCKET_IFNAME=_LOOPBACK, NCCL_SOCKET_IFNAME=_LOOPBACK)
    if torchrun_place():
        logger.info("Waiting for all %d ranks to join ...", place.world_size)
        store = _torchrun_store("ranks")
    else:
        store = FileStore(os.path.join(tempfile.gettempdir(), "rendezvous"), place.world_size)
    try:
        dist.init_process_group(
            "gloo", store=store, rank=place.rank, world_size=place.world_size, timeout=FOREVER
        )
    except RuntimeError as error:
        if place.local_size == place.world_size:
            raise
        # Not a setup error, which would be reported at once: the cause may be another rank's death.
        raise ConnectionError(
            "It cannot connect to the other ranks. On every machine, set GLOO_SOCKET_IFNAME and "
            "NCCL_SOCKET_IFNAME to the interface that reaches the others, and open its ports to them."
        ) from error


def _torchrun_store(purpose: str) -> Store:
    host, port, attempt = (
        os.environ[name] for name in ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RESTART_COUNT")
    )
    store = TCPStore(host, int(port), is_master=False, timeout=timedelta(seconds=ARRIVAL_S))
    return PrefixStore(f"fmha-serve/{attempt}/{purpose}", store)


class OtherKeepers:
    """Each keeper beats in torchrun's store, and listens for the next one's beat and for a verdict.

    A thread does that, since a call to a machine that has gone may never return.
    """

    def __init__(self, place: Place) -> None:
        self._place = place
        self._proposal: str | None = None
        self._verdict: str | None = None
        self._is_proposed = threading.Event()
        self._reached_at = time.monotonic()
        self._thread = threading.Thread(target=self._run, name="keepers", daemon=True)
        self._thread.start()

    @property
    def verdict(self) -> str | None:
        if self._verdict is None and time.monotonic() - self._reached_at > SILENCE_S:
            return self._store_is_lost
        return self._verdict

    def agree_on(self, proposal: str) -> str:
        """Gives the first verdict that any keeper came to, once all have it or `AGREEMENT_S` is over."""
        self._proposal = proposal
        self._is_proposed.set()
        self._thread.join(AGREEMENT_S)
        return proposal if self._verdict is None else self._verdict

    @property
    def _store_is_lost(self) -> str:
        return f"Rank {self._place.rank} has lost torchrun's store at {os.environ['MASTER_ADDR']}."

    def _run(self) -> None:
        try:
            store = _torchrun_store("keepers")
            # Prefixed, since the store takes an empty value for none.
            proposal = "=" + self._listen(store)
            self._verdict = store.compare_set("verdict", "", proposal).decode()[1:]
            store.add("informed", 1)
            while store.add("informed", 0) < self._place.world_size:  # the store may end with this process
                time.sleep(BEAT_S / 10)
        except dist.DistError:
            if self._verdict is None and self._proposal is None:
                self._verdict = self._store_is_lost

    def _listen(self, store: Store) -> str:
        """Returns a proposal as soon as there is one, or is a verdict."""
        rank, watched = self._place.rank, (self._place.rank + 1) % self._place.world_size
        beats, silence_s = 0, 0.0  # counted in beats, so that a pause of this process is not held against it
        while not self._is_proposed.is_set() and not store.check(["verdict"]):
            store.add(f"beats/{rank}", 1)
            before, beats = beats, store.add(f"beats/{watched}", 0)
            self._reached_at = time.monotonic()
            silence_s = silence_s + BEAT_S if beats == before else 0
            if beats and silence_s >= SILENCE_S:
                return f"Rank {watched} has been silent for {SILENCE_S} s: its machine or network has failed."
            if silence_s >= ARRIVAL_S:
                return f"Rank {watched} has not joined within {ARRIVAL_S} s. See the log of its machine."
            self._is_proposed.wait(BEAT_S)
        return self._proposal or ""
