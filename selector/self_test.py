"""Builds each route's kernel and proves it on the real device, before the server is ready."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from functools import partial

import torch

from fmha_serve.backends.family_kernels import NativeLoadError
from fmha_serve.backends.library import Kernel
from fmha_serve.backends.probe import Probe
from fmha_serve.backends.probes import probe_class
from fmha_serve.backends.registry import library_for
from fmha_serve.core.batch import BatchLimits
from fmha_serve.core.case import Phase
from fmha_serve.core.errors import SetupError
from fmha_serve.core.routes import Route
from fmha_serve.kvcache.sharing import SharingRule, with_shared_runs
from fmha_serve.selector.chain import VARIABLE
from fmha_serve.selector.faults import describe_case

# Relative L2 error. Right kernels give about 0.003, or 0.04 with FP8 queries; a lost scale, a wrong
# mask or misordered block scales give ten times these limits.
MAX_ERROR = 0.01
MAX_ERROR_WITH_FP8_QUERIES = 0.1

ALWAYS_SHARE = SharingRule(min_requests=2, min_run_tokens=1, min_saved_tokens=0)


def build_kernels(routes: Sequence[Route], limits: BatchLimits) -> list[Kernel]:
    kernels: list[Kernel] = []
    faults: list[str] = []
    for route in routes:
        with _noting_failure(route, faults):
            kernels.append(library_for(route.library, route.case).build(route.case, limits))
    if faults:
        raise SetupError(faults)
    return kernels


def check_kernels(kernels: Sequence[tuple[Route, Kernel]], limits: BatchLimits) -> None:
    faults: list[str] = []
    # A first run is mostly compilation, and compilers release the interpreter lock.
    on_gpu = any(route.case.device.torch_name == "cuda" for route, _ in kernels)
    with ThreadPoolExecutor(None if on_gpu else 1) as pool:
        runs = [pool.submit(copy_context().run, partial(_run_probes, *pair, limits)) for pair in kernels]
    for (route, _), run in zip(kernels, runs, strict=True):
        with _noting_failure(route, faults):
            error = max(probe.error(out) for probe, out in run.result())
            limit = MAX_ERROR_WITH_FP8_QUERIES if route.rounds_queries else MAX_ERROR
            if error > limit:
                faults.append(
                    _fault(route, f"is wrong: its relative error is {error:.3g}, and the limit {limit}.")
                )
    if faults:
        raise SetupError(faults)


def _run_probes(route: Route, kernel: Kernel, limits: BatchLimits) -> list[tuple[Probe, torch.Tensor]]:
    make_probe = probe_class(route.case.layer.kind)
    requests = _requests(route, limits, make_probe.LONG_CONTEXT)
    probes = [make_probe(route, requests)]
    if library_for(route.library, route.case).sharing_rule(route.case):
        longest = max(requests)
        probes.append(make_probe(route, [longest] * min(3, limits.max_requests), shared_len=longest[0] // 2))
    kernel.load(probes[0].query, probes[0].layers[0], probes[0].new_out(), probes[0].sinks)
    results = []
    for probe in probes:
        kernel.plan(with_shared_runs(probe.batch, ALWAYS_SHARE))
        results.append((probe, probe.run(kernel)))
    return results


def _requests(route: Route, limits: BatchLimits, long: int) -> list[tuple[int, int]]:
    """As (cached, new) tokens, cut down to what the kernels were sized for. Some end inside a page."""
    case = route.case
    wanted = [(cached, case.query_len) for cached in (long, 0, 127, 45)]
    if case.phase is Phase.PREFILL:
        wanted = [(0, 150), (long - 900, 41), (0, 1)]
    requests = []
    for cached, new in wanted[: min(limits.max_requests, limits.max_tokens)]:
        if case.phase is Phase.PREFILL:
            new = max(1, min(new, limits.max_tokens // len(wanted), limits.max_seq_len))
        requests.append((max(0, min(cached, limits.max_seq_len - new)), new))
    return requests


@contextmanager
def _noting_failure(route: Route, faults: list[str]) -> Iterator[None]:
    try:
        yield
    except NativeLoadError:
        raise  # the installation is at fault, and another route would hide that
    except SetupError as error:
        faults.append(_fault(route, f"cannot be built. {error}"))
    except Exception as error:  # a kernel library can fail in any way, and the next route is still tried
        faults.append(_fault(route, f"fails to build or run: {type(error).__name__}: {error}"))


def _fault(route: Route, what: str) -> str:
    return (
        f"{route.library}, the route for {describe_case(route.case, route.layers)}, {what}\n"
        f"To serve without it, leave it out of {VARIABLE}, as in {VARIABLE}=-{route.library}"
    )
