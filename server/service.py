"""A running server's two threads, and the ways in which it ends.

The engine keeps the main thread, where it was warmed: cuBLAS and cuDNN hold their handles and plans
per thread. HTTP gets a second thread, and is woken once for each step.
"""

import asyncio
import logging
import signal
import socket
import threading

import uvicorn

from fmha_serve.config.settings import Settings
from fmha_serve.engine.engine import Engine
from fmha_serve.engine.intake import Intake
from fmha_serve.engine.text import TextCodec
from fmha_serve.server.app import build_app
from fmha_serve.server.dispatcher import Dispatcher
from fmha_serve.server.engine_worker import EngineWorker
from fmha_serve.server.listener import address_of

logger = logging.getLogger(__name__)

MAX_WAITING = 8192
"""Sequences admitted beyond `max_batch_size`."""

DRAIN_S = 20
"""How long open requests may go on after a signal. Kubernetes kills after 30 s."""

LINGER_S = 2
"""How long a server that has failed its requests stays up, so that clients and probes learn why."""


class Service:
    def __init__(self, settings: Settings, engine: Engine, codec: TextCodec | None) -> None:
        self._model_id = settings.model_id
        self._worker = EngineWorker(engine)
        self._dispatcher = Dispatcher(self._worker, settings.max_batch_size + MAX_WAITING)
        self._loop = asyncio.new_event_loop()
        config = uvicorn.Config(
            build_app(settings, self._dispatcher, Intake(self._worker, codec)),
            log_config=None,
            access_log=False,  # A URL may hold a secret.
            lifespan="off",
            ws="none",
            # Longer than clients and load balancers keep an idle connection, or they would race its closing.
            timeout_keep_alive=620,
            timeout_graceful_shutdown=DRAIN_S + LINGER_S,
        )
        self._http = uvicorn.Server(config)

    def run(self, listener: socket.socket) -> None:
        """Serves until a signal, and then returns. Exits with status 1 if the engine dies."""
        http_thread = threading.Thread(target=self._serve_http, args=(listener,), name="http", daemon=True)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: self._loop.call_soon_threadsafe(self._drain))
        http_thread.start()
        logger.info("Serving %s at http://%s", self._model_id, address_of(listener))
        try:
            self._worker.run(
                lambda outputs: self._loop.call_soon_threadsafe(self._dispatcher.deliver, outputs)
            )
        except Exception:
            logger.exception("The engine has died, so the server is exiting.")
            self._loop.call_soon_threadsafe(self._fail)
            raise SystemExit(1) from None
        finally:
            http_thread.join()
        if not self._http.should_exit:
            raise SystemExit("The HTTP server has died.")

    def _serve_http(self, listener: socket.socket) -> None:
        try:
            self._loop.run_until_complete(self._http.serve([listener]))
        finally:
            self._worker.stop()

    def _drain(self) -> None:
        grace_s = 0 if self._http.should_exit else DRAIN_S
        logger.info("Stopping. Open requests have %d s to finish; a second signal ends them.", grace_s)
        self._loop.call_later(grace_s, self._dispatcher.close, "The server is shutting down.")
        self._http.should_exit = True

    def _fail(self) -> None:
        self._dispatcher.close("The engine has died, and the server is exiting. Its log has the cause.")
        self._loop.call_later(LINGER_S, setattr, self._http, "should_exit", True)
