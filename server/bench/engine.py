"""`fmha-serve bench engine`: time workloads through `LLM`, with no HTTP."""

import argparse
import gc
import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import TYPE_CHECKING

from fmha_serve.config import flags
from fmha_serve.core.errors import ConfigError
from fmha_serve.engine.sampling_params import SamplingParams
from fmha_serve.server.bench import report as bench_report
from fmha_serve.server.bench import workload
from fmha_serve.server.bench.report import Json, Report, Timing, summarize
from fmha_serve.server.bench.workload import BenchRequest, Workload

if TYPE_CHECKING:
    from fmha_serve.engine.llm import LLM, RequestOutput

logger = logging.getLogger(__name__)

_COUNTERS = ("steps", "computed_tokens", "preemptions", "verify_steps", "drafted_tokens", "accepted_tokens")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_arguments(parser)
    workload.add_arguments(parser)
    bench_report.add_arguments(parser)


def run(args: argparse.Namespace) -> None:
    # All that the process has done so far, starting Python and importing, was work for this thread.
    process_started_s = time.perf_counter() - time.thread_time()
    workloads, report, settings = workload.workloads_from(args), Report(args), flags.settings_from(args)
    from fmha_serve.engine.llm import LLM

    llm = LLM(settings)
    first_token_s = llm.generate([0], SamplingParams(max_tokens=1, temperature=0)).first_token_s
    stats = llm.engine.stats
    startup_s, cache_tokens = first_token_s - process_started_s, stats.num_pages * stats.page_size
    print(f"Process start to first token: {startup_s:.1f} s on {llm.deployment.device}")
    print(f"Cache capacity: {cache_tokens:,} tokens", flush=True)
    report.content |= {"model": settings.model, "device": str(llm.deployment.device)}
    report.content |= {"startup_s": startup_s, "cache_tokens": cache_tokens}
    gc.freeze()  # as the server does, or a full collection could land in any one run
    for each in workloads:
        _check(llm, each)
    # Once a profiler has been attached, kernel launches may stay slower.
    for each in sorted(workloads, key=lambda each: each.trace):
        row = _measure(llm, each)
        logger.info("%s took %.3f s", each.name, row["total_s"])
        report.add(row, **llm.routes())
    report.finish()


def _check(llm: "LLM", workload: Workload) -> None:
    if workload.longest > llm.engine.max_seq_len:
        raise ConfigError(
            f"The workload {workload.name} exceeds the context of {llm.engine.max_seq_len} tokens."
        )
    if llm.intake.codec is None and (workload.text is not None or workload.schema is not None):
        raise ConfigError(f"The workload {workload.name} needs a tokenizer. Name one with --tokenizer.")


def _measure(llm: "LLM", workload: Workload) -> Json:
    def time_runs(count: int, step: Callable[[], list["RequestOutput"]]) -> list[list[Timing]]:
        vocab_size = llm.deployment.model_config.vocab_size
        return [_time_run(llm, workload.draw(vocab_size), workload.concurrency, step) for _ in range(count)]

    time_runs(workload.warmups, llm.step)
    before = llm.engine.stats
    if workload.trace:
        from fmha_serve.server.bench.trace import Tracer, format_trace

        with Tracer(llm, workload) as tracer:
            runs = time_runs(workload.repeats, tracer.step)
        row = summarize(workload, runs) | {"trace": tracer.summary()}
        print(f"\n{workload.name}: {format_trace(row['trace'])}\n", flush=True)
    else:
        row = summarize(workload, time_runs(workload.repeats, llm.step))
    after = llm.engine.stats
    return row | {
        name: (getattr(after, f"num_{name}") - getattr(before, f"num_{name}")) / workload.repeats
        for name in _COUNTERS
    }


def _time_run(
    llm: "LLM",
    requests: Sequence[BenchRequest],
    concurrency: int | None,
    step: Callable[[], list["RequestOutput"]],
) -> list[Timing]:
    unsent = deque((request, SamplingParams(**request.fields)) for request in requests)
    places_free_since_s = deque([0.0] * min(concurrency or len(requests), len(requests)))
    running: dict[int, tuple[str, float]] = {}
    timings = []
    started_s = time.perf_counter()
    while unsent or running:
        if not running:
            time.sleep(max(0.0, started_s + unsent[0][0].arrival_s - time.perf_counter()))
        while unsent and places_free_since_s and started_s + unsent[0][0].arrival_s <= time.perf_counter():
            request, params = unsent.popleft()
            if isinstance(request.prompt, str):
                request_id = llm.submit_chat([{"role": "user", "content": request.prompt}], params)
            else:
                request_id = llm.submit(request.prompt, params)
            running[request_id] = request.group, max(request.arrival_s, places_free_since_s.popleft())
        for result in step():
            timings.append(_timing(result, *running.pop(result.request_id), started_s))
            places_free_since_s.append(timings[-1].last_token_s)
    return timings


def _timing(result: "RequestOutput", group: str, due_s: float, started_s: float) -> Timing:
    return Timing(
        group=group,
        due_s=due_s,
        first_token_s=result.first_token_s - started_s,
        last_token_s=result.last_token_s - started_s,
        prompt_tokens=len(result.prompt_token_ids),
        cached_tokens=result.cached_tokens,
        output_tokens=sum(len(output.token_ids) for output in result.outputs),
        tokens_per_step=fmean(output.tokens_per_step or 1.0 for output in result.outputs),
    )
