"""Rearranges a matrix at load, so that a GPU thread reads just the words that it hands to the tensor cores.

A *tile* is 16 rows: 8 of the matrix's first half and the same 8 of its second, so a thread holds a gate
beside its up. A *unit* is 64 inputs of a tile. Of each, lane 4g + c owns 16 *pairs* of adjacent inputs, in
the order of an `mma` operand, and the lanes' words alternate in runs of 16 bytes.

Quantized codes keep their size. Their bits are moved so that a few shifts and masks turn them into tiny
BF16 numbers, which one multiplication by the group's scale brings back. Scales are relative to their
row's largest, so any checkpoint fits BF16's range, and FP16's.
"""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F

from fmha_serve.models.products.matrix import FOUR_BIT, Matrix, WeightFormat

TILE_ROWS, UNIT = 16, 64

MOVES = {
    4: (((0, 0x81C0),), ((3, 0x81C0),), ((6, 0x81C0),), ((2, 0x8000), (-3, 0x0180), (-8, 0x0040))),
    8: (((0, 0x87F0),), ((4, 0x80F0), (-4, 0x0700))),
}
"""By the bits of a code, and for each pair of a word: the left shifts and masks that give its BF16 bits."""

SCALE_BITS, SCALE_BASE = 0x0FF0, 0x7000
"""A group's scale is stored as these 8 bits of a BF16 number. They hold E4M3 and 30 powers of two exactly."""

UNIT_SCALE = 0x7E80
"""2^126 in BF16, which stands for a relative scale of 1."""

_UNPACKED_SIZE = {4: 1, 8: 64}
"""What a code has been multiplied by, once unpacked with that scale."""

_WEIGHTS_AT_ONCE = 1 << 26


class Tensors(NamedTuple):
    """The tiles of all experts, one after another."""

    words: torch.Tensor
    scales: torch.Tensor | None
    """[tile, unit or 128 inputs, g, word]. A word serves rows g and g + 8."""

    row_scales: torch.Tensor | None
    bias: torch.Tensor | None


class Coding(NamedTuple):
    outputs: int
    inputs: int
    bits: int
    group: int
    """How many inputs share a scale, or 0 if a row has just one."""

    @property
    def tiles(self) -> int:
        return -(-self.outputs // TILE_ROWS)

    @property
    def units(self) -> int:
        return -(-self.inputs // UNIT)


@dataclass(frozen=True)
class Packed:
    tensors: Tensors
    coding: Coding

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.tensors if each is not None)


def pack(matrix: Matrix, bias: torch.Tensor | None) -> Packed:
    """Of one matrix or a stack. Its inputs are a multiple of 8, and plain values have 16 bits."""
    outputs, inputs = matrix.shape[-2:]
    bits = 4 if matrix.format in FOUR_BIT else 8 * matrix.values.element_size()
    has_groups = matrix.scales is not None and (
        matrix.format is not WeightFormat.FP8 or inputs > matrix.inputs_per_scale
    )
    coding = Coding(outputs, inputs, bits, matrix.inputs_per_scale if has_groups else 0)
    values = matrix.values.view(torch.uint8).flatten(0, -2)
    rows = _rows_by_tile(coding, len(values) // outputs, values.device)
    words = values.new_empty(len(rows), coding.units * bits * 32, dtype=torch.int32)
    scales, row_scales, step = [], [], max(1, _WEIGHTS_AT_ONCE // (TILE_ROWS * inputs))
    for tiles, target in zip(rows.split(step), words.split(step), strict=True):
        target.copy_(_pack_words(values.index_select(0, tiles.flatten()), coding))
        if matrix.scales is not None:
            relative, largest = _relative_scales(matrix, tiles.flatten(), coding)
            row_scales.append(largest / _UNPACKED_SIZE[bits])
            if has_groups:
                scales.append(_pack_scales(relative, coding))
    tensors = Tensors(
        words,
        torch.cat(scales) if scales else None,
        torch.cat(row_scales) if row_scales else None,
        None if bias is None else bias.flatten()[rows.flatten()].float(),
    )
    return Packed(tensors, coding)


def _rows_by_tile(coding: Coding, experts: int, device: torch.device) -> torch.Tensor:
    """[tile, 16], counted through all experts. Rows past the end repeat the last."""
    rows = torch.arange(coding.tiles * TILE_ROWS, device=device).clamp_(max=coding.outputs - 1)
    firsts = torch.arange(experts, device=device)[:, None] * coding.outputs
    return (firsts + rows.view(2, -1, 8).transpose(0, 1).flatten()).view(-1, TILE_ROWS)


def _pack_words(rows: torch.Tensor, coding: Coding) -> torch.Tensor:
    """From the bytes of whole tiles."""
    bits, units = coding.bits, coding.units
    if coding.inputs % UNIT:
        rows = F.pad(rows, (0, -coding.inputs % UNIT * bits // 8))
    pairs = rows.view({4: torch.uint8, 8: torch.uint16, 16: torch.int32}[bits]).int()
    # From [tile, half, g, unit, run, pair, c] to [tile, unit, run, g, c, pair, half].
    pairs = pairs.view(-1, 2, 8, units, bits // 4, 32 // bits, 4).permute(0, 3, 4, 2, 6, 5, 1)
    if bits == 16:
        return pairs.flatten(1)
    places = pairs.reshape(len(pairs), -1, len(MOVES[bits])).unbind(2)
    words = torch.zeros_like(places[0], memory_format=torch.contiguous_format)
    for table, codes in zip(_moved_bits(bits, rows.device), places, strict=True):
        words |= table[codes]
    return words


@cache
def _moved_bits(bits: int, device: torch.device) -> torch.Tensor:
    """[place in the word, pair of codes]: what that pair gives to the word."""
    codes = torch.arange(1 << bits)
    as_bf16 = codes >> bits - 1 << 15 | codes % (1 << bits - 1) << {4: 6, 8: 4}[bits]
    moved = torch.stack(
        [
            sum(((as_bf16 & mask) << 16 >> 16 + shift for shift, mask in moves), codes * 0)
            for moves in MOVES[bits]
        ]
    )
    return (moved[:, :, None] << 16 | moved[:, None, :]).flatten(1).to(device, torch.int32)


def _relative_scales(matrix: Matrix, rows: torch.Tensor, coding: Coding) -> tuple[torch.Tensor, torch.Tensor]:
    """[row, group] below 2, and the FP32 scale of each row."""
    assert matrix.scales is not None
    places = rows // coding.outputs * matrix.scales.shape[-2] + rows % coding.outputs // matrix.rows_per_scale
    stored = matrix.scales.flatten(0, -2).index_select(0, places)
    scales = (stored.int() << 23).view(torch.float32) if stored.dtype == torch.uint8 else stored.float()
    largest = scales.amax(1)
    if coding.group:  # a power of two, so that dividing by it rounds nothing
        largest = (largest.view(torch.int32) & 0x7F800000).view(torch.float32)
    relative = scales / largest.clamp_min(torch.finfo(torch.float32).tiny)[:, None]
    return relative, largest if matrix.row_scales is None else largest * matrix.row_scales.flatten()[rows]


def _pack_scales(relative: torch.Tensor, coding: Coding) -> torch.Tensor:
    span = max(UNIT, coding.group)
    spans = -(-coding.inputs // span)
    relative = F.pad(relative, (0, spans * span // coding.group - relative.shape[1]))
    halves = (relative * 2.0**126).bfloat16().view(torch.int16).view(-1, 2, 8, spans, span // coding.group)
    if coding.group > UNIT:  # FP8's blocks keep all 16 bits
        return halves.permute(0, 3, 2, 4, 1).contiguous().view(torch.int32).flatten(1)
    upper, lower = (halves.clamp_min(SCALE_BASE) & SCALE_BITS).view(torch.int32).unbind(1)
    # The lower row's bits are rotated into the gaps that the upper row's leave.
    return (upper | lower >> 8 | lower << 24).transpose(1, 2).flatten(1)
