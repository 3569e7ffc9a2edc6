"""The cache formats in plain torch. Encoding saturates, so that a page never holds NaN or infinity."""

import torch

from fmha_serve.kvcache.layout import NVFP4_BLOCK

E2M1_MAX = 6.0
E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, E2M1_MAX)
E2M1_SIGN = 8


def encode_float(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    largest = torch.finfo(dtype).max
    return values.float().nan_to_num().clamp(-largest, largest).to(dtype)


def encode_nvfp4(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """[..., dim] as bytes [..., dim / 2] and E4M3 block scales [..., dim / 16]."""
    blocks = values.float().nan_to_num().unflatten(-1, (-1, NVFP4_BLOCK))
    block_scales = encode_float(blocks.abs().amax(-1) * (1 / E2M1_MAX), torch.float8_e4m3fn)
    unit = block_scales.float()[..., None]
    codes = (blocks < 0) * E2M1_SIGN
    for code in range(1, len(E2M1_MAGNITUDES)):
        midpoint = unit * ((E2M1_MAGNITUDES[code - 1] + E2M1_MAGNITUDES[code]) / 2)
        codes += blocks.abs() > midpoint if code % 2 else blocks.abs() >= midpoint  # ties go to even
    codes = codes.flatten(-2)
    return (codes[..., 0::2] | codes[..., 1::2] << 4).to(torch.uint8), block_scales


def decode_nvfp4(packed: torch.Tensor, block_scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    codes = torch.stack((packed & 15, packed >> 4), dim=-1).flatten(-2).to(torch.int16)
    # A code's bits, moved to the ends of an FP16 number, give its value times 2^-14.
    values = ((codes & 7) << 9 | (codes & E2M1_SIGN) << 12).view(torch.float16) * 2**14
    blocks: torch.Tensor = values.unflatten(-1, (-1, NVFP4_BLOCK))
    return (blocks * block_scales.half()[..., None]).flatten(-2).to(dtype)
