"""The route table at work: the one object through which a model reaches attention."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from fmha_serve.backends.library import Kernel
from fmha_serve.backends.registry import library_for
from fmha_serve.core.batch import NO_SLOT, Batch, BatchLimits, PaddedStep
from fmha_serve.core.case import Phase, Role
from fmha_serve.core.routes import Route
from fmha_serve.core.tensors import upload
from fmha_serve.kvcache.manager import KVCacheManager
from fmha_serve.kvcache.sharing import with_shared_runs
from fmha_serve.kvcache.write import Destination
from fmha_serve.selector.selector import prevents_graphs
from fmha_serve.selector.self_test import build_kernels, check_kernels


@dataclass
class _LiveRoute:
    route: Route
    kernel: Kernel
    calls: int = 0


class RoutedAttention:
    def __init__(self, manager: KVCacheManager, limits: BatchLimits, role: Role = Role.TARGET) -> None:
        """Serves those of the manager's layers that have this role."""
        self._manager = manager
        self._limits = limits
        routes = [route for route in manager.routes.routes if route.case.layer.role is role]
        self._live = [_LiveRoute(*pair) for pair in zip(routes, build_kernels(routes, limits), strict=True)]
        self._kernels = {
            (layer, live.route.case.phase): live.kernel for live in self._live for layer in live.route.layers
        }
        rules = (
            (route.case.phase, library_for(route.library, route.case).sharing_rule(route.case))
            for route in routes
        )
        self._sharing_rules = {phase: rule for phase, rule in rules if rule}
        capacity = max(limits.max_rows(route.case) for route in routes)
        self._slot_buffer = torch.empty(capacity, dtype=torch.int64, device=manager.device.torch_name)
        self._slots = self._slot_buffer[:0]
        self._tokens_of: dict[Phase, slice] = {}

    @property
    def capturable(self) -> bool:
        """Whether a step with no prefill can run under a CUDA graph."""
        return not any(prevents_graphs(live.route) for live in self._live)

    @cached_property
    def captures_prefill(self) -> bool:
        """Whether any step can, if it is planned with `pad_to`."""
        return all(library_for(live.route.library, live.route.case).pads_steps for live in self._live)

    def self_test(self) -> None:
        """Runs every route on pages of its own, and raises a `SetupError` if any fails or is wrong."""
        check_kernels([(live.route, live.kernel) for live in self._live], self._limits)

    @property
    def can_share(self) -> bool:
        """Whether `plan` ever finds shared pages worth reading once."""
        return bool(self._sharing_rules)

    def plan(self, batches: Sequence[Batch], pad_to: int | None = None) -> bool:
        """Prepares a step whose tokens are those of `batches`, end to end: one batch for each phase.

        Gives whether the step has shared runs, and so needs the graph that was captured with them.
        With `pad_to`, the step has that many rows, and the results of the spare ones are undefined.
        Its launches then depend only on that number, on its phases and on whether it has shared runs.
        """
        slots = [batch.slots for batch in batches]
        self._tokens_of = {}
        start, shares = 0, False
        for batch in batches:
            batch = with_shared_runs(batch, self._sharing_rules.get(batch.phase))
            shares |= batch.shared_runs is not None
            self._tokens_of[batch.phase] = slice(start, start + batch.num_tokens)
            if pad_to and self.captures_prefill:
                batch = replace(batch, graphed=True, padded_step=PaddedStep(pad_to, start))
                self._tokens_of[batch.phase] = slice(None)
            start += batch.num_tokens
            for live in self._live:
                if live.route.case.phase is batch.phase:
                    live.kernel.plan(batch)
                    live.calls += len(live.route.layers)  # here, since a graph's replay runs no Python
        if pad_to:
            slots.append(np.full(pad_to - start, NO_SLOT))
        self._slots = upload(np.concatenate(slots), self._slot_buffer)
        return shares

    def destination(self, layer: int) -> Destination:
        return Destination(self._manager.pages[layer], self._slots)

    def read(self, layer: int, query: torch.Tensor, sinks: torch.Tensor | None = None) -> torch.Tensor:
        """Attends to the cache, which holds the step's keys and values by now. Graph-safe."""
        return self.read_into(query.new_empty(query.shape), layer, query, sinks)

    def read_into(
        self, out: torch.Tensor, layer: int, query: Any, sinks: torch.Tensor | None = None
    ) -> torch.Tensor:
        """The same, for any kind of layer and its class of queries."""
        for phase, tokens in self._tokens_of.items():
            self._kernels[layer, phase].run(query[tokens], self._manager.pages[layer], out[tokens], sinks)
        return out

    def reset_calls(self) -> None:
        for live in self._live:
            live.calls = 0

    def report(self) -> dict[str, Any]:
        """The route table, with how many layer calls each route has served."""
        rows = [live.route.to_json() | {"calls": live.calls} for live in self._live]
        return {"routes": rows, "warnings": list(self._manager.routes.warnings)}
