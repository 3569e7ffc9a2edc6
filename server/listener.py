"""Take the port. This comes before the model loads, so that a busy port is known at once."""

import errno
import os
import resource
import socket
import sys
from contextlib import suppress
from pathlib import Path

from fmha_serve.core.errors import ConfigError

UNREAD_TIMEOUT_S = 300
"""How long a client may accept none of its reply. Without a limit, it would hold its place for ever."""


def listen(host: str, port: int) -> socket.socket:
    """Listens as well as binds: until then Linux would let a second server bind the same port."""
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except (OSError, TypeError) as error:  # TypeError is for a host name that cannot be encoded
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise ConfigError(
                f"Port {port} on {host} is in use. Stop what is using it, or choose another with --port."
            ) from error
        raise ConfigError(
            f"Cannot listen on {host}, port {port}: {error}. Check --host and --port."
        ) from error
    # Connections inherit this. asyncio sets it only on sockets that it made, and without it a token
    # can wait 40 ms for the acknowledgement of the one before.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    if sys.platform == "linux":
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * UNREAD_TIMEOUT_S)
    return listener


def allow_many_connections() -> None:
    """The usual soft limit of 1,024 open files is far below the number of requests that may be open."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # macOS has a hard limit that it does not allow
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def report_address(listener: socket.socket, path: Path) -> None:
    """The file appears whole, so that a script may wait for it."""
    partial = Path(f"{path}.{os.getpid()}.partial")
    try:
        partial.write_text(f"{address_of(listener)}\n")
        partial.replace(path)
    except OSError as error:
        raise ConfigError(f"Cannot write report_addr to {path}: {error.strerror}.") from error
