"""`rotate_kernel` for a sparse layer's heads and for its index heads, as the two parts of one grid."""

from collections.abc import Sequence

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fmha_serve.core import overlap
from fmha_serve.kvcache.layout import PoolLayout
from fmha_serve.kvcache.write_kernel import page_format, warps_for
from fmha_serve.models.head_transform import mixed_pairs
from fmha_serve.models.kernels.rotate_kernel import programs_for, rotate_and_write_heads


@gluon.jit(do_not_specialize=["first_of_index"])
def _write_with_index(
    projected, token_stride, turns, norms, index_norms, centre, gain, key_pool, value_pool, index_pool, slots,
    key_factor, value_factor, index_factor, first_of_index, F: gl.constexpr, INDEX_F: gl.constexpr,
    QUERY_HEADS: gl.constexpr, PAIRS: gl.constexpr, EPS: gl.constexpr, MIX_STAGES: gl.constexpr,
    OVERLAPPED: gl.constexpr,
):  # fmt: skip
    if gl.program_id(0) < first_of_index:
        rotate_and_write_heads(
            projected + (F.KV_HEADS + 1) * F.HEAD_DIM, token_stride, turns, norms, centre, gain, key_pool,
            value_pool, slots, key_factor, value_factor, None,
            F, QUERY_HEADS, F.KV_HEADS, PAIRS, EPS, MIX_STAGES, OVERLAPPED,
        )  # fmt: skip
    else:
        rotate_and_write_heads(
            projected, token_stride, turns, index_norms, None, None, index_pool,
            index_pool, slots, index_factor, index_factor, first_of_index,
            INDEX_F, F.KV_HEADS, 0, PAIRS, EPS, MIX_STAGES, OVERLAPPED,
        )  # fmt: skip


def write_with_index(
    projected: torch.Tensor,
    turns: torch.Tensor,
    norms: Sequence[torch.Tensor],
    eps: float,
    transform: Sequence[torch.Tensor],
    pools: Sequence[tuple[torch.Tensor, torch.Tensor | None]],
    slots: torch.Tensor,
    scales: Sequence[float],
    layouts: tuple[PoolLayout, PoolLayout],
) -> None:
    layout, num_tokens = layouts[0], len(projected)
    kv_heads = layout.num_kv_heads
    query_heads = len(norms[0]) - kv_heads
    first_of_index = num_tokens * programs_for(query_heads, kv_heads, kv_heads)
    _write_with_index[(first_of_index + num_tokens * programs_for(kv_heads, 1),)](
        projected, projected.stride(0), torch.view_as_real(turns), *norms, *(transform or (None, None)),
        *pools, slots, *(1 / scale for scale in scales), first_of_index, *map(page_format, layouts),
        query_heads, turns.shape[1], eps, mixed_pairs(layout.head_dim).bit_length() - 1,
        num_warps=warps_for(layout), **overlap.launch_options(),
    )  # fmt: skip
