"""The process that forks a caller's ranks, and ends them all as soon as there is a verdict.

It takes no part in a collective, so nothing that holds a rank up can hold it up. Under torchrun each rank
has a keeper, and they agree on one verdict.
"""

import logging
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe, wait
from multiprocessing.process import BaseProcess
from typing import NamedTuple

from fmha_serve.engine.child_process import end_with, fate_of, ignore_stop_signals, limit_malloc_arenas
from fmha_serve.engine.parallel.messages import Job
from fmha_serve.engine.parallel.rank import Failure, run_rank
from fmha_serve.engine.parallel.rendezvous import OtherKeepers
from fmha_serve.engine.parallel.torchrun import Place

logger = logging.getLogger(__name__)

TICK_S = 0.5
ECHO_WAIT_S = 2.0
"""A rank's death raises errors in the others. An unexpected error waits this long for such a cause."""

KILL_WAIT_S = 10


class _Rank(NamedTuple):
    number: int
    process: BaseProcess
    failures: Connection


def keep(caller: Connection, first_rank: Connection) -> None:
    """`first_rank` is for rank 0 to answer the caller on."""
    ignore_stop_signals()
    limit_malloc_arenas()
    parent = os.getppid()
    job, places = caller.recv()
    with tempfile.TemporaryDirectory(prefix="fmha-serve-") as folder:
        tempfile.tempdir = folder  # ranks are killed, so they clear nothing away
        with first_rank:
            ranks = [_fork(job, place, caller, first_rank) for place in places]
        others = OtherKeepers(places[0]) if len(places) < places[0].world_size else None
        verdict = _watch(ranks, caller, parent, others)
        if others:
            verdict = others.agree_on(verdict)  # first, or the others would find these ranks dead
        for rank in ranks:
            rank.process.kill()
        for rank in ranks:
            rank.process.join(KILL_WAIT_S)
    with suppress(OSError):
        caller.send(verdict)


def _fork(job: Job, place: Place, caller: Connection, first_rank: Connection) -> _Rank:
    failures, to_keeper = Pipe(duplex=False)
    keeper = os.getpid()

    def main() -> None:
        caller.close()
        if place.rank:
            first_rank.close()
        if end_with(keeper):
            to_keeper.send(run_rank(job, place, first_rank))
            while True:  # its exit would raise errors in the others, which could hide this one
                time.sleep(TICK_S)

    process = multiprocessing.get_context("fork").Process(target=main, name=f"rank {place.rank}")
    with to_keeper:
        process.start()
    return _Rank(place.rank, process, failures)


def _watch(ranks: Sequence[_Rank], caller: Connection, parent: int, others: OtherKeepers | None) -> str:
    unexpected: Failure | None = None
    deadline = float("inf")
    while time.monotonic() < deadline:
        ready = wait([caller, *(rank.failures for rank in ranks)], TICK_S)
        if others and others.verdict is not None:
            return others.verdict
        if caller in ready or os.getppid() != parent:
            with suppress(EOFError, OSError):
                if caller.poll():
                    return str(caller.recv())
            return f"The process that started rank {ranks[0].number} has died."
        for number, process, failures in ranks:
            if failures not in ready:
                continue
            try:
                failure: Failure = failures.recv()
            except EOFError:
                process.join(KILL_WAIT_S)
                return f"Rank {number} {fate_of(process.exitcode)}."
            if failure.traceback is None:
                return failure.message
            if unexpected is None:
                unexpected, deadline = failure, time.monotonic() + ECHO_WAIT_S
    assert unexpected
    logger.error("%s", unexpected.traceback)
    return unexpected.message


if __name__ == "__main__":
    keep(*(Connection(int(descriptor)) for descriptor in sys.argv[1:]))
    os._exit(0)  # torch takes a second to unload, and a thread may wait for a store that has gone
