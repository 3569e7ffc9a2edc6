"""The probe for each kind of layer."""

from pkgutil import resolve_name

from fmha_serve.backends.probe import Probe
from fmha_serve.core.case import LayerKind

_PROBES = {
    LayerKind.GQA: "probe:Probe",
    LayerKind.SPARSE: "msa.probe:SparseProbe",
    LayerKind.MLA: "latent.probe:LatentProbe",
    LayerKind.RECURRENT: "recurrent.probe:RecurrentProbe",
}


def probe_class(kind: LayerKind) -> type[Probe]:
    found: type[Probe] = resolve_name(f"fmha_serve.backends.{_PROBES[kind]}")
    return found
