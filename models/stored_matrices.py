"""Reads quantized matrices by the tensor names under which they are published.

The tensors that are present decide a format: configs do not always list all that they leave unquantized.
"""

from collections.abc import Mapping

import torch

from fmha_serve.core.errors import ConfigError
from fmha_serve.models.fp8_scales import BLOCK, FP8, Scales, block_grid, fuse_scales
from fmha_serve.models.matrix import Matrix, WeightFormat
from fmha_serve.models.tensor_files import UNQUANTIZED, TensorFiles, by_rows

_FIRST_NAN = {torch.uint8: 0xFF, FP8: 0x7F}
"""Of E8M0 and E4M3. Higher bytes are negative."""


def stored_format(files: TensorFiles, projection: str) -> WeightFormat:
    if f"{projection}.weight_packed" in files:
        return WeightFormat.MXFP4
    weight = files.stored(f"{projection}.weight", (*UNQUANTIZED, "F8_E4M3", "U8"))
    if weight.dtype != "F8_E4M3":
        return WeightFormat.NVFP4 if weight.dtype == "U8" else WeightFormat.PLAIN
    scales = files.stored(_scale_name(files, projection))
    has_groups = scales.shape[:1] == weight.shape[:1] and scales.shape[1:] not in ((), (1,))
    return WeightFormat.MXFP8 if has_groups and scales.dtype in ("U8", "F8_E8M0") else WeightFormat.FP8


def read_quantized(
    files: TensorFiles, format: WeightFormat, outputs: Mapping[str, int], inputs: int
) -> Matrix:
    """The named projections, one under another."""
    num_rows, sizes = sum(outputs.values()), list(outputs.values())
    suffix = "weight_packed" if format is WeightFormat.MXFP4 else "weight"
    scale_rows = {_scale_name(files, name): size for name, size in outputs.items()}
    if format is WeightFormat.FP8:
        stored = zip(scale_rows.items(), files.read_scales(scale_rows), strict=True)
        fused = fuse_scales([_fp8_scales(files, *part, inputs, values) for part, values in stored], sizes)
        codes = torch.empty(num_rows, inputs, dtype=FP8, device=files.device)
        matrix = Matrix(format, codes, fused.values.to(files.device), fused.rows_per_scale)
    else:
        matrix = Matrix.empty(format, num_rows, inputs, files.device)
        assert matrix.scales is not None
        _fill_group_scales(files, by_rows(matrix.scales, scale_rows), matrix.scales)
    files.fill(by_rows(matrix.values, {f"{name}.{suffix}": size for name, size in outputs.items()}))
    if matrix.row_scales is not None:
        names = [f"{name}.weight_scale_2" for name in outputs]
        whole = torch.cat([each.view(1) for each in files.read_scales(names, max_values=1)])
        matrix.row_scales.copy_(whole.repeat_interleave(torch.tensor(sizes)))
    return matrix


def read_blocks(files: TensorFiles, name: str, experts: int, outputs: int, inputs: int) -> Matrix:
    """MXFP4 as gpt-oss names it: all experts in one tensor, with an axis for the bytes of a group."""
    matrix = Matrix.empty(WeightFormat.MXFP4, experts * outputs, inputs, files.device).stacked(experts)
    assert matrix.scales is not None
    _fill_group_scales(files, {f"{name}_scales": matrix.scales}, matrix.scales)
    files.fill({f"{name}_blocks": matrix.values.view(*matrix.scales.shape, -1)})
    return matrix


def _scale_name(files: TensorFiles, projection: str) -> str:
    name = f"{projection}.weight_scale"
    return f"{name}_inv" if f"{name}_inv" in files else name  # it multiplies all the same


def _fp8_scales(files: TensorFiles, name: str, outputs: int, inputs: int, values: torch.Tensor) -> Scales:
    grid = block_grid(outputs, inputs)
    if values.numel() == 1 or values.shape in ((outputs,), (outputs, 1)):
        return Scales(values.view(-1, 1).expand(outputs, 1), 1)
    if values.shape == grid:
        return Scales(values, BLOCK)
    raise ConfigError(
        f"{name} in {files.folder} has the shape {list(values.shape)}. A weight of {[outputs, inputs]} "
        f"takes one scale, one for each output, or {list(grid)} for blocks of {BLOCK} x {BLOCK}."
    )


def _fill_group_scales(files: TensorFiles, parts: Mapping[str, torch.Tensor], whole: torch.Tensor) -> None:
    def is_usable(scales: torch.Tensor) -> bool:
        return bool(scales.view(torch.uint8).max() < _FIRST_NAN[scales.dtype])

    files.fill(parts)
    if not is_usable(whole):
        raise files.unusable_scale(next(name for name, part in parts.items() if not is_usable(part)))
