"""The launches of the sparse kernels, as ops. `picker` and `prefill` plan them and own their buffers."""

from functools import cache
from typing import Any

import torch
import triton.language as tl

from fmha_serve.backends.msa import BLOCK_SIZE, INDEX_DIM, KERNELS, tiling
from fmha_serve.backends.msa.kernels.by_block import attend_by_block
from fmha_serve.backends.msa.kernels.by_block_hopper import attend_by_block_on_hopper
from fmha_serve.backends.msa.kernels.score import score_blocks
from fmha_serve.backends.msa.kernels.score_hopper import score_blocks_on_hopper
from fmha_serve.backends.msa.kernels.select import Rule, select_blocks
from fmha_serve.backends.msa.plan import Chunk, Round
from fmha_serve.backends.native.kernels.merge import merge_parts
from fmha_serve.backends.native.kernels.steps import Geometry, Results
from fmha_serve.backends.native.launches import constants_of, for_cache
from fmha_serve.core.case import Dtype
from fmha_serve.core.device import Device


def as_numbers(shape: tiling.Shape) -> list[int]:
    return [int(field or 0) for field in shape]


def _shape_of(numbers: list[int]) -> tiling.Shape:
    rows, warps, programs_per_sm, is_hopper, max_registers = numbers
    return tiling.Shape(rows, warps, programs_per_sm, bool(is_hopper), max_registers or None)


@KERNELS.op(mutates=("scores", "picks"))
def pick_blocks(
    index_heads: torch.Tensor,
    index_keys: torch.Tensor,
    plan: torch.Tensor,
    scores: torch.Tensor,
    picks: torch.Tensor,
    chunk: list[int],
    width: int,
    rule: list[int],
    for_sorting: bool,
    sm: int,
    programs: int,
    shape: list[int],
    piece: int,
) -> None:
    """Fills `picks` as `select_blocks` describes. The lists are a `Chunk`, a `Rule` and a `Shape`."""
    (first_token, num_tokens, programs_at), tiles, kv_heads = (
        Chunk(*chunk),
        _shape_of(shape),
        index_heads.shape[1],
    )
    constants = _index_constants(kv_heads, index_keys.element_size() == 1, sm)
    score = score_blocks_on_hopper if tiles.is_hopper else score_blocks
    score[(programs,)](
        index_heads, (index_keys, None), scores, plan, programs_at, index_heads.stride(0), width,
        **constants, **tiles.options,
    )  # fmt: skip
    select_blocks[num_tokens, kv_heads](
        scores, picks, plan, first_token, width, len(index_keys),
        R=Rule(*map(tl.constexpr, rule)), PIECE=piece, FOR_SORTING=for_sorting, num_warps=1, **constants,
    )  # fmt: skip


@KERNELS.op(mutates=("out", "part_outs", "part_stats"))
def attend_to_picks(
    heads: torch.Tensor,
    keys: torch.Tensor,
    key_scales: torch.Tensor | None,
    values: torch.Tensor,
    value_scales: torch.Tensor | None,
    out: torch.Tensor,
    part_outs: torch.Tensor,
    part_stats: torch.Tensor,
    picks: torch.Tensor,
    origins: torch.Tensor,
    table: torch.Tensor,
    chunk_at: int,
    num_tokens: int,
    round: list[int],
    logit_scale: float,
    out_scale: float,
    top_blocks: int,
    kv_dtype: str,
    sm: int,
    programs: int,
    shape: list[int],
) -> None:
    """One `Round` of a prefill: attends block by block to the sorted picks, and merges the parts."""
    (first_head, num_heads, merges_at), tiles = Round(*round), _shape_of(shape)
    kv_heads, results = keys.shape[1], Results(out, None, None, part_outs, part_stats)
    group = heads.shape[1] // kv_heads
    constants, merge_constants = _attend_constants(kv_heads, group, heads.shape[2], top_blocks, kv_dtype, sm)
    attend = attend_by_block_on_hopper if tiles.is_hopper else attend_by_block
    attend[(programs,)](
        heads, (keys, key_scales), (values, value_scales), results, picks, origins, table, chunk_at,
        num_tokens, first_head, num_heads, len(keys), heads.stride(0), logit_scale, out_scale,
        **constants, **tiles.options,
    )  # fmt: skip
    grid = num_heads * num_tokens, -(-group // tiling.MERGE.heads)
    merge_parts[grid](results, table[merges_at:], **merge_constants)


@cache
def _index_constants(kv_heads: int, is_fp8: bool, sm: int) -> dict[str, Any]:
    geometry = Geometry(kv_heads, 1, INDEX_DIM, BLOCK_DIM=INDEX_DIM, PAGE=BLOCK_SIZE)
    return constants_of(for_cache(geometry, Dtype.FP8 if is_fp8 else Dtype.BF16, Device(sm)))


@cache
def _attend_constants(
    kv_heads: int, group: int, dim: int, top_blocks: int, kv_dtype: str, sm: int
) -> tuple[dict[str, Any], dict[str, Any]]:
    geometry = Geometry(kv_heads, group, dim, BLOCK_DIM=dim, PAGE=BLOCK_SIZE, PICKS=top_blocks)
    geometry = for_cache(geometry, Dtype(kv_dtype), Device(sm))
    # To the merge, each KV head of a token is a token.
    merge = constants_of(Geometry(1, group, dim, OVERLAPPED=geometry.OVERLAPPED))
    merge |= {name.upper(): size for name, size in tiling.MERGE._asdict().items()}
    return constants_of(geometry._replace(OVERLAPPED=False)), merge
