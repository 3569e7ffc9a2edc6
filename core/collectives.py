"""What a model's ranks say to each other within a forward pass, over torch.distributed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from fmha_serve.core.mapping import Axis, Mapping

NewGroup = Callable[[tuple[int, ...]], Any]
"""Makes the process group of these ranks. As with `dist.new_group`, the other ranks call it too."""


@dataclass
class Pass:
    """What the engine tells the groups about the forward pass that it launches."""

    outside: Callable[..., None] | None = None
    """Set while a graph is captured. It has a call made between two graphs, whenever they are replayed."""

    most_rows: int | None = None
    """Under attention DP, the most rows that any rank has. None says that all have as many."""


class Group:
    """Every member makes the same calls in the same order, with contiguous tensors of the same shape."""

    def __init__(self, members: tuple[int, ...], rank: int, process_group: Any, current: Pass) -> None:
        self.size, self.index = len(members), members.index(rank)
        self._group, self._current = process_group, current
        self._is_on_host = process_group is not None and process_group.name() == "gloo"

    def sum(self, values: torch.Tensor) -> None:
        """In place."""
        if self.size > 1:
            self._call(lambda out, _: dist.all_reduce(out, group=self._group), values, values)

    def gather(self, values: torch.Tensor) -> torch.Tensor:
        """[member, *shape]."""
        out = values.new_empty(self.size, *values.shape)
        self._call(lambda out, own: _all_gather(out.view(-1), own.view(-1), group=self._group), out, values)
        return out

    def sum_parts(self, parts: torch.Tensor) -> torch.Tensor:
        """From [member, *shape]: the sum of what all members have for this one."""
        out = parts.new_empty(parts.shape[1:])
        self._call(
            lambda out, own: _reduce_scatter(out.view(-1), own.view(-1), group=self._group), out, parts
        )
        return out

    def exchange(self, parts: torch.Tensor) -> torch.Tensor:
        """From [receiver, *shape] to [sender, *shape]."""
        out = torch.empty_like(parts)
        self._call(lambda out, own: dist.all_to_all_single(out, own, group=self._group), out, parts)
        return out

    def broadcast(self, values: torch.Tensor, sender: int) -> None:
        """In place."""
        self._call(lambda out, _: dist.broadcast(out, group=self._group, group_src=sender), values, values)

    def send(self, values: torch.Tensor, receiver: int) -> None:
        self._call(lambda _, own: self._group.send([own], receiver, 0).wait(), None, values)

    def receive(self, out: torch.Tensor, sender: int) -> None:
        self._call(lambda out, _: self._group.recv([out], sender, 0).wait(), out, out)

    def _call(
        self, collective: Callable[[Any, Any], object], out: torch.Tensor | None, own: torch.Tensor
    ) -> None:
        if not (self._is_on_host and own.is_cuda):
            collective(out, own)
        elif self._current.outside:
            self._current.outside(_through_host, collective, out, own)
        else:
            _through_host(collective, out, own)


# torch 2.13 renames these two, and warns of the old names.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def _through_host(
    collective: Callable[[Any, Any], object], out: torch.Tensor | None, own: torch.Tensor
) -> None:
    """gloo has only some collectives for a GPU's tensors, and no graph can hold any of them."""
    staged = own.cpu()
    if out is None:
        collective(None, staged)
        return
    result = staged if out.data_ptr() == own.data_ptr() else torch.empty_like(out, device="cpu")
    collective(result, staged)
    out.copy_(result)


@dataclass(frozen=True)
class Ranks:
    """One rank's mapping, and its group along each `Axis`."""

    mapping: Mapping
    current: Pass
    tensor: Group
    data: Group
    context: Group
    pipeline: Group


def connect(mapping: Mapping | None = None, new_group: NewGroup | None = None) -> Ranks:
    """Every rank calls it, once the default process group exists. A lone rank needs none."""
    mapping, current = mapping or Mapping(), Pass()
    make = new_group or (lambda members: dist.new_group(list(members)))
    distinct = dict.fromkeys(members for axis in Axis for members in mapping.groups(axis))
    made = {members: make(members) for members in distinct if len(members) > 1}
    own = {axis.value: mapping.group(axis) for axis in Axis}
    groups = {name: Group(members, mapping.rank, made.get(members), current) for name, members in own.items()}
    return Ranks(mapping, current, **groups)
