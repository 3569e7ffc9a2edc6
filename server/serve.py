"""Start a server: this process speaks HTTP, and a child runs the engine. The two load side by side."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from fmha_serve.config.settings import Settings
from fmha_serve.core.errors import EXIT_INTERRUPTED
from fmha_serve.engine.parallel.processes import before_first_rank, follow_first_rank
from fmha_serve.server import link
from fmha_serve.server.engine_process import EngineProcess
from fmha_serve.server.listener import allow_many_connections, listen, report_address


def serve(settings: Settings) -> None:
    """Returns after SIGTERM or Ctrl-C. Call it from the main thread."""
    follow_first_rank(settings)
    with before_first_rank(settings):
        listener = listen(settings.host, settings.port)
    with listener:
        if settings.report_addr is not None:
            report_address(listener, settings.report_addr)
        with EngineProcess(settings, listener) as engine, _exiting_on_signals(engine):
            _hide_torch()
            allow_many_connections()
            from fmha_serve.engine.text import load_codec
            from fmha_serve.server.service import Service

            engine.wait_for(link.Planned)  # A wrong model should not be reported as a wrong tokenizer.
            codec = load_codec(settings)
            Service(settings, engine, engine.wait_for(link.Ready), codec).run(listener)


@contextmanager
def _exiting_on_signals(engine: EngineProcess) -> Iterator[None]:
    """For the start: a running server takes the signals over.

    A container's first process ignores a signal that it has no handler for. This one raises nothing, since
    Python drops an exception in a finalizer or a weak reference's callback, and every import runs some.
    """

    def exit_now(number: int, _: object) -> None:
        engine.close()
        os._exit(EXIT_INTERRUPTED if number == signal.SIGINT else 0)

    inherited = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)}
    if inherited[signal.SIGINT] is signal.SIG_IGN:  # a shell's background job
        del inherited[signal.SIGINT]
    try:
        for number in inherited:
            signal.signal(number, exit_now)
        yield
    finally:
        for number, handler in inherited.items():
            signal.signal(number, handler)


def _hide_torch() -> None:
    """transformers imports torch wherever it finds it, though tokenizers and chat templates need none."""
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"  # or it warns that torch is missing
