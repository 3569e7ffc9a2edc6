"""Scores and selects blocks, a chunk of tokens at a time. Both `msa` libraries begin with this."""

from functools import partial

import torch

from fmha_serve.backends.msa import ops, tiling
from fmha_serve.backends.msa.plan import (
    TOKEN_GRAIN,
    Chunk,
    Plan,
    Scoring,
    plan_scoring,
    round_up,
    score_width,
)
from fmha_serve.core.batch import Batch, BatchLimits
from fmha_serve.core.case import AttentionCase, Phase
from fmha_serve.core.tensors import upload
from fmha_serve.kvcache.pools import LayerPages

SCORE_BYTES = 64 << 20
"""The scores of 512 of MiniMax-M3's tokens at a context of 1M."""


class BlockPicker:
    def __init__(self, case: AttentionCase, limits: BatchLimits, spare_bytes: int = 0) -> None:
        """`scratch` has at least `spare_bytes`, and is the caller's between calls of `pick`."""
        layer, sparsity, device = case.layer, case.layer.sparsity, case.device.torch_name
        assert sparsity
        per_grain = TOKEN_GRAIN * layer.num_kv_heads * score_width(limits.max_seq_len)
        all_scores = round_up(limits.tokens_in(case), TOKEN_GRAIN) // TOKEN_GRAIN * per_grain
        max_scores = max(per_grain, min(all_scores, SCORE_BYTES // 4), spare_bytes // 4)
        self.scratch = torch.empty(max_scores, dtype=torch.float32, device=device)

        shape = tiling.score_shape(case)
        self.scoring = Scoring(
            kv_heads=layer.num_kv_heads,
            top_blocks=sparsity.top_blocks,
            tokens_per_tile=shape.rows // layer.num_kv_heads,
            programs=torch.cuda.get_device_properties().multi_processor_count * shape.programs_per_sm,
            max_scores=max_scores,
            max_seq_len=limits.max_seq_len,
            max_tokens=limits.tokens_in(case),
        )
        plan_size = self.scoring.max_plan_size(limits.max_rows(case), limits.max_pages(case.page_size))
        self._plan_buffer = torch.empty(plan_size, dtype=torch.int32, device=device)

        self._pick_blocks = partial(
            ops.pick_blocks,
            rule=[sparsity.top_blocks, sparsity.initial_blocks, sparsity.local_blocks],
            for_sorting=case.phase is Phase.PREFILL,
            sm=case.device.sm or 0,
            programs=self.scoring.programs,
            shape=ops.as_numbers(shape),
            piece=tiling.select_piece(case),
        )

    def plan(self, batch: Batch) -> Plan:
        plan = plan_scoring(batch, self.scoring)
        upload(plan.packed, self._plan_buffer)
        self._width = plan.width
        return plan

    def pick(self, chunk: Chunk, index_heads: torch.Tensor, pages: LayerPages, picks: torch.Tensor) -> None:
        """Fills `picks` as `select_blocks` describes."""
        assert pages.index_keys
        index_keys = pages.index_keys.as_pointers[0]
        self._pick_blocks(
            index_heads, index_keys, self._plan_buffer, self.scratch, picks, [*chunk], self._width
        )
