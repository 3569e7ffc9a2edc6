"""Profiles a sample of a workload's steps, and says where their time went.

It reads the profiler's raw events. Building its usual tables from them would take minutes.
"""

import math
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Self

from torch.autograd.profiler import profile

from fmha_serve.engine.llm import LLM, RequestOutput
from fmha_serve.server.bench.workload import Workload
from fmha_serve.server.route_table import align

SAMPLED_STEPS, WINDOW_STEPS = 400, 19
"""A window's length is prime, so that it does not fall in step with a workload's rhythm."""

SHOWN_KERNELS = 25
OTHER, IDLE = "other", "idle"
GROUPS = {
    "attention": re.compile(
        r"attention|attend|flash|fmha|sdpa|xqa|_mha|batchprefill|batchdecode|merge|expand_pages", re.I
    ),
    "matrix products": re.compile(
        r"gemm|gemv|nvjet|cublas|cutlass|splitk|matmul|multiply|product|linear|::\w*mm_?$", re.I
    ),
}


class Span(NamedTuple):
    start_ns: int
    end_ns: int
    name: str


class Tracer:
    """Its `step` stands in for the `LLM`'s. On the CPU, torch's operators stand in for kernels."""

    def __init__(self, llm: LLM, workload: Workload) -> None:
        os.environ.setdefault("TEARDOWN_CUPTI", "0")  # Starting CUPTI a second time can crash CUDA graphs.
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Otherwise it prints two lines for each window.
        self._llm = llm
        self._is_gpu = llm.deployment.device.is_gpu
        self._stride = math.ceil(_expected_steps(workload, llm.deployment.limits.max_tokens) / SAMPLED_STEPS)
        self._profiler: profile | None = None
        self._num_steps = self._num_sampled_steps = 0
        self._windows: list[profile] = []  # read only after the run, which must not wait for that

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._close_window()

    def step(self) -> list[RequestOutput]:
        if self._num_steps // WINDOW_STEPS % self._stride:
            self._close_window()
        else:
            if self._profiler is None:
                device = "cuda" if self._is_gpu else None
                self._profiler = profile(use_cpu=not self._is_gpu, use_device=device, use_kineto=True)
                self._profiler.__enter__()
            self._num_sampled_steps += 1
        self._num_steps += 1
        return self._llm.step()

    def summary(self) -> dict[str, Any]:
        """Times and calls are the mean of the sampled steps."""
        steps = self._num_sampled_steps
        ns_by_name: Counter[str] = Counter()
        calls: Counter[str] = Counter()
        for window in self._windows:
            for name, ns in share_out(self._spans(window)):
                ns_by_name[name] += ns
                calls[name] += 1
        kernels = [
            {
                "name": name,
                "group": group_of(name),
                "ms": ns / 1e6 / steps,
                "calls": calls[name] / steps,
            }
            for name, ns in ns_by_name.most_common()
        ]
        groups = dict.fromkeys([*GROUPS, OTHER, IDLE], 0.0)
        for name, ns in ns_by_name.items():
            groups[group_of(name)] += ns / 1e6 / steps
        return {"steps": self._num_steps, "sampled_steps": steps, "groups_ms": groups, "kernels": kernels}

    def _close_window(self) -> None:
        if self._profiler is not None:
            self._profiler.__exit__(None, None, None)
            self._windows.append(self._profiler)
            self._profiler = None

    def _spans(self, window: profile) -> list[Span]:
        assert window.kineto_results is not None
        device = "CUDA" if self._is_gpu else "CPU"
        return [
            Span(event.start_ns(), event.end_ns(), event.name())
            for event in window.kineto_results.events()
            if event.device_type().name == device
        ]


def _expected_steps(workload: Workload, tokens_per_step: int) -> float:
    waves = math.ceil(workload.requests / (workload.concurrency or workload.requests))
    prefill_steps = workload.requests * sum(workload.input_lens) / 2 / tokens_per_step
    return workload.repeats * (waves * workload.output_lens[1] + prefill_steps)


def share_out(spans: Iterable[Span]) -> Iterable[tuple[str, int]]:
    """Gives each nanosecond from the first start to the last end to one span, or to `IDLE`.

    Where spans overlap, as when a kernel starts early and waits for the one before, the earlier one has it.
    """
    covered_ns = None
    for start_ns, end_ns, name in sorted(spans):
        covered_ns = start_ns if covered_ns is None else covered_ns
        if start_ns > covered_ns:
            yield IDLE, start_ns - covered_ns
        if end_ns > covered_ns:
            yield name, end_ns - max(start_ns, covered_ns)
            covered_ns = end_ns


def group_of(name: str) -> str:
    return (
        IDLE
        if name == IDLE
        else next((group for group, words in GROUPS.items() if words.search(name)), OTHER)
    )


def format_trace(trace: Mapping[str, Any]) -> str:
    step_ms = sum(trace["groups_ms"].values())
    if not step_ms:
        return "the profiler saw no kernels. It needs CUPTI, and the right to use it."

    def cells(ms: float) -> tuple[str, str]:
        return f"{ms:8.4f}", f"{ms / step_ms:6.1%}"

    rows = [("ms a step", "share", "calls", "")]
    shown = [kernel for kernel in trace["kernels"] if kernel["group"] != IDLE][:SHOWN_KERNELS]
    for group, ms in trace["groups_ms"].items():
        rows.append((*cells(ms), "", group))
        rows += [
            (*cells(kernel["ms"]), f"{kernel['calls']:6.1f}", f"  {kernel['name'][:90]}")
            for kernel in shown
            if kernel["group"] == group
        ]
    heading = f"{step_ms:.3f} ms a step, over {trace['sampled_steps']} of {trace['steps']} steps"
    return "\n".join([heading, *align(rows)])
