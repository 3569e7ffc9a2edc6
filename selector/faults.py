"""Words a `SetupError`. Each fix that it offers has been resolved first, and is known to work."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from fmha_serve.backends.library import INSTALL_COMMANDS
from fmha_serve.backends.registry import libraries
from fmha_serve.core.case import AttentionCase
from fmha_serve.core.routes import format_layers
from fmha_serve.selector.chain import VARIABLE, Chain
from fmha_serve.selector.defaults import SLOW_LIBRARY
from fmha_serve.selector.profile import Profile
from fmha_serve.selector.resolve import Cases, Unrouted, resolve_cases


@dataclass(frozen=True)
class Remedy:
    chain: Chain
    installs: frozenset[str] = frozenset()

    def applied_to(self, case: AttentionCase) -> AttentionCase:
        return replace(case, device=replace(case.device, packages=case.device.packages | self.installs))

    def left_unrouted(self, cases: Cases, profile: Profile | None) -> list[Unrouted]:
        changed = {self.applied_to(case): cases[case] for case in cases}
        # Installing a package makes the node another than the profile's.
        return resolve_cases(changed, self.chain, None if self.installs else profile)[1]

    def commands(self, current: Chain) -> Iterator[str]:
        yield from (INSTALL_COMMANDS[package] for package in sorted(self.installs))
        if self.chain != current:
            yield f"export {VARIABLE}={self.chain}" if str(self.chain) else f"unset {VARIABLE}"


def describe_case(case: AttentionCase, layers: Sequence[int]) -> str:
    return f"{case.layer.role} layer{'s' if len(layers) > 1 else ''} {format_layers(layers)} ({case})"


def describe_faults(
    unrouted: Sequence[Unrouted], cases: Cases, chain: Chain, profile: Profile | None
) -> list[str]:
    """One fault for each unrouted case. They share one fix, so that applying it once mends them all."""
    remedy = min(_remedies(chain, unrouted[0].case), key=lambda each: len(each.left_unrouted(cases, profile)))
    hopeless = remedy.left_unrouted(cases, profile)
    faults = []
    for fault in unrouted:
        lines = [f"Cannot serve {describe_case(fault.case, fault.layers)}: {fault.problem}."]
        lines += [f"  {name}: {'; '.join(reasons)}" for name, reasons in fault.reasons.items()]
        if any(remedy.applied_to(fault.case) == other.case for other in hopeless):
            lines.append(
                f"No value of {VARIABLE} helps: no library serves this {fault.case.layer.kind} layer with "
                "these settings. Where another setting would help, the reasons above give it in brackets."
            )
        else:
            lines += [f"Fix: {command}" for command in remedy.commands(chain)]
        faults.append("\n".join(lines))
    return faults


def _remedies(chain: Chain, case: AttentionCase) -> Iterator[Remedy]:
    """From the smallest change to the largest, with the slow library last."""
    missing = frozenset(INSTALL_COMMANDS) - case.device.packages if case.device.is_gpu else frozenset()
    installs = [frozenset(), *(frozenset({package}) for package in sorted(missing)), missing]
    fast = [edited for name in libraries() if name != SLOW_LIBRARY for edited in _with_library(chain, name)]
    yield from (Remedy(chain, packages) for packages in installs)
    yield from (Remedy(edited, packages) for packages in installs for edited in (*fast, Chain()))
    yield from (Remedy(edited) for edited in _with_library(chain, SLOW_LIBRARY))


def _with_library(chain: Chain, name: str) -> Iterator[Chain]:
    """The chain with `name` asked last, and then with it asked first."""
    front = tuple(other for other in chain.front if other != name)
    removed = tuple(other for other in chain.removed if other != name)
    if chain.is_exact:
        yield Chain((*front, name), is_exact=True)
    elif name in chain.removed:
        yield Chain(front, removed=removed)
    yield Chain((name, *front), chain.is_exact, removed)
