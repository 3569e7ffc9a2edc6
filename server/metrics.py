"""What the server counts, under trtllm-serve's names. Nothing here runs once for each token."""

from collections import deque
from collections.abc import Iterator
from typing import Any

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    Metric,
    ProcessCollector,
    generate_latest,
)

from fmha_serve.config.settings import Settings
from fmha_serve.engine.generation import Choice
from fmha_serve.engine.outputs import EngineStats, StepOutput
from fmha_serve.server.link import Inspection, Progress, Ready

_BUCKETS_S = tuple(float(f"{digit}e{power}") for power in range(-4, 4) for digit in (1, 1.5, 2, 3, 5, 7))[
    4:-5
]
"""From half a millisecond to 1,000 s."""

_ROUTE_LABELS = ("library", "phase", "kv_dtype", "role")


class Metrics:
    def __init__(self, settings: Settings, ready: Ready, engine_pid: int | None) -> None:
        self._stats = ready.stats
        self._inspection = ready.inspection
        self._steps: deque[tuple[EngineStats, float]] = deque(maxlen=settings.max_stats_len)
        self._labels = {"model_name": settings.model_id, "engine_type": "pytorch"}
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)
        ProcessCollector("fmha_engine", lambda: engine_pid or 0, registry=self._registry)

        def histogram(name: str, meaning: str) -> Histogram:
            family = Histogram(name, meaning, self._labels, registry=self._registry, buckets=_BUCKETS_S)
            return family.labels(**self._labels)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, [*self._labels, *labels], registry=self._registry)

        self._latency = histogram("trtllm_e2e_request_latency_seconds", "From admission to the last token.")
        self._first_token = histogram("trtllm_time_to_first_token_seconds", "From admission.")
        self._per_token = histogram("trtllm_time_per_output_token_seconds", "A sequence's mean.")
        self._queue_time = histogram("trtllm_request_queue_time_seconds", "Until a sequence's first step.")
        successes = counter("trtllm_request_success", "Sequences that finished.", "finished_reason")
        failures = counter("fmha_request_unfinished", "Sequences that did not finish.", "reason")
        self._ends = {
            reason: family.labels(*self._labels.values(), reason)
            for family, reasons in ((successes, ("stop", "length")), (failures, ("abort", "error")))
            for reason in reasons
        }
        self.refused = counter("fmha_request_refused", "Requests that got a 429.").labels(**self._labels)
        self.held = Gauge(
            "fmha_sequences_held", "Admitted, and not yet sent.", self._labels, registry=self._registry
        ).labels(**self._labels)

    def record_step(self, progress: Progress) -> None:
        if progress.stats.num_steps != self._stats.num_steps:
            self._steps.append((progress.stats, progress.step_s))
        self._stats = progress.stats

    def record_first_token(self, choice: Choice, output: StepOutput) -> None:
        self._first_token.observe(choice.first_token_s - choice.admitted_s)
        self._queue_time.observe(output.queued_s)

    def record_end(self, choice: Choice, reason: str) -> None:
        self._ends[reason].inc()
        if choice.finish_reason is not None:
            self._latency.observe(choice.last_token_s - choice.admitted_s)
            if choice.num_tokens > 1:
                self._per_token.observe(
                    (choice.last_token_s - choice.first_token_s) / (choice.num_tokens - 1)
                )

    def take_iterations(self, inspection: Inspection) -> list[dict[str, Any]]:
        """One record for each step since the last call."""
        records = [_iteration(stats, step_s, inspection.gpu_bytes_used) for stats, step_s in self._steps]
        self._steps.clear()
        return records

    def prometheus_text(self, inspection: Inspection) -> bytes:
        self._inspection = inspection
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        """The engine's own counts, as the registry asks for them."""
        for name, meaning, value in _engine_figures(self._stats, self._inspection):
            kind = "counter" if name.endswith("_total") else "gauge"
            metric = Metric(name.removesuffix("_total"), meaning, kind)
            metric.add_sample(name, self._labels, value)
            yield metric
        calls: dict[tuple[str, ...], int] = {}
        for route in self._inspection.routes["routes"]:
            labels = tuple(route[name] for name in _ROUTE_LABELS)
            calls[labels] = calls.get(labels, 0) + route["calls"]
        metric = Metric("fmha_attention_calls", "Calls of an attention layer.", "counter")
        for labels, count in calls.items():
            named = dict(zip(_ROUTE_LABELS, labels, strict=True))
            metric.add_sample("fmha_attention_calls_total", self._labels | named, count)
        yield metric


def _engine_figures(stats: EngineStats, inspection: Inspection) -> list[tuple[str, str, float]]:
    return [
        ("trtllm_prompt_tokens_total", "Of the sequences that have started.", stats.num_prompt_tokens),
        ("trtllm_generation_tokens_total", "Output tokens.", stats.num_output_tokens),
        ("trtllm_kv_cache_hit_rate", "The share of prompt tokens found cached.", _hit_rate(stats)),
        (
            "trtllm_kv_cache_utilization",
            "The share of pages held.",
            1 - stats.num_free_pages / stats.num_pages,
        ),
        ("trtllm_num_requests_running", "Sequences in the batch.", stats.num_running),
        ("trtllm_num_requests_waiting", "Sequences in the queue.", stats.num_waiting),
        ("fmha_cached_prompt_tokens_total", "Prompt tokens found cached.", stats.num_cached_tokens),
        ("fmha_steps_total", "Steps of the engine.", stats.num_steps),
        ("fmha_preemptions_total", "Sequences that gave up their pages.", stats.num_preemptions),
        ("fmha_verified_drafts_total", "Drafts that were verified.", stats.num_verify_steps),
        ("fmha_drafted_tokens_total", "Tokens in those drafts.", stats.num_drafted_tokens),
        ("fmha_accepted_tokens_total", "Drafted tokens that were accepted.", stats.num_accepted_tokens),
        ("fmha_gpu_memory_bytes", "GPU memory that the engine's tensors reserve.", inspection.gpu_bytes_used),
    ]


def _hit_rate(stats: EngineStats) -> float:
    return stats.num_cached_tokens / max(stats.num_prompt_tokens, 1)


def _iteration(stats: EngineStats, step_s: float, gpu_bytes: int) -> dict[str, Any]:
    reused_pages = stats.num_cached_tokens // stats.page_size
    return {
        "iter": stats.num_steps,
        "iterLatencyMS": 1e3 * step_s,
        "gpuMemUsage": gpu_bytes,
        "numActiveRequests": stats.num_running,
        "numQueuedRequests": stats.num_waiting,
        "kvCacheStats": {
            "maxNumBlocks": stats.num_pages,
            "freeNumBlocks": stats.num_free_pages,
            "usedNumBlocks": stats.num_pages - stats.num_free_pages,
            "tokensPerBlock": stats.page_size,
            "allocTotalBlocks": stats.num_allocated_pages + reused_pages,
            "allocNewBlocks": stats.num_allocated_pages,
            "reusedBlocks": reused_pages,
            "missedBlocks": -((stats.num_cached_tokens - stats.num_prompt_tokens) // stats.page_size),
            "cacheHitRate": _hit_rate(stats),
        },
    }
