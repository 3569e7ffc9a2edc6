"""The cache formats in plain torch. Encoding saturates, so that a page never holds NaN or infinity."""

import torch

from fmha_serve.kvcache.layout import NVFP4_BLOCK

E2M1_MAX = 6.0
E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, E2M1_MAX)
E2M1_SIGN = 8
E4M3_MAX = 448.0

PEAK_LEVELS = (E2M1_MAX, 4.0, 6.6)
"""Where a block's scale may put its largest value. At 4, the others avoid the wide gap between 4 and 6.
At 6.6 it is clipped, and the others get finer steps. The best of these has 22% less squared error
than the first alone, on normally distributed values."""


def encode_float(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    largest = torch.finfo(dtype).max
    return values.float().nan_to_num().clamp(-largest, largest).to(dtype)


def encode_nvfp4(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """[..., dim] as bytes [..., dim / 2] and E4M3 block scales [..., dim / 16]."""
    blocks = values.float().nan_to_num().unflatten(-1, (-1, NVFP4_BLOCK))
    block_scales = _best_scales(blocks.abs().clamp_max(E2M1_MAX * E4M3_MAX))
    unit = block_scales.float()[..., None]
    codes = (blocks < 0) * E2M1_SIGN
    for code in range(1, len(E2M1_MAGNITUDES)):
        midpoint = unit * ((E2M1_MAGNITUDES[code - 1] + E2M1_MAGNITUDES[code]) / 2)
        codes += blocks.abs() > midpoint if code % 2 else blocks.abs() >= midpoint  # ties go to even
    codes = codes.flatten(-2)
    return (codes[..., 0::2] | codes[..., 1::2] << 4).to(torch.uint8), block_scales


def _best_scales(sizes: torch.Tensor) -> torch.Tensor:
    """For magnitudes [..., block, 16], the first of the candidate scales with the least squared error."""
    peaks = sizes.amax(-1, keepdim=True)
    # On this grid every error and every sum of them is exact, so that all devices choose alike.
    sizes = _round_to(sizes, _power_of_two(peaks) * 2**-9)
    scales = [encode_float(peaks * (1 / level), torch.float8_e4m3fn).float() for level in PEAK_LEVELS]
    errors = []
    for scale in scales:
        levels = (sizes / scale.clamp_min(2**-9)).clamp_max(E2M1_MAX)
        levels = _round_to(levels, _power_of_two(levels.clamp_min(1)) / 2)
        errors.append((sizes - levels * scale).square().sum(-1))
    best = torch.stack(errors, -1).argmin(-1, keepdim=True)
    return torch.cat(scales, -1).gather(-1, best)[..., 0].to(torch.float8_e4m3fn)


def _power_of_two(sizes: torch.Tensor) -> torch.Tensor:
    return (sizes.view(torch.int32) & 0x7F800000).view(torch.float32)


def _round_to(sizes: torch.Tensor, step: torch.Tensor) -> torch.Tensor:
    """Rounds to a multiple of `step`, a power of two, by pushing the lower bits out of an FP32 sum."""
    shift = step * 2**23
    return (sizes + shift) - shift


def decode_nvfp4(packed: torch.Tensor, block_scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    codes = torch.stack((packed & 15, packed >> 4), dim=-1).flatten(-2).to(torch.int16)
    # A code's bits, moved to the ends of an FP16 number, give its value times 2^-14.
    values = ((codes & 7) << 9 | (codes & E2M1_SIGN) << 12).view(torch.float16) * 2**14
    blocks: torch.Tensor = values.unflatten(-1, (-1, NVFP4_BLOCK))
    return (blocks * block_scales.half()[..., None]).flatten(-2).to(dtype)
