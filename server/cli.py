"""The `fmha-serve` command. Each subcommand imports what it needs only once it is chosen."""

import argparse
import logging
import os
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import NoReturn

from fmha_serve import __version__
from fmha_serve.config import flags
from fmha_serve.config.settings import Settings
from fmha_serve.core.errors import EXIT_FIXABLE, EXIT_INTERRUPTED, ConfigError, FmhaServeError, did_you_mean

OVERVIEW = """\
An OpenAI-compatible LLM server that takes trtllm-serve's flags and YAML.

usage:
  fmha-serve [serve] MODEL [flags]     serve a Hugging Face name or a folder
  fmha-serve check MODEL [flags]       print the attention routes, for any GPU, from config.json alone
  fmha-serve tune MODEL [flags]        time the libraries on this GPU, and write their order to --profile
  fmha-serve warm MODEL [flags]        build every kernel into --kernel_dir, for nodes with no network
  fmha-serve bench attention|engine    measure the kernels or the whole engine
  fmha-serve bench serve [URL]         measure any OpenAI-compatible server
  fmha-serve bench quality MODEL       measure what each KV dtype costs in accuracy, on --text FILE
  fmha-serve --version

`fmha-serve COMMAND --help` lists a command's flags. Flags take _ or -."""

BENCHMARKS = {
    "attention": "fmha_serve.server.bench.attention",
    "engine": "fmha_serve.server.bench.engine",
    "serve": "fmha_serve.server.bench.serve",
    "quality": "fmha_serve.server.bench.quality",
}
TRTLLM_ONLY_COMMANDS = ("disaggregated", "disaggregated_mpi_worker", "embeddings", "mm_embedding_serve")


class Parser(argparse.ArgumentParser):
    """One command's parser. Flags take `_` or `-`, and a mistake is a `ConfigError`."""

    def __init__(self, command: str) -> None:
        super().__init__(prog=f"fmha-serve {command}", allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}\nSee `{self.prog} --help`.")

    def read(self, words: Sequence[str]) -> argparse.Namespace:
        known = {flag.replace("-", "_"): flag for action in self._actions for flag in action.option_strings}
        respelled = []
        for word in words:
            name, equals, value = word.partition("=")
            if name.startswith("--") and name.replace("-", "_") not in known:
                self.error(f"Unknown flag {name}.{did_you_mean(name, known.values())}")
            respelled.append(
                known[name.replace("-", "_")] + equals + value if name.startswith("--") else word
            )
        args, extra = self.parse_known_args(respelled)
        if extra:
            command = did_you_mean(words[0], COMMANDS)
            self.error(f"Unexpected argument {extra[0]!r}.{command}")
        return args


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        _dispatch(words)
    except FmhaServeError as error:
        print(f"fmha-serve: {error}", file=sys.stderr)
        return EXIT_FIXABLE
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    return 0


def _dispatch(words: list[str]) -> None:
    if not words:
        raise ConfigError(f"Name a model or a command.\n\n{OVERVIEW}")
    if words[0] in ("-h", "--help"):
        print(OVERVIEW)
    elif words[0] == "--version":
        print(f"fmha-serve {__version__}")
    elif words[0] in TRTLLM_ONLY_COMMANDS:
        raise ConfigError(
            f"trtllm-serve's `{words[0]}` is not supported. The commands: {', '.join(COMMANDS)}."
        )
    elif words[0] in COMMANDS:
        COMMANDS[words[0]](words[1:])
    else:
        _serve(words)


def _serve(words: Sequence[str]) -> None:
    _, settings = _read_settings(Parser("serve"), words)
    from fmha_serve.server.serve import serve

    serve(settings)


def _check(words: Sequence[str]) -> None:
    from fmha_serve.server import check

    parser = Parser("check")
    check.add_arguments(parser)
    check.run(*_read_settings(parser, words))


def _tune(words: Sequence[str]) -> None:
    _, settings = _read_settings(Parser("tune"), words)
    from fmha_serve.server.tune import tune

    tune(settings)


def _warm(words: Sequence[str]) -> None:
    _, settings = _read_settings(Parser("warm"), words)
    from fmha_serve.engine.warm import warm

    warm(settings)


def _bench(words: Sequence[str]) -> None:
    chooser = Parser("bench")
    chooser.add_argument("benchmark", choices=BENCHMARKS, help="add --help for its flags")
    name = chooser.read(words[:1]).benchmark
    benchmark, parser = import_module(BENCHMARKS[name]), Parser(f"bench {name}")
    benchmark.add_arguments(parser)
    args = parser.read(words[1:])
    _log_to_stderr("info")
    benchmark.run(args)


COMMANDS: dict[str, Callable[[Sequence[str]], None]] = {
    "serve": _serve,
    "check": _check,
    "tune": _tune,
    "warm": _warm,
    "bench": _bench,
}


def _read_settings(parser: Parser, words: Sequence[str]) -> tuple[argparse.Namespace, Settings]:
    flags.add_arguments(parser)
    args = parser.read(words)
    settings = flags.settings_from(args)
    # Planning a deployment sets these too, but some libraries read theirs when they are imported.
    os.environ.update(settings.env_overrides)
    _log_to_stderr(settings.log_level)
    return args, settings


def _log_to_stderr(level: str) -> None:
    """Sets the level of our own loggers. Other libraries log warnings only."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("fmha_serve").setLevel(level.upper())
