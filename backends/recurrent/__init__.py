"""The libraries for recurrent layers."""

from fmha_serve.backends.library import FmhaLibrary

LIBRARIES: tuple[type[FmhaLibrary], ...] = ()
