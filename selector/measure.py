"""Times libraries on one cell: the median of CUDA-graph replays over inputs that do not fit in L2."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import median

import torch

from fmha_serve.backends.library import Kernel
from fmha_serve.backends.probe import Probe
from fmha_serve.backends.registry import libraries
from fmha_serve.core.batch import BatchLimits
from fmha_serve.core.case import AttentionCase, Phase
from fmha_serve.core.routes import Route
from fmha_serve.kvcache.layout import bytes_per_token
from fmha_serve.kvcache.sharing import with_shared_runs
from fmha_serve.selector.cells import Cell

MIN_ROTATED_BYTES = 200 << 20
"""Calls take turns among this much cache, four times an H100's L2, as the layers of a model would."""

MAX_ROTATED_BYTES = 8 << 30
MIN_CALLS, MAX_LAYERS = 4, 64
REPLAYS = 15
SLOW_REPLAY_S = 0.02
"""Beyond this, three replays are enough."""


@dataclass(frozen=True)
class Measurement:
    library: str
    time_us: float
    error: float
    """Relative L2 distance from FP32 attention over the values in the cache."""

    rounds_queries: bool = False


def cache_bytes(cell: Cell, case: AttentionCase) -> int:
    return cell.keys_read * bytes_per_token(case.layer, case.kv_dtype)


def measure(
    cell: Cell, case: AttentionCase, names: Sequence[str]
) -> tuple[list[Measurement], dict[str, str]]:
    """Times libraries that accept the case, on the same inputs. Also gives why any of them failed."""
    stored_bytes = sum(map(sum, cell.requests)) * bytes_per_token(case.layer, case.kv_dtype)
    num_layers = min(
        -(-MIN_ROTATED_BYTES // cache_bytes(cell, case)),
        MAX_LAYERS,
        max(1, MAX_ROTATED_BYTES // stored_bytes),
    )
    limits = BatchLimits(
        len(cell.requests), sum(new for _, new in cell.requests), max(map(sum, cell.requests))
    )
    probes: dict[str, Probe] = {}
    measurements, failures = [], {}
    for name in names:
        library = libraries()[name]
        order = next(iter(library.scale_orders))
        if order not in probes:
            probes[order] = Probe(
                Route(case, (), name, scale_order=order),
                cell.requests,
                num_layers=num_layers if case.device.is_gpu else 1,
                graphed=case.phase is not Phase.PREFILL,
                shared_len=cell.shared_len,
                scales=(1.0, 1.0),
            )
        try:
            measurements.append(_measure_one(name, case, probes[order], limits))
        except Exception as error:  # one library that does not build leaves the others to be measured
            failures[name] = f"{type(error).__name__}: {error}"
    return measurements, failures


def _measure_one(name: str, case: AttentionCase, probe: Probe, limits: BatchLimits) -> Measurement:
    library = libraries()[name]
    kernel, batch = library.build(case, limits), with_shared_runs(probe.batch, library.sharing_rule(case))
    for _ in range(2):  # the first run compiles, and may teach the kernel how to plan
        kernel.plan(batch)
        out = probe.run(kernel)
    error = probe.error(out)
    return Measurement(name, probe_time_us(probe, kernel), error, library.rounds_queries(case))


def probe_time_us(probe: Probe, kernel: Kernel) -> float:
    out = torch.empty_like(probe.query, memory_format=torch.contiguous_format)
    calls = [partial(kernel.run, probe.query, pages, out, probe.sinks) for pages in probe.layers.values()]
    return time_us(calls, on_gpu=out.is_cuda)


def time_us(calls: Sequence[Callable[[], object]], *, on_gpu: bool = True) -> float:
    """The time of one call, when the calls take turns."""
    turns = list(calls) * -(-MIN_CALLS // len(calls))

    def run_all() -> None:
        for call in turns:
            call()

    replay_s = _graph_timer(run_all) if on_gpu else _host_timer(run_all)
    replays = REPLAYS if replay_s() < SLOW_REPLAY_S else 3
    return median(replay_s() for _ in range(replays)) / len(turns) * 1e6


def _graph_timer(work: Callable[[], None]) -> Callable[[], float]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    start, end = torch.Event("cuda", enable_timing=True), torch.Event("cuda", enable_timing=True)

    def replay_s() -> float:
        graph.replay()  # while this one runs the timed one is queued, so launching it is not timed
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3

    return replay_s


def _host_timer(work: Callable[[], None]) -> Callable[[], float]:
    def run_s() -> float:
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    return run_s
