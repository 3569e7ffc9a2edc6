"""The two kinds of attention that a library gives, from which all of MLA is built.

Both multiply logits by `LayerSpec.softmax_scale`. `stats` is FP32 [token, head, 2] and contiguous, and
receives (m, l) with l * exp(m) = the sum of exp(logit). A token that sees no key gets a zero output and
(-inf, 0). Every tensor's last stride is 1, and its other strides are multiples of 16 on a GPU.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch

from fmha_serve.core.batch import Batch, Ints
from fmha_serve.kvcache.codecs import encode_float
from fmha_serve.kvcache.pools import LayerPages


def visible_keys(batch: Batch) -> Ints:
    """For each query token, how many of its request's first keys it sees."""
    return batch.positions + 1 if batch.kv_bounds is None else batch.kv_bounds


def write_statistics(stats: torch.Tensor, log_sums: torch.Tensor) -> None:
    """For a library that gives only the natural log of each softmax's sum, as [token, head]."""
    stats[..., 0], stats[..., 1] = log_sums, log_sums > -torch.inf


def clear(is_empty: torch.Tensor, out: torch.Tensor, stats: torch.Tensor | None) -> None:
    """Gives these tokens the results of seeing no key, whatever a kernel has left there."""
    out.masked_fill_(is_empty[:, None, None], 0)
    if stats is not None:
        stats[..., 0].masked_fill_(is_empty[:, None], -torch.inf)
        stats[..., 1].masked_fill_(is_empty[:, None], 0)


class AbsorbedQuery(NamedTuple):
    """The two parts that meet those of a cached row. Each has its own token and head strides."""

    latent: torch.Tensor
    """[token, head, latent]"""

    rotary: torch.Tensor
    """[token, head, rotary]"""

    def whole(self, dtype: torch.dtype) -> torch.Tensor:
        """A copy in one part. Rounding it to FP8 saturates."""
        whole = torch.cat(self, dim=2)
        return whole if dtype == whole.dtype else encode_float(whole, dtype)


class AbsorbedAttention(Protocol):
    """Decode and verify: all heads read one row for each cached token, whose latent is also the value."""

    def plan(self, batch: Batch) -> None:
        """As `Kernel.plan`. The batch may be graphed, and may have `kv_bounds`."""

    def run(
        self, query: AbsorbedQuery, pages: LayerPages, out: torch.Tensor, stats: torch.Tensor | None
    ) -> None:
        """`out` is contiguous [token, head, latent]. Cached rows are to be multiplied by their scale."""

    def load(self, query: AbsorbedQuery, pages: LayerPages, out: torch.Tensor) -> None:
        """As `Kernel.load`."""
        return


class Ragged(NamedTuple):
    """The requests of one dense call. Their queries lie end to end, and so do their keys."""

    query_lens: Ints
    kv_lens: Ints
    """May be zero where the call is not causal."""

    causal: bool
    """The queries are the last of their request's keys. Otherwise each sees all of them."""


class Expanded(NamedTuple):
    """In the queries' dtype. `keys` and `values` are views of one product, so their rows have gaps."""

    keys: torch.Tensor
    """[key, head, key_dim]"""

    rotary: torch.Tensor
    """[key, rotary]: the rest of every head's key, with any row stride."""

    values: torch.Tensor
    """[key, head, value_dim]"""

    def whole_keys(self) -> torch.Tensor:
        """A copy, for a library that cannot take a key in two parts."""
        return torch.cat([self.keys, self.rotary[:, None].expand(-1, self.keys.shape[1], -1)], dim=2)


class DenseAttention(Protocol):
    """Prefill: attention over keys and values that have been expanded for each head. Never graphed."""

    def plan(self, calls: Sequence[Ragged]) -> None:
        """Prepares the calls that each layer of a step will make. A long prefix makes many."""

    def run(
        self, call: int, query: torch.Tensor, kv: Expanded, out: torch.Tensor, stats: torch.Tensor | None
    ) -> None:
        """Makes the planned call of that number.

        `query` is [token, head, key_dim + rotary] with any token stride, and `out` is contiguous
        [token, head, value_dim].
        """

    def load(self, query: torch.Tensor, kv: Expanded, out: torch.Tensor) -> None:
        """Builds every launch for tensors like these: causal or not, with statistics or without."""
        return
