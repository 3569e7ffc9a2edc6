"""The libraries for MiniMax-M3's block-sparse layers."""

from fmha_serve.backends.library import FmhaLibrary

LIBRARIES: tuple[type[FmhaLibrary], ...] = ()
