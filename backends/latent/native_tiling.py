"""Picks the kernels of `native` for an MLA case, and their shapes. The rules come from an H100."""

from dataclasses import replace

from fmha_serve.backends.latent.library import expanded_sizes
from fmha_serve.backends.native.tiling import KernelKind, Tiling, choose_tiling
from fmha_serve.core.case import AttentionCase, LayerSpec

ROOMY_SMS = (90, 100, 103, 107)
"""Their programs may have 227 KiB of shared memory."""


def absorbed_tiling(case: AttentionCase) -> Tiling:
    rows = case.layer.num_heads * case.query_len
    if case.device.sm == 90 and rows > 16:
        return Tiling(KernelKind.HOPPER, 64, 64, 2, 4, 1, 168, 64, 2, 4)
    rows, tile = 8 if rows <= 8 else 16, 64 if case.kv_dtype.is_quantized else 32  # 36 KiB
    if case.device.sm in ROOMY_SMS:  # one program for each SM has the fewest parts to merge
        return Tiling(KernelKind.FEW_ROWS, rows, tile, 3, 4, 1, 255, tile, 2, 4)
    return Tiling(KernelKind.FEW_ROWS, rows, tile // 2, 3, 4, 2, 255, tile // 2, 4, 8)


def dense_tiling(case: AttentionCase) -> Tiling:
    """That of a prefill with a KV head for each head, and as wide as the values."""
    layer = case.layer
    key_dim, value_dim = expanded_sizes(layer)
    expanded = LayerSpec(layer.num_heads, layer.num_heads, value_dim, layer.dtype)
    tiling = choose_tiling(replace(case, layer=expanded, kv_dtype=layer.dtype))
    if tiling.kernel is KernelKind.MANY_ROWS and key_dim > value_dim:
        return replace(tiling, tile=32, grain=32)  # some cards have only 99 KiB of shared memory
    return tiling
