"""The signals and memory of a process that runs an engine for its parent, and its end. No torch."""

import ctypes
import os
import platform
import signal
import sys

_PR_SET_PDEATHSIG, _M_ARENA_MAX = 1, -8
_HAS_GLIBC = platform.libc_ver()[0] == "glibc"


def ignore_stop_signals() -> None:
    """Terminals and service managers signal every process, and an engine must outlast the server's drain."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)


def end_with(parent: int) -> bool:
    """Has the kernel end this process with its parent, even if it hangs. False if that has already gone."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    return os.getppid() == parent


def limit_malloc_arenas() -> None:
    """glibc gives threads up to eight arenas a core, and each keeps its own peak.

    With grammars compiled on many threads, memory would creep up for tens of thousands of requests.
    """
    if _HAS_GLIBC:
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 2)


def give_back_free_memory() -> None:
    """glibc keeps what is freed in the midst of its heap, so memory would stay at its last peak."""
    if _HAS_GLIBC:
        ctypes.CDLL(None).malloc_trim(ctypes.c_size_t(0))


def fate_of(status: int | None) -> str:
    """Of a process that should not have ended, to follow its name."""
    if status is None or status >= 0:
        return "failed"
    hint = ", as when the host runs out of memory" if -status == signal.SIGKILL else ""
    return f"was ended by signal {-status} ({signal.strsignal(-status)}{hint})"
