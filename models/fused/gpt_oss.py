"""gpt-oss's target. The bias of attention's output joins the stream early, while the stream is normed."""

import torch

from fmha_serve.core.case import LayerSpec
from fmha_serve.models.checkpoint.weights import Weights
from fmha_serve.models.families.gpt_oss import KERNELS
from fmha_serve.models.kernels.row_norm import norm_rows
from fmha_serve.models.model_config import ModelConfig
from fmha_serve.models.parts import Attention
from fmha_serve.models.products.linear import Norm
from fmha_serve.models.self_attention import SelfAttention


@KERNELS.op(mutates=("residual",), fake=lambda residual, *_: residual.new_empty(residual.shape))
def norm_and_add_bias(
    residual: torch.Tensor, gain: torch.Tensor, eps: float, bias: torch.Tensor
) -> torch.Tensor:
    """Gives the normed stream as it was without the bias."""
    return norm_rows(residual, gain, eps, bias)


class EarlyBiasAttention(SelfAttention):
    """Its `output` has no bias. Each rank adds all of it to its own copy of the stream, outside any sum."""

    def __init__(self, config: ModelConfig, weights: Weights, name: str, index: int, spec: LayerSpec) -> None:
        super().__init__(config, weights, name, index, spec)
        self._output_bias = weights.read(f"{name}.o_proj.bias", config.hidden_size)

    def __call__(
        self, values: torch.Tensor, norm: Norm | None, turns: torch.Tensor, attention: Attention
    ) -> torch.Tensor:
        assert norm, "`values` must be the stream itself"
        return super().__call__(norm_and_add_bias(values, *norm, self._output_bias), None, turns, attention)
