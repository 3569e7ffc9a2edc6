"""The resolver that a KV cache manager is given: one chain, the default orders and the rules."""

import os
from collections.abc import Sequence

from fmha_serve.backends.registry import libraries
from fmha_serve.core.case import Dtype, Phase
from fmha_serve.core.device import Device
from fmha_serve.core.errors import SetupError
from fmha_serve.core.routes import Route, Routes
from fmha_serve.kvcache.manager import CachedLayer
from fmha_serve.selector.chain import VARIABLE, parse_chain
from fmha_serve.selector.faults import describe_faults
from fmha_serve.selector.resolve import Cases, resolve_cases
from fmha_serve.selector.rules import effective_kv_dtype


class Selector:
    def __init__(self, chain: str | None, traits: frozenset[str] = frozenset()) -> None:
        """`chain` is a value of `TLLM_FMHA_LIBS`; `traits` are the facts that `rules` asks about."""
        self._chain = parse_chain(chain, libraries())
        self._traits = traits

    @classmethod
    def from_environment(cls, traits: frozenset[str] = frozenset()) -> "Selector":
        return cls(os.environ.get(VARIABLE), traits)

    def kv_dtype(self, layer: CachedLayer, device: Device) -> tuple[Dtype, Sequence[str]]:
        return effective_kv_dtype(layer.spec, layer.kv_dtype, device, self._traits)

    def resolve(self, cases: Cases) -> Routes:
        routes, unrouted = resolve_cases(cases, self._chain)
        if unrouted:
            raise SetupError(describe_faults(unrouted, cases, self._chain))
        warnings = [
            f"{VARIABLE} names {name}, which only TensorRT-LLM has. It serves nothing here."
            for name in self._chain.ignored
        ]
        warnings += [
            f"{route.library} cannot run under a CUDA graph, so decode steps run without one and are slower."
            for route in routes
            if prevents_graphs(route)
        ]
        return Routes(tuple(routes), tuple(warnings))


def prevents_graphs(route: Route) -> bool:
    case = route.case
    return (
        case.device.is_gpu and case.phase is not Phase.PREFILL and not libraries()[route.library].capturable
    )
