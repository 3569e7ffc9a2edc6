"""A running server's event loop, and the ways in which it ends."""

import asyncio
import gc
import logging
import socket
from collections.abc import Callable
from types import FrameType

import uvicorn
import uvloop

from fmha_serve.config.settings import Settings
from fmha_serve.engine.deployment import mapping_of
from fmha_serve.engine.intake import Intake
from fmha_serve.engine.text import TextCodec
from fmha_serve.server import link
from fmha_serve.server.app import build_app
from fmha_serve.server.connection import Connection
from fmha_serve.server.dispatcher import Dispatcher
from fmha_serve.server.engine_client import EngineClient
from fmha_serve.server.engine_process import EngineProcess
from fmha_serve.server.listener import address_of
from fmha_serve.server.metrics import Metrics

logger = logging.getLogger(__name__)

LINGER_S = 2
"""How long a server that has failed its requests stays up, so that clients and probes learn why."""

HANG_UP_S = 1
"""How long an exiting server waits for clients to read that their requests failed. Below `LINGER_S`, when
uvicorn would cancel what is left, with a traceback and a 500 for each."""


class _HttpServer(uvicorn.Server):
    """uvicorn's own handler would cut streams off with no last event, and end the process by the signal."""

    def __init__(self, config: uvicorn.Config, on_signal: Callable[[], object]) -> None:
        super().__init__(config)
        self._on_signal = on_signal

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        asyncio.get_running_loop().call_soon_threadsafe(self._on_signal)


class Service:
    def __init__(
        self, settings: Settings, process: EngineProcess, ready: link.Ready, codec: TextCodec | None
    ) -> None:
        self._settings = settings
        self._stall_timeout_s = settings.stall_timeout(is_gpu=ready.is_gpu)
        self._engine = EngineClient(process, ready)
        metrics = Metrics(settings, ready, process.pid)
        running = settings.max_batch_size * mapping_of(settings).dp
        self._dispatcher = Dispatcher(self._engine, metrics, capacity=running + settings.max_queue_size)
        config = uvicorn.Config(
            build_app(settings, self._dispatcher, Intake(ready.admission, codec)),
            http=Connection,
            log_config=None,
            access_log=False,  # A URL may hold a secret.
            lifespan="off",
            ws="none",
            proxy_headers=False,
            # Longer than clients and load balancers keep an idle connection, or they would race its closing.
            timeout_keep_alive=620,
            timeout_graceful_shutdown=settings.drain_timeout_s + LINGER_S,
        )
        self._http = _HttpServer(config, self._drain)
        self._has_failed = False

    def run(self, listener: socket.socket) -> None:
        """Serves until a signal, and then returns. Exits with status 1 if the engine dies or stalls."""
        gc.freeze()  # Every stream waits while a full collection walks the libraries' objects.
        uvloop.run(self._serve(listener))
        if self._has_failed:
            raise SystemExit(1)

    async def _serve(self, listener: socket.socket) -> None:
        await self._engine.connect(self._dispatcher.deliver)
        watcher = asyncio.create_task(self._fail_with_the_engine(address_of(listener)))
        try:
            await self._http.serve([listener])
        finally:
            watcher.cancel()

    async def _fail_with_the_engine(self, address: str) -> None:
        logger.info("Serving %s at http://%s", self._settings.model_id, address)
        fate = await self._engine.watch(self._stall_timeout_s)
        logger.error("The engine %s, so the server is exiting.", fate)
        self._has_failed = True
        self._dispatcher.close("The engine has died, and the server is exiting. Its log has the cause.")
        await asyncio.sleep(LINGER_S)
        self._http.config.timeout_graceful_shutdown = LINGER_S
        self._exit(hang_up_s=HANG_UP_S)

    def _drain(self) -> None:
        grace_s = 0 if self._http.should_exit else self._settings.drain_timeout_s
        logger.info("Stopping. Open requests have %d s to finish; a second signal ends them.", grace_s)
        asyncio.get_running_loop().call_later(grace_s, self._dispatcher.close, "The server is shutting down.")
        self._exit(hang_up_s=grace_s + HANG_UP_S)

    def _exit(self, hang_up_s: float) -> None:
        self._http.should_exit = True
        asyncio.get_running_loop().call_later(hang_up_s, self._hang_up)

    def _hang_up(self) -> None:
        """A client that is still sending its request, or is not reading, cannot be given a 503."""
        for connection in list(self._http.server_state.connections):
            connection.transport.abort()
