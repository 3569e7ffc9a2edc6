"""The caller's hold on its ranks: it starts their keeper, puts questions to rank 0, and has them ended."""

import logging
import os
import signal
import socket
import struct
import subprocess
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any

from fmha_serve.config.settings import Settings
from fmha_serve.core.errors import FmhaServeError
from fmha_serve.engine.deployment import mapping_of
from fmha_serve.engine.parallel.messages import STOPPED, Inspect, Job, Step, encode
from fmha_serve.engine.parallel.torchrun import places_to_start, torchrun_place

EXIT_WAIT_S = 30
"""For a keeper that is told to stop. It may still be importing torch, and has other machines to tell."""


class RankError(FmhaServeError, RuntimeError):
    """A rank has failed, so all have been ended."""


class RankProcesses:
    """They end with this object, and with this process."""

    def __init__(self, settings: Settings, *, fills_kernel_dir: bool = False) -> None:
        places = places_to_start(mapping_of(settings))
        (self._keeper, keepers_end), (self._first_rank, ranks_end) = Pipe(), Pipe()
        with keepers_end, ranks_end:
            process = start_keeper(keepers_end, ranks_end)
        self._end = weakref.finalize(self, _end, process, self._keeper, os.getpid())
        self._verdict: str | None = None
        self._timeout_s = settings.startup_timeout_s
        self._late = settings.late_start("the ranks were loading or warming up")
        self._is_answer_due = False
        log_level = logging.getLogger("fmha_serve").getEffectiveLevel()
        self._keeper.send((Job(settings, log_level, fills_kernel_dir), places))

    @property
    def have_failed(self) -> bool:
        return self._verdict != STOPPED if self._verdict is not None else self._keeper.poll()

    def set_deadline(self, timeout_s: int) -> None:
        """For each question after the start."""
        self._timeout_s = timeout_s
        self._late = f"The ranks made no progress for {timeout_s} s (stall_timeout_s), and were killed."
        with socket.socket(fileno=os.dup(self._first_rank.fileno())) as link:
            link.setblocking(True)  # whatever default timeout the program has set
            link.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", timeout_s, 0))

    def ask(self, question: Step | Inspect) -> Any:
        """Raises `RankError`. If Ctrl-C ends the wait, the answer is dropped when it comes."""
        if self._is_answer_due or self._verdict is not None:
            self.answer()
        with self._whole_message():
            self._first_rank.send_bytes(encode(question))
            self._is_answer_due = True
        return self.answer()

    def answer(self) -> Any:
        if self._verdict is not None:
            raise RankError(self._verdict or "The engine has been shut down.")
        ready = wait([self._first_rank, self._keeper], self._timeout_s)
        if self._first_rank not in ready:
            raise RankError(self.wait_for_verdict() if ready else self.stop(self._late))
        with self._whole_message():
            self._is_answer_due = False
            return self._first_rank.recv()

    def wait_for_verdict(self) -> str:
        try:
            return self.stop(self._keeper.recv())
        except (EOFError, OSError):
            return self.stop("The process that watched over the ranks has died, and they with it.")

    def stop(self, verdict: str = STOPPED) -> str:
        """Returns once this machine's ranks have ended. The first verdict stands."""
        if self._verdict is None:
            self._verdict = verdict
            with suppress(OSError):
                self._keeper.send(verdict)
            self._end()
            self._first_rank.close()
        return self._verdict

    @contextmanager
    def _whole_message(self) -> Iterator[None]:
        try:
            yield
        except BlockingIOError:
            raise RankError(self.stop(self._late)) from None
        except (EOFError, OSError):
            raise RankError(self.wait_for_verdict()) from None
        except BaseException:
            self.stop("A message to or from the ranks was interrupted, so they were ended.")
            raise


def start_keeper(*links: Connection) -> "subprocess.Popen[bytes]":
    """A new interpreter: a fork could not use CUDA, and multiprocessing would run the caller's script again.

    Its own session keeps a terminal's Ctrl-C from the ranks.
    """
    descriptors = [link.fileno() for link in links]
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "fmha_serve.engine.parallel.keeper", *map(str, descriptors)],
        stdin=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        pass_fds=descriptors,
        start_new_session=True,
    )


def _end(process: "subprocess.Popen[bytes]", keeper: Connection, owner: int) -> None:
    if os.getpid() != owner:  # a fork of the caller is exiting
        return
    with keeper, suppress(OSError):
        keeper.send(STOPPED)
    try:
        process.wait(EXIT_WAIT_S)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def follow_first_rank(settings: Settings) -> None:
    """Under torchrun, every process but the first stays in here, and exits when that one stops."""
    if not torchrun_place() or places_to_start(mapping_of(settings))[0].rank == 0:
        return
    ranks = RankProcesses(settings)
    # Every machine is signalled at once, and these ranks must outlast the first one's drain.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    if verdict := ranks.wait_for_verdict():
        raise RankError(verdict)
    raise SystemExit(0)


@contextmanager
def before_first_rank(settings: Settings) -> Iterator[None]:
    """Under torchrun, an error in here is passed on to the other ranks, which wait for this one."""
    try:
        yield
    except FmhaServeError as error:
        if torchrun_place() and mapping_of(settings).world_size > 1:
            RankProcesses(settings).stop(f"Rank 0: {error}")
        raise
