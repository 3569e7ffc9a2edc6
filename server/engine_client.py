"""The event loop's end of the link. It also finds an engine that has died or stalled."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import cast

from fmha_serve.server import link
from fmha_serve.server.engine_process import EngineProcess

INSPECT_WAIT_S = 5
"""Half of Prometheus's default scrape timeout."""

_WATCH_TICK_S = 0.25


class EngineClient(asyncio.Protocol):
    def __init__(self, process: EngineProcess, ready: link.Ready) -> None:
        self._process = process
        self._inspection = ready.inspection
        self._inspected: asyncio.Event | None = None
        self._silence_s = 0.0
        self._closed = asyncio.Event()

    async def connect(self, on_progress: Callable[[link.Progress], None]) -> None:
        self._on_progress = on_progress
        await asyncio.get_running_loop().create_unix_connection(lambda: self, sock=self._process.connection)

    async def watch(self, stall_timeout_s: float) -> str:
        """Waits until the engine dies or stalls, and says which it did. However it ends, the link closes."""
        try:
            # Counted in ticks, so that a pause of this process is not taken for the engine's silence.
            while self._silence_s < stall_timeout_s:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._closed.wait(), _WATCH_TICK_S)
                    return self._process.how_it_ended()
                self._silence_s += _WATCH_TICK_S
            self._process.kill()
            return f"made no progress for {stall_timeout_s:g} s (stall_timeout_s), and was killed"
        finally:
            self._transport.abort()

    def send(self, commands: Sequence[link.Command]) -> None:
        """Never blocks. A prompt that several of the commands share crosses once."""
        if not self._transport.is_closing():
            self._transport.write(link.frame(commands))

    async def inspect(self) -> link.Inspection:
        """An engine answers between steps. If it takes too long, its previous answer stands in."""
        if self._inspected is None:
            self._inspected = asyncio.Event()
            self.send([link.Inspect()])
        if not self._transport.is_closing():
            with suppress(TimeoutError):
                await asyncio.wait_for(self._inspected.wait(), INSPECT_WAIT_S)
        return self._inspection

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        for report in self._process.unframer.feed(data):
            if isinstance(report, link.Progress):
                self._silence_s = 0.0
                self._on_progress(report)
            elif self._inspected is not None:
                self._inspected.set()
                self._inspection, self._inspected = report, None

    def connection_lost(self, error: Exception | None) -> None:
        self._closed.set()
