"""Experts under attention DP, where each rank has tokens of its own and a share of the experts.

The ranks pad their rows to one number and gather them. Each computes its share for all of them, and gets
back the sum for its own. Rows never mix, so a spare row may hold anything.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from fmha_serve.core.collectives import Ranks
from fmha_serve.models.experts import Experts
from fmha_serve.models.products.linear import Norm

MOST_ROWS = 8192
"""In one call of the experts, whose buffers would otherwise grow with the number of ranks."""


class _Routed(NamedTuple):
    own: torch.Tensor
    gathered: torch.Tensor
    choices: list[Any]


class GatheredExperts:
    def __init__(self, experts: Experts, ranks: Ranks) -> None:
        self._experts, self._group, self._current = experts, ranks.data, ranks.current

    def route(self, values: torch.Tensor, norm: Norm | None) -> tuple[torch.Tensor, _Routed]:
        """Every rank routes every token, which costs less than a second gather for the choices."""
        normed = norm(values) if norm else values
        gathered = self._gather(normed)
        choices = [self._experts.route(rows, None)[1] for rows in gathered.split(MOST_ROWS)]
        return normed, _Routed(normed, gathered, choices)

    def add_to(self, residual: torch.Tensor, values: torch.Tensor, choice: _Routed) -> None:
        # Latent experts work on other values than their router reads.
        gathered = choice.gathered if values is choice.own else self._gather(values)
        total = torch.zeros_like(gathered)
        for call in zip(total.split(MOST_ROWS), gathered.split(MOST_ROWS), choice.choices, strict=True):
            self._experts.add_to(*call)
        residual += self._group.sum_parts(total.unflatten(0, (self._group.size, -1)))[: len(residual)]

    def _gather(self, values: torch.Tensor) -> torch.Tensor:
        spare = (self._current.most_rows or len(values)) - len(values)
        assert spare >= 0, "this rank has more rows than were agreed on"
        return self._group.gather(F.pad(values, (0, 0, 0, spare)) if spare else values).flatten(0, 1)
