"""Every library that can be named in `TLLM_FMHA_LIBS`."""

from functools import cache
from importlib.metadata import entry_points

from fmha_serve.backends import latent, msa, recurrent
from fmha_serve.backends.flashinfer import Fa2, Fa3, TrtllmGen, Xqa
from fmha_serve.backends.library import FmhaLibrary
from fmha_serve.backends.native import Native
from fmha_serve.backends.sdpa import Sdpa
from fmha_serve.core.case import AttentionCase, LayerKind
from fmha_serve.core.errors import ConfigError

ENTRY_POINT_GROUP = "fmha_serve.libraries"

_FOR_GQA = (Native, TrtllmGen, Xqa, Fa3, Fa2, Sdpa)
BUILT_IN: tuple[type[FmhaLibrary], ...] = (*_FOR_GQA, *msa.LIBRARIES, *latent.LIBRARIES, *recurrent.LIBRARIES)


def library_for(name: str, case: AttentionCase) -> FmhaLibrary:
    """The part of a library that is about this kind of layer, or else one that will refuse it."""
    return _built_in().get((name, case.layer.kind)) or libraries()[name]


@cache
def _built_in() -> dict[tuple[str, LayerKind], FmhaLibrary]:
    return {(library.name, library.kind): library() for library in BUILT_IN}


@cache
def libraries() -> dict[str, FmhaLibrary]:
    """Ours, and the `FmhaLibrary` subclasses that installed packages offer as entry points."""
    found: dict[str, FmhaLibrary] = {}
    for (name, _), library in _built_in().items():
        found.setdefault(name, library)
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
