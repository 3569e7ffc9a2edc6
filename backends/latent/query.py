"""What an MLA layer gives its kernel."""

from dataclasses import dataclass, replace

import torch


@dataclass(frozen=True)
class LatentQuery:
    heads: torch.Tensor
    """[token, head, key_dim + rotary], with any token stride."""

    up: torch.Tensor
    """The layer's up-projection, contiguous [head, key_dim + value_dim, latent]. The kernel applies it
    either to the cached latents or to the queries and results, whichever costs less in its phase."""

    def __getitem__(self, tokens: slice) -> "LatentQuery":
        return replace(self, heads=self.heads[tokens])
