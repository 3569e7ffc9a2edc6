"""What a sparse layer asks of its kernel."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class SparseQuery:
    """Both tensors may have any token stride."""

    heads: torch.Tensor
    """[token, head, dim]."""

    index_heads: torch.Tensor
    """[token, KV head, index dim]. Each picks the blocks for the heads of its group."""

    def __getitem__(self, tokens: slice) -> "SparseQuery":
        return SparseQuery(self.heads[tokens], self.index_heads[tokens])
