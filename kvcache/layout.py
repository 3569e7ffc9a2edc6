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

    @classmethod
    def of(cls, route: Route) -> "PoolLayout":
        case = route.case
        return cls(
            case.layer.num_kv_heads, case.layer.head_dim, case.page_size, case.kv_dtype, route.scale_order
        )


def bytes_per_token(layer: LayerSpec, kv_dtype: Dtype) -> int:
    # MLA keeps one latent in place of a key and a value; a recurrent layer keeps nothing per token.
    sides = (kv_dtype.of_keys, kv_dtype.of_values)[
        : {LayerKind.MLA: 1, LayerKind.RECURRENT: 0}.get(layer.kind, 2)
    ]
    return int(layer.num_kv_heads * layer.head_dim * sum(BITS_PER_VALUE[side] for side in sides) / 8)
