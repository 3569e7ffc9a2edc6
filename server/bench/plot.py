"""Draws what a benchmark's `--json` wrote. A picture depends on that report alone."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

Json = Mapping[str, Any]

FILE_TYPES = ("png", "svg", "pdf")

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = {
    "native": "#0072B2",
    "flashinfer_xqa": "#E69F00",
    "flashinfer_fa2": "#009E73",
    "flashinfer_fa3": "#CC79A7",
    "flashinfer_trtllm_gen": "#D55E00",
    "sdpa": "#A6A6A6",
}
SPARE_COLOURS = ("#56B4E9", "#F0E442", "#000000")
INK, FAINT_INK, STRIPE = "#1A1A1A", "#666666", "#F4F4F4"
ROUNDS_QUERIES: dict[str, Any] = {"hatch": "//////", "edgecolor": "white"}
SELECTED: dict[str, Any] = {"marker": "<", "markersize": 4.5, "color": INK, "linestyle": "none"}
CEILING: dict[str, Any] = {"color": INK, "linestyle": (0, (4, 2)), "linewidth": 0.9}
WIDTH_IN, CELL_HEIGHT_IN, DPI = 9, 0.44, 200


def draw(report: Json, path: Path | str) -> None:
    """Writes the picture in the format that the file's suffix names."""
    with rc_context({"font.size": 9, "text.parse_math": False, "hatch.linewidth": 0.9}):
        figure_of(report).savefig(path, dpi=DPI, facecolor="white")


def draw_workloads(report: Json, path: Path | str) -> None:
    """For `bench engine` and `bench serve`: a row for each workload, with throughput and then latencies."""
    rows = [row for row in report["workloads"] if row["requests"]]
    titles = {
        "output_tokens_per_s": "Output tokens a second",
        "first_token_ms": "First token, ms",
        "per_token_ms": "Each later token, ms",
    }
    with rc_context({"font.size": 9, "text.parse_math": False}):
        figure = Figure((1.3 * WIDTH_IN, len(rows) * CELL_HEIGHT_IN + 1.1), layout="constrained")
        panels = figure.subplots(1, len(titles))
        for panel, (measure, title) in zip(panels, titles.items(), strict=True):
            _style(panel, len(rows))
            panel.set_title(title, loc="left", fontsize=10, fontweight="bold")
            for place, row in enumerate(rows):
                if measure == "output_tokens_per_s":
                    panel.barh(place, row[measure], 0.5, color=COLOURS["native"])
                elif ranks := row[measure]:
                    tail = [[0], [ranks["p99"] - ranks["p50"]]]
                    panel.barh(place, ranks["p50"], 0.5, xerr=tail, color=COLOURS["native"], capsize=3)
        panels[0].set_yticks(range(len(rows)), [row["workload"] for row in rows])
        figure.suptitle(f"{report['model']}: bars are medians, and whiskers reach the 99th percentile")
        figure.savefig(path, dpi=DPI, facecolor="white")


def figure_of(report: Json) -> Figure:
    """A column for each KV dtype: decode and verify above as bandwidth, and prefill below as TFLOP/s."""
    rows, ceiling = report["results"], report["read_ceiling_tb_per_s"]
    by_measure = {
        "tb_per_s": [row for row in rows if row["phase"] != "prefill"],
        "tflops": [row for row in rows if row["phase"] == "prefill"],
    }
    cells = {measure: _distinct(group, "cell") for measure, group in by_measure.items() if group}
    kv_dtypes, colours = _distinct(rows, "kv_dtype"), _colours(rows)
    heights = [len(texts) * CELL_HEIGHT_IN for texts in cells.values()]
    figure = Figure((WIDTH_IN, sum(heights) + 0.75 * len(heights) + 0.9), layout="constrained")
    grid = figure.subplots(
        len(cells), len(kv_dtypes), sharex="row", sharey="row", squeeze=False, height_ratios=heights
    )
    for panels, measure in zip(grid, cells, strict=True):
        group, is_bandwidth = by_measure[measure], measure == "tb_per_s"
        for panel, kv_dtype in zip(panels, kv_dtypes, strict=True):
            _style(panel, len(cells[measure]))
            slots = max(len(row["libraries"]) for row in group)
            for row in group:
                if row["kv_dtype"] == kv_dtype:
                    _draw_cell(panel, cells[measure].index(row["cell"]), row, measure, slots, colours)
            phases = " and ".join(_distinct(group, "phase"))
            panel.set_title(f"{kv_dtype.upper()} {phases}", loc="left", fontsize=10, fontweight="bold")
            panel.set_xlabel("TB/s of KV cache read" if is_bandwidth else "TFLOP/s", color=FAINT_INK)
            if is_bandwidth:
                panel.axvline(ceiling, zorder=0.5, **CEILING)
        values = [result[measure] for row in group for result in row["libraries"]]
        panels[0].set_xlim(0, 1.26 * max([*values, ceiling] if is_bandwidth else values, default=1))
        _label_cells(panels[0], cells[measure])
    figure.suptitle(f"Attention on {report['card']}: longer is faster", fontsize=12, fontweight="bold")
    handles = _legend(rows, colours, ceiling if "tb_per_s" in cells else None)
    figure.legend(handles=handles, loc="outside lower center", ncols=4, frameon=False)
    return figure


def _distinct(rows: Sequence[Json], key: str) -> list[str]:
    return list(dict.fromkeys(row[key] for row in rows))


def _colours(rows: Sequence[Json]) -> dict[str, str]:
    """Of the libraries that were measured, in the order of their bars."""
    names = _distinct([result for row in rows for result in row["libraries"]], "library")
    others = dict(zip((name for name in names if name not in COLOURS), cycle(SPARE_COLOURS)))
    return {name: colour for name, colour in (COLOURS | others).items() if name in names}


def _style(panel: Axes, num_cells: int) -> None:
    panel.set(ylim=(num_cells - 0.5, -0.5), yticks=[])
    panel.spines[["top", "right"]].set_visible(False)
    panel.spines[["left", "bottom"]].set_color(FAINT_INK)
    panel.tick_params(colors=FAINT_INK, length=2.5)
    for place in range(0, num_cells, 2):
        panel.axhspan(place - 0.5, place + 0.5, color=STRIPE, linewidth=0, zorder=0)


def _draw_cell(
    panel: Axes, place: int, row: Json, measure: str, slots: int, colours: Mapping[str, str]
) -> None:
    results = sorted(row["libraries"], key=lambda result: list(colours).index(result["library"]))
    for slot, result in enumerate(results):
        name, value, pitch = result["library"], result[measure], 0.84 / max(slots, 3)
        y = place + (slot - (len(results) - 1) / 2) * pitch
        hatching = ROUNDS_QUERIES if result["rounds_queries"] else {}
        panel.barh(y, value, 0.9 * pitch, color=colours[name], linewidth=0, label=name, **hatching)
        if name == row["selected"]:
            panel.annotate(
                f"◀{_number(value)}",
                (value, y),
                (1, -0.5),
                textcoords="offset points",
                va="center",
                color=INK,
                fontsize=8,
                fontweight="bold",
                zorder=0.75,  # its background hides the ceiling, and no bar
                bbox={"facecolor": "white" if place % 2 else STRIPE, "linewidth": 0, "pad": 0},
            )


def _number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}"


def _label_cells(panel: Axes, cells: Sequence[str]) -> None:
    for place, cell in enumerate(cells):
        shape, _, batch = cell.partition(": ")
        for text, rise, size, colour in ((batch, 1.5, 9, INK), (shape, -8.5, 7.5, FAINT_INK)):
            panel.annotate(
                text,
                (0, place),
                (-5, rise),
                textcoords="offset points",
                ha="right",
                size=size,
                color=colour,
            )


def _legend(rows: Sequence[Json], colours: Mapping[str, str], ceiling: float | None) -> list[Artist]:
    handles: list[Artist] = [Patch(color=colour, label=name) for name, colour in colours.items()]
    handles.append(Line2D([], [], label="selected route", **SELECTED))
    if any(result["rounds_queries"] for row in rows for result in row["libraries"]):
        handles.append(Patch(facecolor=FAINT_INK, label="rounds queries to FP8", **ROUNDS_QUERIES))
    if ceiling:
        handles.append(Line2D([], [], label=f"read ceiling, {_number(ceiling)} TB/s", **CEILING))
    return handles
