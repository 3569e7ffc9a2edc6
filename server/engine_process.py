"""Starts the engine's process, waits for it to be ready, and makes sure that it ends with this one."""

import atexit
import faulthandler
import logging
import multiprocessing
import os
import signal
import socket
import time
from collections import deque
from multiprocessing.connection import wait
from typing import Self, TypeVar

from fmha_serve.config.settings import Settings
from fmha_serve.core.errors import FmhaServeError
from fmha_serve.engine.child_process import end_with, fate_of, ignore_stop_signals, limit_malloc_arenas
from fmha_serve.engine.parallel.processes import RankError
from fmha_serve.server import link

logger = logging.getLogger(__name__)

EXIT_WAIT_S = 5
"""How long an engine that was told to stop may take, before it is killed."""

_LOG_STACKS = signal.SIGUSR1
"""The engine writes where each of its threads stands, and ends."""

_STAGES = {
    link.Planned: "the engine was reading the model's config",
    link.Ready: "the engine was loading or warming up",
}

Expected = TypeVar("Expected", link.Planned, link.Ready)


class EngineProcess:
    """Make it in the main thread before torch is imported: it forks, so the engine starts at once."""

    def __init__(self, settings: Settings, listener: socket.socket) -> None:
        self.connection, theirs = socket.socketpair()
        self.unframer = link.Unframer()
        self._unread: deque[link.Report] = deque()
        self._is_ready = False
        self._settings = settings
        self._due_at = time.monotonic() + settings.startup_timeout_s
        self._process = multiprocessing.get_context("fork").Process(
            target=_main, args=(settings, theirs, [listener, self.connection], os.getpid()), name="engine"
        )
        with theirs:
            self._process.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.connection.close()
        self._process.join(EXIT_WAIT_S if self._is_ready else 0)
        self.kill()
        self._process.join(EXIT_WAIT_S)

    @property
    def pid(self) -> int | None:
        return self._process.pid

    def wait_for(self, kind: type[Expected]) -> Expected:
        """The next stage of the start. Raises what stopped the engine from reaching it."""
        while not self._unread:
            if not wait([self.connection], self._due_at - time.monotonic()):
                assert self.pid
                os.kill(self.pid, _LOG_STACKS)
                self._process.join(EXIT_WAIT_S)
                raise SystemExit(f"fmha-serve: {self._settings.late_start(_STAGES[kind])}")
            if not (data := self.connection.recv(link.READ_BYTES)):
                raise SystemExit(f"fmha-serve: The engine {self.how_it_ended()} while it was starting.")
            self._unread += self.unframer.feed(data)
        report = self._unread.popleft()
        if isinstance(report, link.Refused):
            self._process.join(EXIT_WAIT_S)
            raise FmhaServeError(report.message)
        assert isinstance(report, kind)
        self._is_ready = kind is link.Ready
        return report

    def kill(self) -> None:
        self._process.kill()

    def how_it_ended(self) -> str:
        """Call it once the link has closed."""
        self._process.join(0.5)
        return fate_of(self._process.exitcode)


def _main(settings: Settings, connection: socket.socket, others: list[socket.socket], parent: int) -> None:
    for inherited in others:
        inherited.close()
    ignore_stop_signals()
    faulthandler.register(_LOG_STACKS, file=2, chain=True)
    limit_malloc_arenas()
    if not end_with(parent):  # Where the kernel cannot end it, it ends when it finds the link closed.
        return
    atexit._clear()
    try:
        from fmha_serve.server.engine_worker import work

        work(settings, connection)
    except (BrokenPipeError, ConnectionResetError):
        logger.debug("The link has closed, so the engine is stopping.", exc_info=True)
    except RankError as error:
        logger.error("%s", error)
        raise SystemExit(1) from None
    except Exception:
        logger.exception("The engine has failed.")
        raise SystemExit(1) from None
    finally:
        connection.close()
        atexit._run_exitfuncs()  # Python 3.11 skips them in a forked process, leaving scratch folders behind.
