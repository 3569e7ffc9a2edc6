"""Gives each case to the first library in the chain that can serve it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fmha_serve.backends.library import Refusal
from fmha_serve.backends.registry import library_for
from fmha_serve.core.case import AttentionCase, Dtype, LayerKind, ScaleOrder
from fmha_serve.core.routes import Route
from fmha_serve.selector.chain import VARIABLE, Chain
from fmha_serve.selector.defaults import default_order
from fmha_serve.selector.profile import Profile
from fmha_serve.selector.rules import pinned_library, required_instead, rule_refusals

Cases = Mapping[AttentionCase, Sequence[int]]


@dataclass(frozen=True)
class Unrouted:
    case: AttentionCase
    layers: tuple[int, ...]
    problem: str
    reasons: Mapping[str, tuple[str, ...]]
    """Why each library in the chain does not serve the case."""


@dataclass(frozen=True)
class TunedRoute(Route):
    """A route for which a profile took the place of the default order."""

    tuned_order: tuple[str, ...] = ()

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {"profile_order": list(self.tuned_order)}


def fixed_library(case: AttentionCase) -> str | None:
    """The library that the model or a rule gives the case to. No profile has a say there."""
    return pinned_library(case) or required_instead(None, case)


def resolve_cases(
    cases: Cases, chain: Chain, profile: Profile | None = None
) -> tuple[list[Route], list[Unrouted]]:
    routes: list[Route] = []
    unrouted: list[Unrouted] = []
    # All phases of a layer read one pool, so each choice narrows the scale orders left for the next.
    orders_left = {case.layer: list(ScaleOrder) for case in cases}
    for case, layers in cases.items():
        tuned = profile.find(case) if profile and not chain.is_exact and not fixed_library(case) else None
        tuned_order = tuned.order if tuned else ()
        outcome = _resolve_case(case, tuple(layers), chain, tuned_order, orders_left[case.layer])
        if isinstance(outcome, Unrouted):
            unrouted.append(outcome)
            continue
        routes.append(outcome)
        if case.kv_dtype.of_values is Dtype.NVFP4:
            readable = library_for(outcome.library, case).scale_orders
            orders_left[case.layer] = [order for order in orders_left[case.layer] if order in readable]
    return [
        replace(route, scale_order=orders_left[route.case.layer][0])
        if route.case.kv_dtype.of_values is Dtype.NVFP4
        else route
        for route in routes
    ], unrouted


def _resolve_case(
    case: AttentionCase,
    layers: tuple[int, ...],
    chain: Chain,
    tuned_order: tuple[str, ...],
    orders_left: Sequence[ScaleOrder],
) -> Route | Unrouted:
    pinned = pinned_library(case)
    order = (pinned,) if pinned else chain.order(tuned_order or default_order(case))
    if chain.is_exact and case.layer.kind is LayerKind.RECURRENT and not _any_of_its_kind(order, case):
        # TensorRT-LLM's lists never govern these layers, and a strict one must stay strict for the others.
        order = default_order(case)
    passed_over: dict[str, tuple[str, ...]] = {}
    for name in order:
        if reasons := _reasons_against(name, case, orders_left):
            passed_over[name] = reasons
        elif required := required_instead(name, case):
            passed_over[name] = (f"may not serve page size {case.page_size} on {case.device}",)
            if refusals := _reasons_against(required, case, orders_left):
                passed_over[required] = refusals
            problem = f"this page size needs {required}, but {_why_not(required, name, order, refusals)}"
            return Unrouted(case, layers, problem, passed_over)
        else:
            route = Route(case, layers, name, passed_over, library_for(name, case).rounds_queries(case))
            return TunedRoute(**vars(route), tuned_order=tuned_order) if tuned_order else route
    source = f"that {VARIABLE} leaves in the profile's order" if tuned_order else f"in {VARIABLE}"
    return Unrouted(case, layers, f"no library {source} can serve it", passed_over)


def _any_of_its_kind(names: Sequence[str], case: AttentionCase) -> bool:
    return any(library_for(name, case).kind is case.layer.kind for name in names)


def _reasons_against(name: str, case: AttentionCase, orders_left: Sequence[ScaleOrder]) -> tuple[str, ...]:
    library = library_for(name, case)
    refusals = [*library.refusals(case), *rule_refusals(name, case)]
    if case.kv_dtype.of_values is Dtype.NVFP4 and not any(
        order in library.scale_orders for order in orders_left
    ):
        refusals.append(
            Refusal(f"cannot read the {orders_left[0]} block scales that another phase's library needs")
        )
    return tuple(map(str, refusals))


def _why_not(required: str, chosen: str, order: Sequence[str], refusals: Sequence[str]) -> str:
    if required not in order:
        return f"{VARIABLE} leaves it out"
    return "it cannot serve here" if refusals else f"{VARIABLE} lists it after {chosen}"
