"""Block selection in plain torch."""

import torch
import torch.nn.functional as F

from fmha_serve.core.case import BlockSparsity


def select_blocks(
    index_heads: torch.Tensor, index_keys: torch.Tensor, positions: torch.Tensor, sparsity: BlockSparsity
) -> torch.Tensor:
    """The blocks [token, KV head, place] that index heads at these positions pick from FP32 [key, dim].

    A block scores as its best visible key, and the lower of two equal blocks wins. Where a token sees
    fewer blocks than there are places, the rest hold blocks after its own, which causality hides.
    """
    size, device = sparsity.block_size, index_keys.device
    scores = index_heads.float() @ index_keys.T
    scores.masked_fill_(torch.arange(len(index_keys), device=device) > positions[:, None, None], -torch.inf)
    scores = F.pad(scores, (0, -len(index_keys) % size), value=-torch.inf).unflatten(-1, (-1, size)).amax(-1)
    blocks = torch.arange(scores.shape[-1], device=device)
    distance = (positions // size)[:, None, None] - blocks
    is_forced = (distance >= 0) & ((distance < sparsity.local_blocks) | (blocks < sparsity.initial_blocks))
    scores.masked_fill_(is_forced, torch.inf)
    return torch.argsort(scores, dim=-1, descending=True, stable=True)[..., : sparsity.top_blocks]
