"""The route table as text, for `check` and for the server's start."""

from collections.abc import Sequence

from fmha_serve.core.case import LayerSpec
from fmha_serve.core.routes import Route, format_layers
from fmha_serve.engine.cache_size import describe_costs
from fmha_serve.engine.deployment import Deployment
from fmha_serve.selector.resolve import TunedRoute

# The layers come last because an alternating pattern makes a long list.
HEADINGS = ("role", "attention", "phase", "page", "kv", "library", "layers")


def format_route_table(deployment: Deployment) -> str:
    """One row a route, with the libraries that it passed over beneath it. Lines are never wrapped."""
    routes = deployment.routes.routes
    heading, *texts = align([HEADINGS, *map(_cells, routes)])
    lines = [f"Attention routes of {deployment.settings.model_id} on {deployment.device}", "", heading]
    for route, text in zip(routes, texts, strict=True):
        lines.append(text)
        if isinstance(route, TunedRoute):
            lines.append(f"    order from the profile: {', '.join(route.tuned_order)}")
        if route.rounds_queries:
            lines.append(f"    {route.library} rounds queries to FP8 here, which costs accuracy")
        lines += (f"    not {name}: {'; '.join(reasons)}" for name, reasons in route.passed_over.items())
    warnings = (f"Warning: {warning}" for warning in deployment.routes.warnings)
    decision = f"Layout {deployment.mapping.name}. {deployment.modeling}"
    return "\n".join([*lines, "", decision, "", *describe_costs(deployment), *warnings])


def align(rows: Sequence[Sequence[str]]) -> list[str]:
    """A line for each row, with the columns lined up."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _cells(route: Route) -> tuple[str, ...]:
    case = route.case
    cells = (case.layer.role, _shape(case.layer), case.phase, case.page_size, case.kv_dtype, route.library)
    return (*map(str, cells), format_layers(route.layers))


def _shape(layer: LayerSpec) -> str:
    parts = [f"{layer.kind} {layer.num_heads}/{layer.num_kv_heads} x {layer.head_dim}"]
    if layer.window:
        parts.append(f"window {layer.window}")
    if layer.has_sinks:
        parts.append("sinks")
    return ", ".join(parts)
