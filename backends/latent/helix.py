"""MLA over a context whose pages are spread over ranks. These wrap the kernels of any library.

All ranks give the same queries. The heads are cut into a run for each rank, and a rank fills only its own
run of `out`. A decode has few rows, so results travel. A prefill has many, so cached rows do.
"""

import torch

from fmha_serve.backends.latent.query import LatentQuery
from fmha_serve.backends.library import Kernel
from fmha_serve.core.batch import Batch
from fmha_serve.core.case import Phase
from fmha_serve.core.collectives import Group
from fmha_serve.core.mapping import Share
from fmha_serve.core.partition import Partition
from fmha_serve.kvcache.pools import LayerPages


def across_ranks(kernel: Kernel, phase: Phase, sharers: Group) -> Kernel:
    """It plans batches from `Partition.with_gaps`, and all `sharers` must run it together."""
    return (_ByHeads if phase is Phase.PREFILL else _ByKeys)(kernel, sharers)


def merge_partitions(outs: torch.Tensor, stats: torch.Tensor, out: torch.Tensor) -> None:
    """From [partition, token, head, dim | 2]. An empty one has no weight, and no token has only such."""
    if out.is_cuda:
        from fmha_serve.backends.latent.kernels import partitions  # a CPU install has no Triton

        partitions.merge_partitions(outs, stats, out)
    else:
        shares = (stats[..., 0] + stats[..., 1].log()).softmax(0)
        out.copy_((outs * shares[..., None]).sum(0))


class _ByKeys(Kernel):
    """Each rank attends with all heads to its own keys. Then it merges its heads' results from all."""

    def __init__(self, kernel: Kernel, sharers: Group) -> None:
        self._kernel, self._sharers = kernel, sharers
        self._partition = Partition(sharers.size, sharers.index)

    def plan(self, batch: Batch) -> None:
        self._kernel.plan(self._partition.own_keys(batch))

    def run(
        self,
        query: LatentQuery,
        pages: LayerPages,
        out: torch.Tensor,
        sinks: torch.Tensor | None = None,
        stats: torch.Tensor | None = None,
    ) -> None:
        stats = out.new_empty(*out.shape[:2], 2, dtype=torch.float32)
        self._kernel.run(query, pages, out, stats=stats)
        # As words of bits, results and statistics go in one message.
        by_rank = [
            each.view(torch.int32).unflatten(1, (self._sharers.size, -1)).transpose(0, 1)
            for each in (out, stats)
        ]
        outs, stats = self._sharers.exchange(torch.cat(by_rank, 3).contiguous()).tensor_split([-2], 3)
        own = out[:, _own_heads(out, self._sharers)]
        merge_partitions(outs.view(out.dtype), stats.view(torch.float32), own)


class _ByHeads(Kernel):
    """Each rank attends with its own heads, for which its kernel was built, to the keys of all."""

    def __init__(self, kernel: Kernel, sharers: Group) -> None:
        self._kernel, self._sharers = kernel, sharers

    def plan(self, batch: Batch) -> None:
        self._kernel.plan(batch)

    def run(
        self,
        query: LatentQuery,
        pages: LayerPages,
        out: torch.Tensor,
        sinks: torch.Tensor | None = None,
        stats: torch.Tensor | None = None,
    ) -> None:
        heads = _own_heads(out, self._sharers)
        own = out.new_empty(out[:, heads].shape)
        self._kernel.run(
            LatentQuery(query.heads[:, heads], query.up.of_heads(heads), self._sharers), pages, own
        )
        out[:, heads] = own


def _own_heads(out: torch.Tensor, sharers: Group) -> slice:
    return Share.split(out.shape[1], sharers.size, sharers.index).as_slice
