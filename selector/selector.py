"""The resolver that a KV cache manager is given: one chain, the orders and the rules."""

import os
from collections.abc import Iterator, Sequence

from fmha_serve.backends.registry import libraries, library_for
from fmha_serve.core.case import Dtype, Phase
from fmha_serve.core.device import Device
from fmha_serve.core.errors import SetupError
from fmha_serve.core.routes import Route, Routes
from fmha_serve.kvcache.manager import CachedLayer
from fmha_serve.selector.chain import VARIABLE, parse_chain
from fmha_serve.selector.faults import describe_case, describe_faults
from fmha_serve.selector.profile import Profile
from fmha_serve.selector.resolve import Cases, fixed_library, resolve_cases
from fmha_serve.selector.rules import effective_kv_dtype


class Selector:
    def __init__(
        self, chain: str | None, traits: frozenset[str] = frozenset(), profile: Profile | None = None
    ) -> None:
        """`chain` is a value of `TLLM_FMHA_LIBS`; `traits` are the facts that `rules` asks about."""
        self._chain = parse_chain(chain, libraries())
        self._traits = traits
        self._profile = profile

    @classmethod
    def from_environment(
        cls, traits: frozenset[str] = frozenset(), profile: Profile | None = None
    ) -> "Selector":
        return cls(os.environ.get(VARIABLE), traits, profile)

    def kv_dtype(self, layer: CachedLayer, device: Device) -> tuple[Dtype, Sequence[str]]:
        return effective_kv_dtype(layer.spec, layer.kv_dtype, device, self._traits)

    def resolve(self, cases: Cases) -> Routes:
        routes, unrouted = resolve_cases(cases, self._chain, self._profile)
        if unrouted:
            raise SetupError(describe_faults(unrouted, cases, self._chain, self._profile))
        warnings = [
            f"{VARIABLE} names {name}, which only TensorRT-LLM has. It serves nothing here."
            for name in self._chain.ignored
        ]
        warnings += [
            f"{route.library} cannot run under a CUDA graph, so graphs are split around its calls, "
            "which is slower."
            for route in routes
            if splits_graphs(route)
        ]
        return Routes(tuple(routes), (*warnings, *self._profile_warnings(cases)))

    def _profile_warnings(self, cases: Cases) -> Iterator[str]:
        if self._profile is None:
            return
        if self._chain.is_exact:
            yield f"The profile is not used, since {VARIABLE} is an exact list."
            return
        for case, layers in cases.items():
            if not fixed_library(case) and not self._profile.find(case):
                yield f"The profile does not cover {describe_case(case, layers)}: the default order applies."


def splits_graphs(route: Route) -> bool:
    """Whether even a step with no prompt has to leave its graph for this route."""
    case = route.case
    return (
        case.device.is_gpu
        and case.phase is not Phase.PREFILL
        and not library_for(route.library, case).capturable
    )
