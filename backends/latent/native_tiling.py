"""Picks the kernels of `native` for an MLA case, and their shapes. The rules come from an H100."""

from dataclasses import replace

from fmha_serve.backends.latent.library import expanded_sizes
from fmha_serve.backends.native.tiling import KernelKind, Tiling, choose_tiling, next_power_of_2
from fmha_serve.core.case import AttentionCase, LayerSpec


def absorbed_tiling(case: AttentionCase) -> Tiling:
    rows = case.layer.num_heads * case.query_len
    if case.device.sm == 90 and rows > 16:
        return Tiling(KernelKind.HOPPER, 64, 64, 2, 4, 1, 168, 64, 2, 4)
    tile = 32 if case.kv_dtype.is_quantized else 16  # 18 KiB
    return Tiling(KernelKind.FEW_ROWS, min(16, max(8, next_power_of_2(rows))), tile, 3, 4, 2, 255, tile, 4, 8)


def dense_tiling(case: AttentionCase) -> Tiling:
    """That of a prefill with a KV head for each head, and as wide as the values."""
    layer = case.layer
    key_dim, value_dim = expanded_sizes(layer)
    expanded = LayerSpec(layer.num_heads, layer.num_heads, value_dim, layer.dtype)
    tiling = choose_tiling(replace(case, layer=expanded, kv_dtype=layer.dtype))
    if tiling.kernel is KernelKind.MANY_ROWS and key_dim > value_dim:
        return replace(tiling, tile=32, grain=32)  # some cards have only 99 KiB of shared memory
    return tiling
