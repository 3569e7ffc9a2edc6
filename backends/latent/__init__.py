"""The libraries for MLA layers."""

from fmha_serve.backends.latent.libraries import FlashInferMla, LatentSdpa, LatentTrtllmGen, PrimsTs
from fmha_serve.backends.latent.native import LatentNative
from fmha_serve.backends.library import FmhaLibrary

LIBRARIES: tuple[type[FmhaLibrary], ...] = (LatentNative, LatentTrtllmGen, FlashInferMla, PrimsTs, LatentSdpa)
