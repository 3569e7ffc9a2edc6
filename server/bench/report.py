"""From the timings of requests to one report, which `bench engine` and `bench serve` share."""

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean, median
from typing import Any, NamedTuple

import numpy as np

from fmha_serve.server.bench.files import check_json_writable, check_plot_file, write_json
from fmha_serve.server.bench.workload import Workload
from fmha_serve.server.route_table import align

Json = dict[str, Any]

PERCENTILES = (50, 90, 99)


class Timing(NamedTuple):
    """One request that succeeded. Times count from the start of its run."""

    group: str
    due_s: float
    """When it had arrived and had a place to run. Any lateness in sending it counts against it."""

    first_token_s: float
    last_token_s: float
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    """Of all its choices."""

    tokens_per_step: float | None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("results").add_argument
    add("--json", type=Path, metavar="FILE", help="also write the results here, after each workload")
    add("--plot", type=Path, metavar="FILE", help="also draw them there, as .png, .svg or .pdf")


def summarize(workload: Workload, runs: Sequence[Sequence[Timing]]) -> Json:
    """Totals are the median run's, and percentiles are over the requests of all runs."""
    row = {"workload": workload.name, **_figures(runs, workload.n)}
    groups = sorted({timing.group for run in runs for timing in run})
    if len(groups) > 1:
        row["groups"] = {
            group: _figures([[each for each in run if each.group == group] for run in runs], workload.n)
            for group in groups
        }
    return row


def _figures(runs: Sequence[Sequence[Timing]], n: int) -> Json:
    runs = [run for run in runs if run]
    timings = [timing for run in runs for timing in run]
    if not timings:
        return {"requests": 0}
    totals_s = [max(timing.last_token_s for timing in run) for run in runs]
    counts = {
        name: [sum(getattr(timing, name) for timing in run) for run in runs]
        for name in ("prompt_tokens", "cached_tokens", "output_tokens")
    }
    gains = [timing.tokens_per_step for timing in timings if timing.tokens_per_step is not None]
    return {
        "requests": median(map(len, runs)),
        "total_s": median(totals_s),
        **{name: median(values) for name, values in counts.items()},
        "output_tokens_per_s": median(np.divide(counts["output_tokens"], totals_s).tolist()),
        "total_tokens_per_s": median(
            (np.add(counts["prompt_tokens"], counts["output_tokens"]) / totals_s).tolist()
        ),
        "first_token_ms": _percentiles([each.first_token_s - each.due_s for each in timings]),
        "per_token_ms": _percentiles([
            (each.last_token_s - each.first_token_s) / (each.output_tokens / n - 1)
            for each in timings
            if each.output_tokens > n
        ]),
        "request_ms": _percentiles([each.last_token_s - each.due_s for each in timings]),
        "acceptance_length": fmean(gains) if gains else None,
    }  # fmt: skip


def _percentiles(times_s: Sequence[float]) -> dict[str, float]:
    return {f"p{rank}": 1e3 * float(np.percentile(times_s, rank)) for rank in PERCENTILES if times_s}


class Report:
    """Saved after each workload, so that a run that is cut short keeps what it has."""

    def __init__(self, args: argparse.Namespace) -> None:
        """Make it first: a bad path should not cost a whole run."""
        self.content: Json = {"workloads": []}
        self._json_file: Path | None = args.json
        self._plot_file: Path | None = args.plot
        check_json_writable(self._json_file)
        if self._plot_file:
            check_plot_file(self._plot_file)

    def add(self, row: Json, **latest: Any) -> None:
        self.content["workloads"].append(row)
        self.content |= latest
        write_json(self.content, self._json_file)

    def finish(self) -> None:
        print(format_table(self.content["workloads"]), flush=True)
        if self._plot_file:
            from fmha_serve.server.bench.plot import draw_workloads

            draw_workloads(self.content, self._plot_file)


def format_table(rows: Sequence[Json]) -> str:
    ranks = "/".join(f"p{rank}" for rank in PERCENTILES)
    headings = ("total s", "output tok/s", "all tok/s", f"first token ms {ranks}", f"per token ms {ranks}")
    lines: list[tuple[str, ...]] = [(*headings, "acceptance", "workload")]
    for row in rows:
        lines.append((*_cells(row), row["workload"]))
        lines += [(*_cells(figures), f"  {group}") for group, figures in row.get("groups", {}).items()]
    return "\n".join(align(lines))


def _cells(figures: Mapping[str, Any]) -> list[str]:
    return [
        *(_number(figures.get(name)) for name in ("total_s", "output_tokens_per_s", "total_tokens_per_s")),
        *(
            " / ".join(map(_number, figures.get(name, {}).values())) or "-"
            for name in ("first_token_ms", "per_token_ms")
        ),
        _number(figures.get("acceptance_length")),
    ]


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:,.0f}" if value >= 1000 else f"{value:#.4g}"
