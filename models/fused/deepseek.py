"""DeepSeek's target. The queries' latent is normed where the down-projection leaves it, without a copy."""

import torch

from fmha_serve.models.families.deepseek import KERNELS
from fmha_serve.models.kernels.row_norm import norm_rows
from fmha_serve.models.latent_attention import LatentAttention
from fmha_serve.models.products.fp8 import Fp8Linear
from fmha_serve.models.products.linear import Linear, Norm

LEAST_FP8_TOKENS = 64
"""An FP8 product norms while it rounds its inputs. On an H100, the copy cost more than that from here on."""


@KERNELS.op(fake=lambda latents, *_: latents.new_empty(latents.shape))
def norm_query_latents(latents: torch.Tensor, gain: torch.Tensor, eps: float) -> torch.Tensor:
    """`latents` may have any token stride."""
    return norm_rows(latents, gain, eps)


class UncopiedLatentAttention(LatentAttention):
    def _expand_queries(self, latents: torch.Tensor, up: Linear, norm: Norm) -> torch.Tensor:
        if len(latents) < (LEAST_FP8_TOKENS if isinstance(up, Fp8Linear) else 2):  # one row needs no copy
            return super()._expand_queries(latents, up, norm)
        return up(norm_query_latents(latents, *norm))
