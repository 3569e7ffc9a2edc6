"""`fmha-serve tune`: times every case of a deployment on this GPU, from config.json alone."""

import os
import shlex
from pathlib import Path
from statistics import geometric_mean

from fmha_serve.backends.registry import libraries, library_for
from fmha_serve.config.settings import Settings
from fmha_serve.core.case import AttentionCase
from fmha_serve.core.errors import ConfigError, SetupError
from fmha_serve.engine.deployment import Deployment, plan_deployment
from fmha_serve.selector.chain import VARIABLE, parse_chain
from fmha_serve.selector.faults import describe_case
from fmha_serve.selector.node import Node, detect_card
from fmha_serve.selector.profile import CaseKey, Profile, TunedCase, read_profile, write_profile
from fmha_serve.selector.rules import pinned_library
from fmha_serve.server.route_table import align, format_route_table

DEFAULT_PROFILE = Path("fmha-profile.json")


def tune(settings: Settings) -> None:
    path = settings.profile or DEFAULT_PROFILE
    earlier = _earlier_profile(path)
    deployment = plan_deployment(settings.model_copy(update={"profile": None}), serving=False)
    node = Node.here(deployment.device, detect_card(deployment.device))
    print(f"Tuning {settings.model_id} on {node}. Times are in µs for one layer.", flush=True)
    cases = _tune_cases(deployment)
    if earlier and earlier.node == node:
        cases = {tuned.case: tuned for tuned in earlier.cases} | cases
    elif earlier:
        print(f"\nReplacing the profile that was measured on {earlier.node}.")
    write_profile(Profile(node=node, cases=tuple(cases.values())), path)
    print(f"\nWrote {path}. To use it, pass --profile {shlex.quote(str(path))}\n")
    print(format_route_table(plan_deployment(settings.model_copy(update={"profile": path}), serving=False)))


def _earlier_profile(path: Path) -> Profile | None:
    """Refuses, before anything is measured, a file that cannot be written or is not ours to replace."""
    target = os.path.expanduser(path)
    folder = os.path.dirname(os.path.realpath(target))
    if not (os.path.isdir(folder) and os.access(folder, os.W_OK)):
        raise ConfigError(
            f"Cannot write the profile {path}: {folder} is not a writable folder. Choose another --profile."
        )
    return read_profile(path) if os.path.exists(target) else None


def _tune_cases(deployment: Deployment) -> dict[CaseKey, TunedCase]:
    import torch

    from fmha_serve.selector.tuning import tune_case

    chain = parse_chain(os.environ.get(VARIABLE), libraries())
    cases: dict[CaseKey, TunedCase] = {}
    for route in deployment.routes.routes:
        # A pinned layer follows no order, and must not stand in for a draft layer of the same shape.
        if pinned_library(route.case) or (key := CaseKey.of(route.case)) in cases:
            continue
        print(f"\n{describe_case(route.case, route.layers)}", flush=True)
        try:
            cases[key] = tune_case(route.case, deployment.limits, chain)
        except torch.OutOfMemoryError as error:
            raise SetupError(["Tuning ran out of GPU memory.\nFix: free the GPU of other work."]) from error
        print("\n".join(f"  {line}" for line in _format_case(cases[key], route.case)), flush=True)
    return cases


def _format_case(tuned: TunedCase, case: AttentionCase) -> list[str]:
    rows = [("library", *tuned.cells, "geometric mean")]
    for name, times in sorted(tuned.times_us.items(), key=lambda timed: geometric_mean(timed[1])):
        rows.append((name, *(f"{time:.1f}" for time in (*times, geometric_mean(times)))))
    lines = align(rows) if tuned.times_us else []
    lines += (
        f"not {name}: {why}"
        for name, why in tuned.dropped.items()
        if not any(library_for(name, case).refusals(case))  # those would bury the rest, and are in the file
    )
    if not tuned.order:
        return [*lines, "No library was measured to be exact here, so the default order stays."]
    return [*lines, f"order: {', '.join(tuned.order)}"]
