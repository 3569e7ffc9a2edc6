"""Errors that a person can fix. The command line prints them without a traceback."""

import difflib
from collections.abc import Iterable, Sequence

EXIT_FIXABLE, EXIT_INTERRUPTED = 2, 130


class FmhaServeError(Exception):
    """Its message says what was asked, why it cannot be done, and what to do instead."""


class ConfigError(FmhaServeError, ValueError):
    """A flag, key, environment variable or checkpoint is wrong or unsupported."""


class RequestError(FmhaServeError, ValueError):
    """One request cannot be served. Other requests are not affected."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class SetupError(FmhaServeError, RuntimeError):
    """This deployment cannot run on this device. Holds every fault that was found."""

    def __init__(self, faults: Sequence[str]) -> None:
        super().__init__(tuple(faults))
        self.faults = tuple(faults)

    def __str__(self) -> str:
        return "\n\n".join(self.faults)


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence to append to an error about `name`, or nothing if no known name is close."""
    close = difflib.get_close_matches(name.lower(), list(known), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""
