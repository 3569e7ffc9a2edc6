"""An LLM server that routes and validates every attention call before the first request."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fmha_serve.engine.llm import LLM
    from fmha_serve.engine.sampling_params import SamplingParams

__all__ = ["LLM", "SamplingParams"]
__version__ = "0.1.0"

# Loaded on first use, so that `fmha-serve check` never imports torch.
_HOMES = {"LLM": "fmha_serve.engine.llm", "SamplingParams": "fmha_serve.engine.sampling_params"}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
