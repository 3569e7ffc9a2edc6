"""The route table at work: the one object through which a model reaches attention."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fmha_serve.backends.library import Kernel
from fmha_serve.backends.registry import libraries
from fmha_serve.core.batch import Batch, BatchLimits
from fmha_serve.core.case import Phase
from fmha_serve.core.routes import Route
from fmha_serve.core.tensors import upload
from fmha_serve.kvcache.manager import KVCacheManager
from fmha_serve.kvcache.sharing import with_shared_runs
from fmha_serve.kvcache.write import write_kv
from fmha_serve.selector.selector import prevents_graphs
from fmha_serve.selector.self_test import build_kernels, check_kernels


@dataclass
class _LiveRoute:
    route: Route
    kernel: Kernel
    calls: int = 0


class RoutedAttention:
    def __init__(self, manager: KVCacheManager, limits: BatchLimits) -> None:
        self._manager = manager
        self._limits = limits
        routes = manager.routes.routes
        self._live = [_LiveRoute(*pair) for pair in zip(routes, build_kernels(routes, limits), strict=True)]
        self._kernels = {
            (layer, live.route.case.phase): live.kernel for live in self._live for layer in live.route.layers
        }
        rules = ((route.case.phase, libraries()[route.library].sharing_rule(route.case)) for route in routes)
        self._sharing_rules = {phase: rule for phase, rule in rules if rule}
        # A graph pads its batch, and may so hold more tokens than any real step.
        capacity = limits.max_tokens + limits.max_requests * max(route.case.query_len for route in routes)
        self._slot_buffer = torch.empty(capacity, dtype=torch.int64, device=manager.device.torch_name)
        self._slots = self._slot_buffer[:0]
        self._tokens_of: dict[Phase, slice] = {}

    @property
    def capturable(self) -> bool:
        """Whether a step with no prefill can run under a CUDA graph."""
        return not any(prevents_graphs(live.route) for live in self._live)

    def self_test(self) -> None:
        """Runs every route on pages of its own, and raises a `SetupError` if any fails or is wrong."""
        check_kernels([(live.route, live.kernel) for live in self._live], self._limits)

    @property
    def can_share(self) -> bool:
        """Whether `plan` ever finds shared pages worth reading once."""
        return bool(self._sharing_rules)

    def plan(self, batches: Sequence[Batch]) -> bool:
        """Prepares a step whose tokens are those of `batches`, end to end: one batch for each phase.

        Gives whether the step has shared runs, and so needs the graph that was captured with them.
        """
        batches = [with_shared_runs(batch, self._sharing_rules.get(batch.phase)) for batch in batches]
        self._slots = upload(np.concatenate([batch.slots for batch in batches]), self._slot_buffer)
        self._tokens_of = {}
        start = 0
        for batch in batches:
            self._tokens_of[batch.phase] = slice(start, start + batch.num_tokens)
            start += batch.num_tokens
            for live in self._live:
                if live.route.case.phase is batch.phase:
                    live.kernel.plan(batch)
                    live.calls += len(live.route.layers)  # here, since a graph's replay runs no Python
        return any(batch.shared_runs is not None for batch in batches)

    def attend(
        self,
        layer: int,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        sinks: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Caches the step's keys and values, then attends. All are [token, head, dim]. Graph-safe."""
        pages = self._manager.pages[layer]
        write_kv(pages, self._slots, key, value)
        out = query.new_empty(query.shape)
        for phase, tokens in self._tokens_of.items():
            self._kernels[layer, phase].run(query[tokens], pages, out[tokens], sinks)
        return out

    def reset_calls(self) -> None:
        for live in self._live:
            live.calls = 0

    def report(self) -> dict[str, Any]:
        """The route table, with how many layer calls each route has served."""
        report = self._manager.routes.to_json()
        for row, live in zip(report["routes"], self._live, strict=True):
            row["calls"] = live.calls
        return report
