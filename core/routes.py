"""The route table: which library serves each case, and why the earlier ones do not."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from fmha_serve.core.case import AttentionCase, ScaleOrder


@dataclass(frozen=True)
class Route:
    case: AttentionCase
    layers: tuple[int, ...]
    library: str
    passed_over: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    rounds_queries: bool = False
    """The library rounds queries to FP8 in this case, which costs accuracy."""

    scale_order: ScaleOrder = ScaleOrder.LINEAR
    """The same for all routes of a layer: every library that reads its pool agrees on it."""

    def to_json(self) -> dict[str, Any]:
        return {
            "role": self.case.layer.role.value,
            "layers": list(self.layers),
            "phase": self.case.phase.value,
            "page_size": self.case.page_size,
            "kv_dtype": self.case.kv_dtype.value,
            "library": self.library,
            "rounds_queries": self.rounds_queries,
            "passed_over": {name: list(reasons) for name, reasons in self.passed_over.items()},
        }


@dataclass(frozen=True)
class Routes:
    routes: tuple[Route, ...] = ()
    warnings: tuple[str, ...] = ()

    def __add__(self, other: "Routes") -> "Routes":
        return Routes(self.routes + other.routes, tuple(dict.fromkeys(self.warnings + other.warnings)))

    def to_json(self) -> dict[str, Any]:
        return {"routes": [route.to_json() for route in self.routes], "warnings": list(self.warnings)}


def format_layers(layers: Sequence[int]) -> str:
    """Layer numbers with runs folded, as in `0-2, 60`."""
    runs = ([layer for _, layer in run] for _, run in groupby(enumerate(layers), lambda at: at[1] - at[0]))
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
