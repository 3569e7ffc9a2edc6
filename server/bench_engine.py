"""`fmha-serve bench engine`: random token prompts, submitted at once, greedy, with no tokenizer or HTTP."""

import argparse
import json
import re
import time
from dataclasses import dataclass, fields, replace
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Any

import numpy as np
from rich.console import Console
from rich.table import Table

from fmha_serve.config import flags
from fmha_serve.core.errors import ConfigError, FmhaServeError
from fmha_serve.engine.deployment import plan_deployment
from fmha_serve.engine.sampling_params import SamplingParams

if TYPE_CHECKING:
    from fmha_serve.engine.engine import Engine

_LONE_REQUEST_WARMUPS, _LONE_REQUEST_RUNS = 5, 20
_COLUMNS = {
    "total_s": "total s",
    "output_tokens_per_s": "output tok/s",
    "total_tokens_per_s": "all tok/s",
    "first_token_ms": "first token ms",
    "per_token_ms": "per token ms",
    "preemptions": "preempted",
}


@dataclass(frozen=True)
class Workload:
    requests: int
    shared_len: int
    input_len: int
    output_len: int

    def __post_init__(self) -> None:
        if min(self.requests, self.input_len, self.output_len) < 1 or self.shared_len < 0:
            raise ConfigError(
                f"The workload {self} needs at least one request, input token and output token."
            )

    @classmethod
    def parse(cls, text: str) -> "Workload":
        match = re.fullmatch(r"(\d+k?)x(?:(\d+k?)\+)?(\d+k?)/(\d+k?)", text)
        if not match:
            raise ConfigError(f"{text!r} is not a workload. Write REQUESTSx[SHARED+]INPUT/OUTPUT: 256x1k/256")
        return cls(*(int(part.rstrip("k")) * (1024 if "k" in part else 1) for part in match.groups("0")))

    def __str__(self) -> str:
        shared = f"{self.shared_len}+" if self.shared_len else ""
        return f"{self.requests}x{shared}{self.input_len}/{self.output_len}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_arguments(parser)
    add = parser.add_argument_group("benchmark").add_argument
    add("--requests", type=int, default=256, help="submitted at once (default 256)")
    add("--input_len", type=int, default=1024, help="each request's own prompt tokens (default 1024)")
    add("--output_len", type=int, default=256, help="tokens to generate for each (default 256)")
    add("--shared_len", type=int, default=0, help="tokens that all prompts start with (default 0)")
    add(
        "--workload",
        action="append",
        metavar="REQUESTSx[SHARED+]INPUT/OUTPUT",
        help="in place of the four flags above, such as 256x1k/256; repeat it for several",
    )
    add("--temperature", type=float, default=0.0, help="default 0: greedy")
    add("--top_p", type=float, default=1.0)
    add("--json", type=Path, metavar="FILE", help="also write the results here, after each workload")


def run(args: argparse.Namespace) -> None:
    started = time.perf_counter()
    workloads = [Workload.parse(text) for text in args.workload or ()]
    workloads = workloads or [Workload(*(getattr(args, field.name) for field in fields(Workload)))]
    params = SamplingParams(temperature=args.temperature, top_p=args.top_p, ignore_eos=True)
    _save({}, args.json)  # a bad path should not cost a whole run
    deployment = plan_deployment(flags.settings_from(args))
    from fmha_serve.engine.engine import Engine  # loading torch is part of the start-up time

    engine = Engine(deployment)
    rng, vocab_size = np.random.default_rng(0), deployment.model_config.vocab_size
    _time_once(engine, Workload(1, 0, 1, 1), params, rng, vocab_size)
    report: dict[str, Any] = {
        "model": deployment.settings.model,
        "device": str(deployment.device),
        "startup_s": time.perf_counter() - started,
        "cache_tokens": engine.stats.num_pages * engine.stats.page_size,
        "workloads": [],
    }
    for workload in workloads:
        if workload.shared_len + workload.input_len + workload.output_len > engine.max_seq_len:
            raise ConfigError(f"The workload {workload} exceeds the context of {engine.max_seq_len} tokens.")
    for workload in workloads:
        warmups, timed = (_LONE_REQUEST_WARMUPS, _LONE_REQUEST_RUNS) if workload.requests == 1 else (0, 1)
        runs = [_time_once(engine, workload, params, rng, vocab_size) for _ in range(warmups + timed)]
        figures = {name: median(each[name] for each in runs[warmups:]) for name in runs[0]}
        report["workloads"].append({"workload": str(workload), **figures})
        _save(report | engine.attention.report(), args.json)
    _print(report)


def _time_once(
    engine: "Engine", workload: Workload, params: SamplingParams, rng: np.random.Generator, vocab_size: int
) -> dict[str, float]:
    """Every run draws new prompts, so none finds the pages of an earlier one."""
    shared = rng.integers(vocab_size, size=workload.shared_len).tolist()
    own = rng.integers(vocab_size, size=(workload.requests, workload.input_len)).tolist()
    prompts, params = [shared + tokens for tokens in own], replace(params, max_tokens=workload.output_len)
    first_s: dict[int, float] = {}
    last_s: dict[int, float] = {}
    num_output_tokens, before = 0, engine.stats

    started = time.perf_counter()
    for request_id, prompt in enumerate(prompts):
        engine.add(request_id, prompt, params)
    while engine.has_work:
        outputs = engine.step()
        now_s = time.perf_counter() - started
        for output in outputs:
            if output.error:
                raise FmhaServeError(output.error)
            num_output_tokens += len(output.token_ids)
            first_s.setdefault(output.request_id, now_s)
            last_s[output.request_id] = now_s

    total_s = max(last_s.values())
    figures = {
        "total_s": total_s,
        "output_tokens": num_output_tokens,
        "output_tokens_per_s": num_output_tokens / total_s,
        "total_tokens_per_s": (num_output_tokens + sum(map(len, prompts))) / total_s,
        "first_token_ms": 1e3 * median(first_s.values()),
        "steps": engine.stats.num_steps - before.num_steps,
        "computed_tokens": engine.stats.num_computed_tokens - before.num_computed_tokens,
        "preemptions": engine.stats.num_preemptions - before.num_preemptions,
    }
    if workload.output_len > 1:
        decode_s = median(last_s[request_id] - first_s[request_id] for request_id in first_s)
        figures["per_token_ms"] = 1e3 * decode_s / (workload.output_len - 1)
    return figures


def _save(report: dict[str, Any], path: Path | None) -> None:
    try:
        if path:
            path.write_text(json.dumps(report, indent=2) + "\n")
    except OSError as error:
        raise ConfigError(f"Cannot write --json {path}: {error.strerror}.") from error


def _print(report: dict[str, Any]) -> None:
    table = Table(box=None)
    table.add_column("workload", no_wrap=True)
    for heading in _COLUMNS.values():
        table.add_column(heading, justify="right")
    for row in report["workloads"]:
        cells = (
            f"{round(row[name], 3 if row[name] < 100 else None):,}" if name in row else "-"
            for name in _COLUMNS
        )
        table.add_row(row["workload"], *cells)
    print(f"Start to first token: {report['startup_s']:.1f} s on {report['device']}")
    print(f"Cache capacity: {report['cache_tokens']:,} tokens")
    Console().print(table)
