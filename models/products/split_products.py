"""Makes whole results of the products that ranks share out. With one rank, each gives back what it got."""

from collections.abc import Callable
from typing import Concatenate, ParamSpec

import torch
import torch.nn.functional as F

from fmha_serve.core.collectives import Group
from fmha_serve.core.mapping import Share
from fmha_serve.models.products.linear import Linear
from fmha_serve.models.sharding import VECTOR

P = ParamSpec("P")
AddTo = Callable[Concatenate[torch.Tensor, P], None]


def summed(add_to: AddTo[P], group: Group) -> AddTo[P]:
    """From what adds a rank's part to a residual, to what adds the parts of all."""
    if group.size == 1:
        return add_to

    def add_all(residual: torch.Tensor, /, *arguments: P.args, **keywords: P.kwargs) -> None:
        # Summed with the residual in it, each part would be rounded at the residual's far larger size.
        part = torch.zeros_like(residual)
        add_to(part, *arguments, **keywords)
        group.sum(part)
        residual += part

    return add_all


def of_columns(linear: Linear, columns: Share) -> Linear:
    """From a product over these inputs alone, to one that picks them out of all."""
    return linear if columns.is_whole else _OfColumns(linear, columns.as_slice)


def joined(load: Callable[[Share], Linear], outputs: int, group: Group) -> Linear:
    """A product of which each member loads some outputs, and gets all."""
    shares = [Share.split(outputs, group.size, index, 2 * VECTOR) for index in range(group.size)]
    own = load(shares[group.index])
    return own if group.size == 1 else _Joined(own, list(map(len, shares)), group)


class _OfColumns(Linear):
    def __init__(self, linear: Linear, columns: slice) -> None:
        self._linear, self._columns = linear, columns

    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        return self._linear(self._own(values))

    def add_to(self, residual: torch.Tensor, values: torch.Tensor) -> None:
        self._linear.add_to(residual, self._own(values))

    def _own(self, values: torch.Tensor) -> torch.Tensor:
        # Always a copy: one row's slice is contiguous, but kernels are compiled for aligned addresses.
        return values[:, self._columns].clone(memory_format=torch.contiguous_format)


class _Joined(Linear):
    def __init__(self, linear: Linear, widths: list[int], group: Group) -> None:
        self._linear, self._widths, self._group = linear, widths, group

    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        own = self._linear(values)
        if missing := self._widths[0] - own.shape[1]:
            own = F.pad(own, (0, missing))
        parts = zip(self._group.gather(own), self._widths, strict=True)
        return torch.cat([part[:, :width] for part, width in parts], dim=1)
