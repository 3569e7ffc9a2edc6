"""The engine's process: commands come in over the link, and each step's outputs go out."""

import gc
import select
import socket
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from importlib import import_module
from itertools import chain
from typing import TYPE_CHECKING

from fmha_serve.config.settings import Settings
from fmha_serve.core.errors import FmhaServeError, RequestError
from fmha_serve.engine.child_process import give_back_free_memory
from fmha_serve.engine.compiled.kernel_setup import open_kernels
from fmha_serve.engine.deployment import plan_deployment
from fmha_serve.engine.outputs import FinishReason, StepOutput
from fmha_serve.engine.parallel.engine import ParallelEngine
from fmha_serve.engine.parallel.processes import before_first_rank
from fmha_serve.server import link
from fmha_serve.server.route_table import format_route_table

if TYPE_CHECKING:
    from fmha_serve.engine.engine import Engine

HEARTBEAT_MS = 250
MAX_UNSENT_BYTES = 4 * 2**20
"""About 200,000 tokens: enough to ride out a pause of a few seconds in the HTTP process."""


def work(settings: Settings, connection: socket.socket) -> None:
    """Starts an engine, and runs it until the link closes. Any other exception means that it is dead."""
    with ExitStack() as stack:
        try:
            with before_first_rank(settings):
                deployment = plan_deployment(settings)
                print(format_route_table(deployment), flush=True)
                kernels = open_kernels(deployment)
            connection.sendall(link.frame(link.Planned()))
            engine: Engine | ParallelEngine
            if deployment.mapping.world_size > 1:
                engine = stack.enter_context(closing(ParallelEngine(deployment)))
            else:
                # This import takes seconds, which none of the errors above should wait for.
                engine = import_module("fmha_serve.engine.engine").Engine(deployment, kernels)
        except FmhaServeError as error:
            connection.sendall(link.frame(link.Refused(str(error))))
            return
        gc.freeze()  # A full collection would walk all of torch's objects, and the GPU would wait for it.
        Worker(engine, connection, deployment.device.is_gpu).run()


class Worker:
    """One thread does everything, so nothing competes with the engine for the interpreter."""

    def __init__(self, engine: "Engine | ParallelEngine", connection: socket.socket, is_gpu: bool) -> None:
        self._engine = engine
        self._connection = connection
        self._is_gpu = is_gpu
        self._unframer = link.Unframer()
        self._unsent = bytearray()
        self._arrivals = select.poll()
        self._arrivals.register(connection, select.POLLIN)

    def run(self) -> None:
        engine = self._engine
        self._send(link.Ready(engine.admission, self._is_gpu, engine.stats, self._inspect()))
        reported_steps = trimmed_steps = 0
        while True:
            is_idle = not (engine.has_work or self._unsent)
            if self._arrivals.poll(HEARTBEAT_MS if is_idle else 0):
                if not (data := self._connection.recv(link.READ_BYTES)):
                    return
                for command in chain.from_iterable(self._unframer.feed(data)):
                    self._obey(command)
            elif is_idle and trimmed_steps != reported_steps:  # after a quiet heartbeat, so none waits for it
                trimmed_steps = reported_steps
                give_back_free_memory()
            started = time.perf_counter()
            outputs = engine.step() if engine.has_work else []
            # An engine that has work and takes no step stays silent, so that it counts as stalled.
            if outputs or not engine.has_work or engine.stats.num_steps != reported_steps:
                reported_steps = self._report(outputs, time.perf_counter() - started)

    def _obey(self, command: link.Command) -> None:
        match command:
            case link.Add():
                try:
                    self._engine.add(*command)
                except RequestError as error:
                    failure = StepOutput(command.request_id, (), None, FinishReason.ERROR, error=str(error))
                    self._report([failure], 0.0)
            case link.Abort():
                self._engine.abort(command.request_id)
            case link.Inspect():
                self._send(self._inspect())

    def _report(self, outputs: Sequence[StepOutput], step_s: float) -> int:
        stats = self._engine.stats
        self._send(link.Progress(list(map(tuple, outputs)), stats, step_s))
        return stats.num_steps

    def _inspect(self) -> link.Inspection:
        return link.Inspection(self._engine.routes(), self._engine.gpu_bytes_used if self._is_gpu else 0)

    def _send(self, report: link.Report) -> None:
        """Waits for the HTTP process only if there is nothing else to do, or if it is far behind."""
        self._unsent += link.frame(report)
        if self._engine.has_work and len(self._unsent) <= MAX_UNSENT_BYTES:
            with suppress(BlockingIOError):
                del self._unsent[: self._connection.send(self._unsent, socket.MSG_DONTWAIT)]
        else:
            self._connection.sendall(self._unsent)
            self._unsent.clear()
