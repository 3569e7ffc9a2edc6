"""`fmha-serve` with a window on its engine, a short queue, and a way to make the engine fail."""

import dataclasses
import json
import sys
from pathlib import Path

from fmha_serve.engine.engine import Engine
from fmha_serve.server import cli, service


def observed(method):
    def wrapper(engine, *args):
        if Path("fail").exists():
            raise RuntimeError("the planted fault")
        result = method(engine, *args)
        Path("stats.partial").write_text(json.dumps(dataclasses.asdict(engine.stats)))
        Path("stats.partial").replace("stats.json")
        return result

    return wrapper


if __name__ == "__main__":
    Engine.step, Engine.abort = observed(Engine.step), observed(Engine.abort)
    service.MAX_WAITING = 2
    sys.exit(cli.main())
