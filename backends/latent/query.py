"""What an MLA layer gives its kernel."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch

from fmha_serve.core.collectives import Group


@dataclass(frozen=True)
class UpProjection:
    """From a latent to every head's key and value. A kernel applies it to the cached latents, or to the
    queries and results, whichever costs less in its phase."""

    weight: torch.Tensor
    """[output, latent]: all heads' keys and then all their values, so that a product's values are compact
    within a row, as every library can read them."""

    num_heads: int
    key_dim: int

    @classmethod
    def of(cls, by_head: torch.Tensor, key_dim: int) -> "UpProjection":
        """From a checkpoint's order, [head, key | value, latent]."""
        parts = [part.flatten(0, 1) for part in by_head.tensor_split([key_dim], 1)]
        return cls(torch.cat(parts), len(by_head), key_dim)

    @cached_property
    def by_head(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The weights of keys and of values, each [head, dim, latent]."""
        return self.split(self.weight, 0)

    def of_heads(self, heads: slice) -> "UpProjection":
        """A copy for these alone."""
        keys, values = (part[heads] for part in self.by_head)
        return UpProjection(torch.cat([keys.flatten(0, 1), values.flatten(0, 1)]), len(keys), self.key_dim)

    def split(self, outputs: torch.Tensor, axis: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Views of the keys and the values, in which that axis becomes [head, dim]."""
        keys, values = outputs.tensor_split([self.num_heads * self.key_dim], axis)
        return keys.unflatten(axis, (self.num_heads, -1)), values.unflatten(axis, (self.num_heads, -1))


@dataclass(frozen=True)
class LatentQuery:
    heads: torch.Tensor
    """[token, head, key_dim + rotary], with any token stride."""

    up: UpProjection
    sharers: Group | None = None
    """In a prefill under Helix. A cached row is on one of these ranks and is zeros on the others, so
    a kernel sums the rows that it reads over them."""

    def __getitem__(self, tokens: slice) -> "LatentQuery":
        return replace(self, heads=self.heads[tokens])
