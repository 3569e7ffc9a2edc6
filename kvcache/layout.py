"""How keys and values lie in memory, as plain data.

Pages are head-major: [page, head, token, dim]. NVFP4 holds two E2M1 values in a byte, the even
channel in the low nibble, and one E4M3 scale for each 16 channels of a token in a second tensor.
A stored value stands for code * block scale * the layer's scale.
"""

from dataclasses import dataclass

from fmha_serve.core.case import Dtype, LayerKind, LayerSpec, ScaleOrder
from fmha_serve.core.routes import Route

NVFP4_BLOCK = 16

BITS_PER_VALUE = {Dtype.FP32: 32, Dtype.BF16: 16, Dtype.FP16: 16, Dtype.FP8: 8, Dtype.NVFP4: 4.5}


@dataclass(frozen=True)
class PoolLayout:
    """Layers with equal layouts share one pool."""

    num_kv_heads: int
    head_dim: int
    page_size: int
    kv_dtype: Dtype
    scale_order: ScaleOrder = ScaleOrder.LINEAR
    latent_dim: int = 0
    """MLA: the values are this many of the keys' first channels, and take no memory."""

    index_dim: int = 0
    index_dtype: Dtype | None = None
    """Sparse layers: each token also has one index key."""

    conv_taps: int = 0
    """Recurrent layers: a page holds one sequence's state, and no tokens."""

    @classmethod
    def of(cls, route: Route) -> "PoolLayout":
        return cls.for_layer(route.case.layer, route.case.page_size, route.case.kv_dtype, route.scale_order)

    @classmethod
    def for_layer(
        cls, layer: LayerSpec, page_size: int, kv_dtype: Dtype, scale_order: ScaleOrder = ScaleOrder.LINEAR
    ) -> "PoolLayout":
        return cls(
            layer.num_kv_heads,
            layer.head_dim,
            page_size,
            kv_dtype,
            scale_order,
            layer.latent.latent_dim if layer.latent else 0,
            *_index_format(layer),
            layer.conv_taps,
        )

    @property
    def page_bytes(self) -> int:
        """Of one layer."""
        width = self.num_kv_heads * self.head_dim
        if self.conv_taps:
            state_bits = width * self.head_dim * BITS_PER_VALUE[Dtype.FP32]
            return int(state_bits + (self.conv_taps - 1) * 3 * width * BITS_PER_VALUE[self.kv_dtype]) // 8
        bits = width * BITS_PER_VALUE[self.kv_dtype.of_keys]
        if not self.latent_dim:
            bits += width * BITS_PER_VALUE[self.kv_dtype.of_values]
        if self.index_dtype:
            bits += self.index_dim * BITS_PER_VALUE[self.index_dtype]
        return int(bits) // 8 * self.page_size


def bytes_per_token(layer: LayerSpec, kv_dtype: Dtype) -> int:
    return 0 if layer.kind is LayerKind.RECURRENT else PoolLayout.for_layer(layer, 1, kv_dtype).page_bytes


def _index_format(layer: LayerSpec) -> tuple[int, Dtype | None]:
    if layer.sparsity is None:
        return 0, None
    return layer.sparsity.index_dim, layer.sparsity.index_dtype or layer.dtype
