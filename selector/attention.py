"""The route table at work: the one object through which a model reaches attention."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np
import torch

from fmha_serve.backends.latent.helix import across_ranks
from fmha_serve.backends.library import FmhaLibrary, Kernel
from fmha_serve.backends.registry import library_for
from fmha_serve.core.batch import NO_SLOT, Batch, BatchLimits, PaddedStep
from fmha_serve.core.case import Phase, Role
from fmha_serve.core.collectives import Ranks
from fmha_serve.core.partition import Partition
from fmha_serve.core.routes import Route
from fmha_serve.core.tensors import upload
from fmha_serve.kvcache.manager import KVCacheManager
from fmha_serve.kvcache.sharing import SharingRule, with_shared_runs
from fmha_serve.kvcache.write import Destination
from fmha_serve.selector.self_test import build_kernels, check_kernels


class Outside(Protocol):
    def __call__(self, call: Callable[..., None], *arguments: Any) -> None:
        """Has a call made between two graphs, whenever they are replayed."""


@dataclass(slots=True)
class _LiveRoute:
    route: Route
    kernel: Kernel
    library: FmhaLibrary
    reads_shared_runs: bool = False
    calls: int = 0
    rows: slice = field(default_factory=lambda: slice(0))
    """Its part of the planned step."""

    is_outside: bool = False
    """That step is for a graph, which cannot hold this kernel."""


@dataclass(slots=True)
class _LiveGroup:
    """Layers with page numbers of their own."""

    slot_buffer: torch.Tensor
    slots: torch.Tensor
    routes: dict[Phase, list[_LiveRoute]] = field(default_factory=dict)
    sharing_rules: dict[Phase, SharingRule] = field(default_factory=dict)
    partition: Partition | None = None
    """Set where other ranks hold some of its pages."""


class RoutedAttention:
    def __init__(
        self,
        manager: KVCacheManager,
        limits: BatchLimits,
        role: Role = Role.TARGET,
        ranks: Ranks | None = None,
    ) -> None:
        """Serves those of the manager's layers that have this role. Helix needs the `ranks`."""
        self._manager = manager
        self._limits = limits
        routes = [route for route in manager.routes.routes if route.case.layer.role is role]
        self._kernels = list(zip(routes, build_kernels(routes, limits), strict=True))
        self._live = [_live_route(route, kernel, ranks) for route, kernel in self._kernels]
        self._route_of = {
            (layer, live.route.case.phase): live for live in self._live for layer in live.route.layers
        }
        self.page_sizes: dict[int, int] = {}
        """By number, the groups that have layers of this role. A step has a batch for each, in each phase."""

        self._groups: dict[int, _LiveGroup] = {}
        self._group_of: dict[int, _LiveGroup] = {}
        capacity = max(limits.max_rows(route.case) for route in routes)
        for number, group in enumerate(manager.paging.groups):
            if members := [live for live in self._live if live.route.layers[0] in group.layers]:
                buffer = torch.empty(capacity, dtype=torch.int64, device=manager.device.torch_name)
                self.page_sizes[number] = group.page_size
                self._groups[number] = _live_group(members, buffer, may_share=group.keeps_all_tokens)
                if ranks and members[0].route.case.context_ranks > 1:
                    self._groups[number].partition = Partition(ranks.context.size, ranks.context.index)
                self._group_of |= dict.fromkeys(group.layers, self._groups[number])
        self._phases: Sequence[Phase] = ()
        self._skipped: set[int] = set()
        self.outside: Outside | None = None
        """Set while a graph is captured."""

    def self_test(self) -> None:
        """Runs every route on pages of its own, and raises a `SetupError` if any fails or is wrong."""
        check_kernels(self._kernels, self._limits)

    @property
    def can_share(self) -> bool:
        """Whether `plan` ever finds shared pages worth reading once."""
        return any(group.sharing_rules for group in self._groups.values())

    def plan(self, batches: Sequence[Batch], pad_to: int | None = None) -> bool:
        """Prepares a step whose tokens lie phase after phase. It has a batch for each phase and group.

        Gives whether the step has shared runs, and so needs the graph that was captured with them.
        With `pad_to`, the step has that many rows, and the results of the spare ones are undefined.
        Its launches then depend only on that number, on its phases and on whether it has shared runs,
        but for those that go to `outside`.
        """
        self._phases = list(dict.fromkeys([batch.phase for batch in batches]))
        assert len(batches) == len(self._phases) * len(self._groups), "a group of layers has no batch"
        shares = False
        for number, group in self._groups.items():
            start, slots = 0, []
            for batch in batches:
                if batch.group == number:
                    if group.partition:
                        batch = group.partition.with_gaps(batch)
                    shares |= _plan_batch(group, batch, start, pad_to)
                    slots.append(batch.slots)
                    start += batch.num_tokens
            if pad_to:
                slots.append(np.full(pad_to - start, NO_SLOT))
            group.slots = upload(np.concatenate(slots), group.slot_buffer)
        return shares

    def destination(self, layer: int) -> Destination:
        return Destination(self._manager.pages[layer], self._group_of[layer].slots)

    def read(self, layer: int, query: torch.Tensor, sinks: torch.Tensor | None = None) -> torch.Tensor:
        """Attends to the cache, which holds the step's keys and values by now. Graph-safe."""
        return self.read_into(query.new_empty(query.shape), layer, query, sinks)

    def read_into(
        self, out: torch.Tensor, layer: int, query: Any, sinks: torch.Tensor | None = None
    ) -> torch.Tensor:
        """The same, for any kind of layer and its class of queries."""
        if layer in self._skipped:
            return out.zero_()
        if not self.outside:
            self._run(layer, self._phases, query, out, sinks)
            return out
        left_out = [phase for phase in self._phases if self._route_of[layer, phase].is_outside]
        self._run(layer, [phase for phase in self._phases if phase not in left_out], query, out, sinks)
        if left_out:
            self.outside(self._run, layer, left_out, query, out, sinks)
        return out

    def _run(
        self, layer: int, phases: Sequence[Phase], query: Any, out: torch.Tensor, sinks: torch.Tensor | None
    ) -> None:
        for phase in phases:
            live = self._route_of[layer, phase]
            live.kernel.run(query[live.rows], self._manager.pages[layer], out[live.rows], sinks)

    @contextmanager
    def last_layers_only(self) -> Iterator[None]:
        """Each route runs for its last layer, and gives zeros for the others. It takes as much memory."""
        self._skipped = {layer for live in self._live for layer in live.route.layers[:-1]}
        try:
            yield
        finally:
            self._skipped = set()

    def reset_calls(self) -> None:
        for live in self._live:
            live.calls = 0

    def report(self) -> dict[str, Any]:
        """The route table, with how many layer calls each route has served."""
        rows = [live.route.to_json() | {"calls": live.calls} for live in self._live]
        return {"routes": rows, "warnings": list(self._manager.routes.warnings)}


def _live_route(route: Route, kernel: Kernel, ranks: Ranks | None) -> _LiveRoute:
    if route.case.context_ranks > 1:
        assert ranks, "Helix needs the other ranks"
        kernel = across_ranks(kernel, route.case.phase, ranks.context)
    return _LiveRoute(route, kernel, library_for(route.library, route.case))


def _live_group(members: Sequence[_LiveRoute], slot_buffer: torch.Tensor, *, may_share: bool) -> _LiveGroup:
    group = _LiveGroup(slot_buffer, slot_buffer[:0])
    for live in members:
        case = live.route.case
        group.routes.setdefault(case.phase, []).append(live)
        if may_share and (rule := live.library.sharing_rule(case)):
            group.sharing_rules[case.phase], live.reads_shared_runs = rule, True
    return group


def _plan_batch(group: _LiveGroup, batch: Batch, start: int, pad_to: int | None) -> bool:
    """For a batch whose tokens begin at row `start`. Gives whether it has shared runs."""
    rule = group.sharing_rules.get(batch.phase)
    shared = with_shared_runs(batch, rule)
    if batch.shared_runs is not None:
        batch = replace(batch, shared_runs=None)
    for live in group.routes[batch.phase]:
        library, planned = live.library, shared if live.reads_shared_runs else batch
        live.is_outside = not library.pads_steps if pad_to else batch.graphed and not library.capturable
        if live.is_outside:
            planned = planned.without_fillers()
        live.rows = slice(start, start + planned.num_tokens)
        if pad_to and not live.is_outside:
            planned = replace(planned, graphed=True, padded_step=PaddedStep(pad_to, start))
            live.rows = slice(None)
        live.kernel.plan(planned)
        live.calls += len(live.route.layers)  # here, since a graph's replay runs no Python
    return rule is not None and shared.shared_runs is not None
