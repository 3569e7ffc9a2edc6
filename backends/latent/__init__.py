"""The libraries for MLA layers."""

from fmha_serve.backends.library import FmhaLibrary

LIBRARIES: tuple[type[FmhaLibrary], ...] = ()
