"""Times libraries on one cell: the median of CUDA-graph replays over inputs that do not fit in L2."""

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import median

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from fmha_serve.backends.latent.bare import bare_calls, cudnn_call, fa3_call
from fmha_serve.backends.latent.library import LatentLibrary
from fmha_serve.backends.library import Kernel
from fmha_serve.backends.probe import Probe
from fmha_serve.backends.probes import probe_class
from fmha_serve.backends.registry import library_for
from fmha_serve.core.batch import Batch, BatchLimits
from fmha_serve.core.case import AttentionCase, LayerKind, Phase
from fmha_serve.core.routes import Route
from fmha_serve.kvcache.layout import bytes_per_token
from fmha_serve.kvcache.pools import PagedTensor
from fmha_serve.kvcache.sharing import with_shared_runs
from fmha_serve.selector.cells import Cell
from fmha_serve.selector.costs import cache_bytes

CUDNN, FA3 = "cudnn_without_cache", "fa3_without_cache"

MIN_ROTATED_BYTES = 200 << 20
"""Calls take turns among this much cache, four times an H100's L2, as the layers of a model would."""

MAX_ROTATED_BYTES = 8 << 30
MIN_CALLS, MAX_LAYERS = 4, 64
MAX_CAPTURE_S = 0.05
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


def measure(
    cell: Cell, case: AttentionCase, names: Sequence[str]
) -> tuple[list[Measurement], dict[str, str]]:
    """Times libraries that accept the case, on the same inputs. Also gives why any of them failed."""
    probes: dict[str, Probe] = {}
    measurements, failures = [], {}
    for name in names:
        library = library_for(name, case)
        order = next(iter(library.scale_orders))
        if order not in probes:
            probes[order] = _make_probe(cell, Route(case, (), name, scale_order=order))
        try:
            measurements.append(_measure_one(name, case, probes[order], _limits(cell)))
        except Exception as error:  # one library that does not build leaves the others to be measured
            failures[name] = f"{type(error).__name__}: {error}"
    return measurements, failures


def _make_probe(cell: Cell, route: Route) -> Probe:
    return probe_class(route.case.layer.kind)(
        route,
        cell.requests,
        num_layers=_num_layers(cell, route.case),
        graphed=cell.phase is not Phase.PREFILL,
        shared_len=cell.shared_len,
        scales=(1.0, 1.0),
    )


def _limits(cell: Cell) -> BatchLimits:
    return BatchLimits(len(cell.requests), sum(new for _, new in cell.requests), max(map(sum, cell.requests)))


def _measure_one(name: str, case: AttentionCase, probe: Probe, limits: BatchLimits) -> Measurement:
    library = library_for(name, case)
    kernel, batch = library.build(case, limits), with_shared_runs(probe.batch, library.sharing_rule(case))
    error = probe.error(_warm_up(probe, kernel, batch))
    if isinstance(library, LatentLibrary):
        calls = bare_calls(library, case, limits, batch, probe.layers.values())
        return Measurement(
            name, time_us(calls, on_gpu=case.device.is_gpu), error, library.rounds_queries(case)
        )
    return Measurement(name, probe_time_us(probe, kernel), error, library.rounds_queries(case))


def dense_time_us(cell: Cell, case: AttentionCase) -> float | None:
    """What `native` takes for a sparse cell if every token attends to all of its keys."""
    dense = replace(case, layer=replace(case.layer, kind=LayerKind.GQA, sparsity=None))
    library = library_for("native", dense)
    if not case.layer.sparsity or any(library.refusals(dense)):
        return None
    probe, kernel = _make_probe(cell, Route(dense, (), library.name)), library.build(dense, _limits(cell))
    _warm_up(probe, kernel, probe.batch)
    return probe_time_us(probe, kernel)


def _warm_up(probe: Probe, kernel: Kernel, batch: Batch) -> torch.Tensor:
    for _ in range(2):  # the first run compiles, and may teach the kernel how to plan
        kernel.plan(batch)
        out = probe.run(kernel)
    return out


def measure_peers(cell: Cell, case: AttentionCase, libraries: Collection[str]) -> list[Measurement]:
    """The fastest kernels for equal prompts. They read dense tensors, not a cache, so they are no routes.

    `libraries` are those that have run. fa3 takes minutes to build, so it runs only beside FlashInfer's.
    """
    layer, (cached, new) = case.layer, cell.requests[0]
    is_plain = case.kv_dtype is layer.dtype and not layer.window and len(set(cell.requests)) == 1
    if not (case.device.is_gpu and cell.phase is Phase.PREFILL and is_plain):
        return []
    if layer.latent:
        has_fa3 = case.device.sm == 90 and "flashinfer_mla" in libraries
        peers = {CUDNN: cudnn_call, FA3: fa3_call} if has_fa3 else {CUDNN: cudnn_call}
        calls = ((name, *peer(case, len(cell.requests), cached, new)) for name, peer in peers.items())
        return [Measurement(name, time_us([call]), error) for name, call, error in calls]
    if layer.kind is LayerKind.GQA and not cached and layer.head_dim <= 128 and layer.head_dim % 8 == 0:
        return [_measure_cudnn(cell, case)]
    return []


def _measure_cudnn(cell: Cell, case: AttentionCase) -> Measurement:
    probe = Probe(Route(case, (), CUDNN), cell.requests, num_layers=_num_layers(cell, case))
    page_ids, count, length = (
        torch.from_numpy(probe.batch.page_ids).cuda(),
        len(cell.requests),
        cell.requests[0][1],
    )
    query = probe.query.unflatten(0, (count, length)).transpose(1, 2)

    def dense(side: PagedTensor) -> torch.Tensor:
        tokens: torch.Tensor = side.read(page_ids, query.dtype).unflatten(1, (count, -1))
        return tokens[:, :, :length].transpose(0, 1).contiguous()

    attend = partial(scaled_dot_product_attention, query, is_causal=True, enable_gqa=True)
    calls = [partial(attend, dense(pages.keys), dense(pages.values)) for pages in probe.layers.values()]
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        error = probe.error(calls[0]().transpose(1, 2).flatten(0, 1))
        return Measurement(CUDNN, time_us(calls), error)


def _num_layers(cell: Cell, case: AttentionCase) -> int:
    stored_bytes = sum(map(sum, cell.requests)) * bytes_per_token(case.layer, case.kv_dtype)
    wanted = -(-MIN_ROTATED_BYTES // cache_bytes(cell, case)) if case.device.is_gpu else 1
    return min(wanted, MAX_LAYERS, max(1, MAX_ROTATED_BYTES // max(stored_bytes, 1)))


def probe_time_us(probe: Probe, kernel: Kernel) -> float:
    out = probe.new_out()
    calls = [partial(kernel.run, probe.query, pages, out, probe.sinks) for pages in probe.layers.values()]
    return time_us(calls, on_gpu=out.is_cuda)


def time_us(calls: Sequence[Callable[[], object]], *, on_gpu: bool = True) -> float:
    """The time of one call, when the calls take turns."""
    turns = list(calls) * -(-MIN_CALLS // len(calls))
    wait: Callable[[], object] = torch.cuda.synchronize if on_gpu else lambda: None
    wait()
    # A slow call takes few turns, which can only favour it.
    turns = turns[: max(1, int(MAX_CAPTURE_S / _host_timer(lambda: (calls[0](), wait()))()))]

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


def _host_timer(work: Callable[[], object]) -> Callable[[], float]:
    def run_s() -> float:
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    return run_s
