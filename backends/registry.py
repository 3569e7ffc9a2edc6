"""Every library that can be named in `TLLM_FMHA_LIBS`."""

from functools import cache
from importlib.metadata import entry_points

from fmha_serve.backends.flashinfer import Fa2, Fa3, TrtllmGen, Xqa
from fmha_serve.backends.library import FmhaLibrary
from fmha_serve.backends.native import Native
from fmha_serve.backends.sdpa import Sdpa
from fmha_serve.core.errors import ConfigError

ENTRY_POINT_GROUP = "fmha_serve.libraries"

BUILT_IN = (Native, TrtllmGen, Xqa, Fa3, Fa2, Sdpa)


@cache
def libraries() -> dict[str, FmhaLibrary]:
    """Ours, and the `FmhaLibrary` subclasses that installed packages offer as entry points."""
    found: dict[str, FmhaLibrary] = {library.name: library() for library in BUILT_IN}
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        try:
            library = entry.load()()
        except Exception as error:
            raise ConfigError(
                f"The attention library {entry.value} does not load: {error!r}. Repair or uninstall it."
            ) from error
        if found.setdefault(library.name, library) is not library:
            raise ConfigError(f"{entry.value} takes the name of the attention library {library.name!r}.")
    return found
