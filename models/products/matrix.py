"""A stored matrix, or a stack of experts, in the format in which it was published.

E2M1 codes lie two in a byte, the even input in the low nibble. An E8M0 byte e stands for 2^(e - 127).
Groups run along the inputs, and every scale multiplies.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from fmha_serve.core.errors import ConfigError
from fmha_serve.kvcache.codecs import decode_nvfp4
from fmha_serve.models.model_config import GROUP_SIZES as GROUP_SIZES
from fmha_serve.models.model_config import WeightFormat as WeightFormat
from fmha_serve.models.products.fp8_scales import BLOCK, FP8, Scales

E8M0_BIAS = 127

FOUR_BIT = (WeightFormat.MXFP4, WeightFormat.NVFP4)


@dataclass(frozen=True)
class Matrix:
    """[output, input], or [expert, output, input]. All tensors are contiguous.

    | Format | `values`               | `scales`                                  |
    | PLAIN  | the model's dtype      |                                           |
    | FP8    | E4M3                   | FP32, as `Scales.values`                  |
    | MXFP8  | E4M3                   | E8M0 as uint8 [output, input / 32]        |
    | MXFP4  | uint8 [.., input / 2]  | the same                                  |
    | NVFP4  | the same               | E4M3 [output, input / 16]                 |
    """

    format: WeightFormat
    values: torch.Tensor
    scales: torch.Tensor | None = None
    rows_per_scale: int = 1
    row_scales: torch.Tensor | None = None
    """NVFP4's second level, FP32 [output]. It is stored for each matrix, and fused ones may differ."""

    @classmethod
    def empty(cls, format: WeightFormat, outputs: int, inputs: int, device: torch.device) -> "Matrix":
        """For the formats with a scale for each group of inputs."""
        groups, rest = divmod(inputs, GROUP_SIZES[format])
        if rest:
            raise ConfigError(
                f"{format} weights have a scale for each {GROUP_SIZES[format]} inputs, but config.json calls "
                f"for a matrix with {inputs}. Check that config.json and model_kwargs match the weights."
            )
        values = torch.empty(outputs, inputs // (1 + (format in FOUR_BIT)), dtype=torch.uint8, device=device)
        scales = values.new_empty(outputs, groups)
        if format is WeightFormat.NVFP4:
            row_scales = values.new_empty(outputs, dtype=torch.float32)
            return cls(format, values, scales.view(FP8), row_scales=row_scales)
        return cls(format, values if format in FOUR_BIT else values.view(FP8), scales)

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.values.shape[:-1], self.values.shape[-1] * (1 + (self.format in FOUR_BIT))

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in (self.values, self.scales, self.row_scales) if each is not None)

    @property
    def inputs_per_scale(self) -> int:
        has_spans = self.scales is not None and self.scales.shape[-1] > 1
        return GROUP_SIZES.get(self.format, BLOCK if has_spans else self.shape[-1])

    def __getitem__(self, expert: int) -> "Matrix":
        return self._map(lambda tensor: tensor[expert])

    def stacked(self, experts: int) -> "Matrix":
        """Its rows, shared out among that many experts."""
        return self._map(lambda tensor: tensor.unflatten(0, (experts, -1)))

    def with_rows(self, order: torch.Tensor) -> "Matrix":
        """A copy with each expert's outputs in another order."""
        assert self.rows_per_scale == 1
        return self._map(lambda tensor: tensor.index_select(self.values.dim() - 2, order))

    def decode(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """The numbers that it stands for."""
        if self.scales is None:
            return self.values.to(dtype)
        if self.format is WeightFormat.FP8:
            return Scales(self.scales, self.rows_per_scale).apply(self.values).to(dtype)
        if self.row_scales is not None:
            decoded = decode_nvfp4(self.values, self.scales, torch.float32)
            return decoded.mul_(self.row_scales[..., None]).to(dtype)
        if self.format is WeightFormat.MXFP4:
            codes = decode_nvfp4(self.values, self.scales.new_ones(1), torch.float32)
        else:
            codes = self.values.float()
        powers = self.scales.view(torch.float8_e8m0fnu).float()
        return codes.view(*powers.shape, -1).mul_(powers[..., None]).flatten(-2).to(dtype)

    def _map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Matrix":
        scales, row_scales = (
            each if each is None else change(each) for each in (self.scales, self.row_scales)
        )
        return replace(self, values=change(self.values), scales=scales, row_scales=row_scales)
