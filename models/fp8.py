"""Matrix products over FP8 weights.

Activations are rounded to FP8 as they come, with a scale for each token, or for each 128 inputs of a token
where the weight has block scales. That costs no more than a checkpoint's fixed scale, and never clips.
"""

from collections.abc import Mapping

import torch
import torch.nn.functional as F

from fmha_serve.kvcache.codecs import E4M3_MAX
from fmha_serve.models.fp8_scales import (
    BLOCK,
    FP8,
    SMALLEST_PEAK,
    Scales,
    by_input,
    fuse_scales,
    has_fp8_products,
)
from fmha_serve.models.linear import Linear, plain_linear
from fmha_serve.models.weights import Weights


class Fp8Linear(Linear):
    """In plain torch. `fp8_kernels.GpuFp8Linear` computes the same."""

    def __init__(self, weight: torch.Tensor, scales: Scales, bias: torch.Tensor | None) -> None:
        self.weight = weight
        self.scales = scales
        self.bias = bias

    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        inputs, spans = values.shape[1], self.scales.num_spans
        sizes = values.float().abs()
        if spans > 1:
            sizes = F.pad(sizes, (0, -inputs % BLOCK))
        peaks = by_input(sizes.unflatten(1, (spans, -1)).amax(2).clamp_min(SMALLEST_PEAK), inputs)
        rounded = (values * (E4M3_MAX / peaks)).to(FP8).float() * (peaks / E4M3_MAX)
        product = rounded @ self.scales.apply(self.weight).T
        return (product if self.bias is None else product + self.bias).to(values.dtype)


def load_fp8_linear(
    weights: Weights, outputs: Mapping[str, int], inputs: int, bias: torch.Tensor | None
) -> Linear | None:
    """The named projections as one product, or None if none of them is in FP8."""
    scales = {
        name: found for name, size in outputs.items() if (found := weights.fp8_scales(name, size, inputs))
    }
    if not scales:
        return None
    if len(scales) < len(outputs) or not has_fp8_products(weights.device):
        parts = (
            scales[name].apply(weights.read(f"{name}.weight", size, inputs, dtype=FP8)).to(weights.dtype)
            if name in scales
            else weights.read(f"{name}.weight", size, inputs)
            for name, size in outputs.items()
        )
        return plain_linear(torch.cat(list(parts)), bias)
    weight = weights.read_fused({f"{name}.weight": size for name, size in outputs.items()}, inputs, dtype=FP8)
    fused = fuse_scales(list(scales.values()), list(outputs.values()))
    if not weight.is_cuda:
        return Fp8Linear(weight, fused, bias)
    from fmha_serve.models.fp8_kernels import GpuFp8Linear  # a CPU install has no Triton

    linear = GpuFp8Linear(weight, fused, bias)
    linear.compile(weights.dtype)
    return linear
