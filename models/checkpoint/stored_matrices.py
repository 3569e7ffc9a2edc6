"""Reads quantized matrices by the tensor names under which they are published.

The tensors that are present decide a format: configs do not always list all that they leave unquantized.
"""

import math
from collections.abc import Mapping
from functools import partial

import torch

from fmha_serve.core.errors import ConfigError
from fmha_serve.core.mapping import Share, Size, extent
from fmha_serve.models.checkpoint.tensor_files import UNQUANTIZED, Target, TensorFiles, by_rows
from fmha_serve.models.products.fp8_scales import BLOCK, FP8, Scales, block_grid, fuse_scales
from fmha_serve.models.products.matrix import FOUR_BIT, GROUP_SIZES, Matrix, WeightFormat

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
    files: TensorFiles, format: WeightFormat, outputs: Mapping[str, Size], inputs: Size
) -> Matrix:
    """The named projections, one under another."""
    sizes, columns = list(map(extent, outputs.values())), Share.of(inputs)
    suffix = "weight_packed" if format is WeightFormat.MXFP4 else "weight"
    scale_rows = {_scale_name(files, name): size for name, size in outputs.items()}
    if format is WeightFormat.FP8:
        fused = fuse_scales(_read_fp8_scales(files, scale_rows, columns), sizes)
        codes = torch.empty(sum(sizes), len(columns), dtype=FP8, device=files.device)
        matrix = Matrix(format, codes, fused.values.to(files.device), fused.rows_per_scale)
    else:
        groups = _blocks_of(files, next(iter(outputs)), columns, GROUP_SIZES[format])
        matrix = Matrix.empty(format, sum(sizes), len(columns), files.device)
        assert matrix.scales is not None
        _fill_group_scales(files, by_rows(matrix.scales, scale_rows, groups), matrix.scales)
    rows_by_name = {f"{name}.{suffix}": size for name, size in outputs.items()}
    files.fill(by_rows(matrix.values, rows_by_name, columns.in_runs_of(2 if format in FOUR_BIT else 1)))
    if matrix.row_scales is not None:
        names = [f"{name}.weight_scale_2" for name in outputs]
        whole = torch.cat([each.view(1) for each in files.read_scales(names, max_values=1)])
        matrix.row_scales.copy_(whole.repeat_interleave(torch.tensor(sizes)))
    return matrix


def read_blocks(files: TensorFiles, name: str, experts: Size, outputs: Size, inputs: Size) -> Matrix:
    """MXFP4 as gpt-oss names it: all experts in one tensor, with an axis for the bytes of a group."""
    group, count = GROUP_SIZES[WeightFormat.MXFP4], extent(experts)
    shape = experts, outputs, _blocks_of(files, name, Share.of(inputs), group)
    rows = Matrix.empty(WeightFormat.MXFP4, count * extent(outputs), extent(inputs), files.device)
    matrix = rows.stacked(count)
    assert matrix.scales is not None
    _fill_group_scales(files, {f"{name}_scales": Target(matrix.scales, shape)}, matrix.scales)
    files.fill({f"{name}_blocks": Target(matrix.values, (*shape, group // 2))})
    return matrix


def _blocks_of(files: TensorFiles, name: str, inputs: Share, block: int) -> Share:
    if inputs.cuts_a_run_of(block):
        raise ConfigError(
            f"{name} in {files.folder} has a scale for each {block} inputs, and this layout would cut such a "
            f"block: a rank has the inputs {inputs.start} to {inputs.stop}. Use fewer ranks, or declare the "
            "format in the quantization_config of config.json."
        )
    return inputs.in_runs_of(block)


def _scale_name(files: TensorFiles, projection: str) -> str:
    name = f"{projection}.weight_scale"
    return f"{name}_inv" if f"{name}_inv" in files else name  # it multiplies all the same


def _read_fp8_scales(files: TensorFiles, outputs: Mapping[str, Size], inputs: Share) -> list[Scales]:
    rows = list(map(Share.of, outputs.values()))
    parts, in_blocks = zip(*map(partial(_fp8_part, files, inputs), outputs, rows), strict=True)
    scales = []
    for values, own, has_blocks in zip(files.read_scales(outputs, parts=parts), rows, in_blocks, strict=True):
        if not has_blocks:
            scales.append(Scales(values.view(-1, 1).expand(len(own), 1), 1))
        elif skipped := own.start % BLOCK:  # unlike its inputs, a block's rows can each have a copy
            scales.append(Scales(Scales(values, BLOCK).by_row(skipped + len(own))[skipped:], 1))
        else:
            scales.append(Scales(values, BLOCK))
    return scales


def _fp8_part(files: TensorFiles, inputs: Share, name: str, outputs: Share) -> tuple[tuple[Size, ...], bool]:
    """What a rank needs of the named scales, and whether they are those of blocks."""
    shape, grid = files.stored(name).shape, block_grid(outputs.whole, inputs.whole)
    if math.prod(shape) == 1:
        return shape, False
    if shape in ((outputs.whole,), (outputs.whole, 1)):
        return (outputs, *shape[1:]), False
    if shape == grid:
        return (outputs.in_runs_of(BLOCK), _blocks_of(files, name, inputs, BLOCK) if grid[1] > 1 else 1), True
    raise ConfigError(
        f"{name} in {files.folder} has the shape {list(shape)}. A weight of {[outputs.whole, inputs.whole]} "
        f"takes one scale, one for each output, or {list(grid)} for blocks of {BLOCK} x {BLOCK}."
    )


def _fill_group_scales(files: TensorFiles, parts: Mapping[str, Target], whole: torch.Tensor) -> None:
    def is_usable(scales: torch.Tensor) -> bool:
        return bool(scales.view(torch.uint8).max() < _FIRST_NAN[scales.dtype])

    files.fill(parts)
    if not is_usable(whole):
        raise files.unusable_scale(next(name for name, part in parts.items() if not is_usable(part.tensor)))
