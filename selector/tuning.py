"""Orders the libraries of one case by measuring them on batches that the deployment can form."""

from collections.abc import Sequence
from statistics import geometric_mean

from fmha_serve.backends.registry import libraries, library_for
from fmha_serve.core.batch import BatchLimits
from fmha_serve.core.case import AttentionCase, Phase
from fmha_serve.core.routes import Route
from fmha_serve.selector.cells import Cell
from fmha_serve.selector.chain import VARIABLE, Chain
from fmha_serve.selector.defaults import SLOW_LIBRARY, first_name
from fmha_serve.selector.measure import measure
from fmha_serve.selector.profile import CaseKey, TunedCase
from fmha_serve.selector.resolve import fixed_library
from fmha_serve.selector.rules import rule_refusals
from fmha_serve.selector.selector import splits_graphs

MAX_ERROR = 0.005
"""Relative L2. Exact kernels give about 0.003 in BF16, and those that round queries to FP8 ten times that."""

# Larger cells would take longer and rank the libraries alike.
GPU_LIMITS = BatchLimits(max_requests=256, max_tokens=8192, max_seq_len=32768)
CPU_LIMITS = BatchLimits(max_requests=16, max_tokens=256, max_seq_len=1024)
MAX_KEY_ELEMENTS = 1 << 28
"""In one decode cell: 1 GiB of BF16 keys and values."""


def tune_case(case: AttentionCase, limits: BatchLimits, chain: Chain) -> TunedCase:
    """Measures every library that could serve the case, but for those that `chain` leaves out."""
    dropped = {name: why for name in libraries() if (why := _reason_not_to_measure(name, case, chain))}
    times: dict[str, list[float]] = {name: [] for name in libraries() if name not in dropped}
    cells = representative_cells(case, limits)
    for cell in cells:
        measurements, failures = measure(cell, case, [name for name in times if name not in dropped])
        dropped |= {name: f"fails on {cell.text}: {why}" for name, why in failures.items()}
        for result in measurements:
            times[result.library].append(result.time_us)
            if result.error > MAX_ERROR:
                dropped[result.library] = (
                    f"is not exact: its relative error on {cell.text} is {result.error:.2g}, "
                    f"and the bound {MAX_ERROR}"
                )
    times = {name: times[name] for name in times if name not in dropped}
    order = sorted(times, key=lambda name: geometric_mean(times[name]))
    if case.device.is_gpu and SLOW_LIBRARY in order[1:]:
        order.remove(SLOW_LIBRARY)
        dropped[SLOW_LIBRARY] = "is not the fastest, and on a GPU it is no last resort"
    return TunedCase(
        case=CaseKey.of(case),
        order=tuple(order),
        cells=tuple(cell.text for cell in cells),
        times_us={name: tuple(round(time, 2) for time in times[name]) for name in times},
        dropped=dropped,
    )


def _reason_not_to_measure(name: str, case: AttentionCase, chain: Chain) -> str | None:
    library = library_for(name, case)
    if refusals := [*library.refusals(case), *rule_refusals(name, case)]:
        return "; ".join(map(str, refusals))
    if fixed := fixed_library(case):
        return f"is not timed, since this case must go to {fixed}"
    if name not in (allowed := chain.order(list(libraries()))):
        return f"was left out by {VARIABLE}"
    if name != (first := first_name(name, case)) and first in allowed:
        return f"is not timed, since it names the same kernels as {first}"
    if library.rounds_queries(case):
        return "is not exact: it rounds queries to FP8"
    if splits_graphs(Route(case, (), name)):
        # `measure` replays a graph of fixed lengths, which shows none of the cost of running eagerly.
        return "cannot run under a CUDA graph, which would slow the whole step"
    return None


def representative_cells(case: AttentionCase, limits: BatchLimits) -> list[Cell]:
    most = GPU_LIMITS if case.device.is_gpu else CPU_LIMITS
    limits = BatchLimits(
        min(limits.max_requests, most.max_requests),
        min(limits.max_tokens, most.max_tokens),
        min(limits.max_seq_len, most.max_seq_len),
    )
    texts = _prefill_cells(limits) if case.phase is Phase.PREFILL else _decode_cells(case, limits)
    return [Cell.parse(text, case.layer, case.page_size) for text in dict.fromkeys(texts)]


def _prefill_cells(limits: BatchLimits) -> Sequence[str]:
    """One long prompt, a step full of short ones, and a chunk after a cached prefix."""
    longest = min(limits.max_tokens, limits.max_seq_len)
    short, chunk = max(1, longest // 16), max(1, longest // 4)
    return (
        f"1x0+{longest}",
        f"{min(limits.max_requests, limits.max_tokens // short)}x0+{short}",
        f"1x{limits.max_seq_len - chunk}+{chunk}",
    )


def _decode_cells(case: AttentionCase, limits: BatchLimits) -> Sequence[str]:
    """One long request, a middling batch, and a large batch of short ones."""
    max_keys = MAX_KEY_ELEMENTS // (case.layer.num_kv_heads * case.layer.head_dim)
    max_requests = min(limits.max_requests, limits.max_tokens // case.query_len)
    texts = []
    for requests, keys in ((1, 32768), (16, 8192), (256, 1024)):
        keys = max(case.query_len, min(keys, limits.max_seq_len))
        requests = max(1, min(requests, max_requests, max_keys // keys))
        texts.append(f"{requests}x{keys}" + (f":q{case.query_len}" if case.phase is Phase.VERIFY else ""))
    return texts
