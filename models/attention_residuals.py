"""Kimi K3's stream: each half of a layer reads a learned mix of snapshots and a running sum.

The candidates v are the snapshots, one for each block of layers, and then the sum since the last of them.

    mix = sum of softmax(scorer . rms_norm(v)) * v
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F

from fmha_serve.models.checkpoint.weights import Weights
from fmha_serve.models.families.kimi import Kimi
from fmha_serve.models.products.linear import Norm
from fmha_serve.models.stream import Input, Stream

Mix = Callable[
    [torch.Tensor, torch.Tensor, torch.Tensor | None, Norm, Norm], tuple[torch.Tensor, torch.Tensor]
]


def mix_and_norm(
    snapshots: torch.Tensor, residual: torch.Tensor, addend: torch.Tensor | None, scorer: Norm, norm: Norm
) -> tuple[torch.Tensor, torch.Tensor]:
    """Gives the last candidate, which is `residual` itself or else a new sum, and the normed mix.

    `snapshots` is [1 to 8, token, hidden], and all tensors are contiguous. A candidate's score is the sum of
    what `scorer` makes of it: its weight is the score's norm times its projection, in FP32.
    """
    updated = residual if addend is None else residual + addend
    candidates = torch.cat([snapshots, updated[None]]).float()
    scores = F.rms_norm(candidates, candidates.shape[-1:], eps=scorer.eps) @ scorer.weight
    return updated, norm((scores.softmax(0)[..., None] * candidates).sum(0).to(residual.dtype))


@dataclass(frozen=True)
class Scorers:
    attention: dict[int, Norm]
    """By layer. The first has none, since the embedding is its only candidate."""

    feed_forward: dict[int, Norm]
    output: Norm | None
    """Only the last stage of a pipeline has it."""


class SnapshotStream(Stream):
    """The running sum lies right after the snapshots, so that it becomes one without being copied."""

    def __init__(self, scorers: Scorers, block_size: int, mix: Mix, start: torch.Tensor) -> None:
        """`start` is the embedded tokens, or what the stage before handed over."""
        self._scorers, self._block_size, self._mix_and_norm = scorers, block_size, mix
        last_layer = max(scorers.feed_forward)
        taken = start.unflatten(1, (-1, len(scorers.feed_forward[last_layer].weight))).transpose(0, 1)
        self._candidates = start.new_empty(last_layer // block_size + 2, *taken.shape[1:])
        self._candidates[: len(taken)] = taken
        self._num_snapshots = len(taken) - 1
        super().__init__(self._candidates[self._num_snapshots])

    def before_attention(self, number: int, norm: Norm) -> Input:
        values = (self._mix(self._scorers.attention[number], norm), None) if number else (self.residual, norm)
        if number % self._block_size == 0:
            self._num_snapshots += 1
            self.residual = self._candidates[self._num_snapshots].zero_()
        return values

    def before_feed_forward(self, number: int, norm: Norm) -> Input:
        return self._mix(self._scorers.feed_forward[number], norm), None

    def keep(self, rows: torch.Tensor) -> None:
        self._candidates = self._candidates.index_select(1, rows)
        self.residual = self._candidates[self._num_snapshots]

    def hand_over(self) -> torch.Tensor:
        """For each token, the snapshots and then the running sum."""
        return self._candidates[: self._num_snapshots + 1].transpose(0, 1).flatten(1).contiguous()

    def end(self, norm: Norm) -> torch.Tensor:
        assert self._scorers.output
        return self._mix(self._scorers.output, norm)

    def _mix(self, scorer: Norm, norm: Norm) -> torch.Tensor:
        # There is no addend: a layer's last matrix product has added its result to the sum.
        snapshots = self._candidates[: self._num_snapshots]
        return self._mix_and_norm(snapshots, self.residual, None, scorer, norm)[1]


def load_snapshot_stream(config: Kimi, weights: Weights, model: str) -> Callable[[torch.Tensor], Stream]:
    def scorer(name: str) -> Norm:
        gain = weights.read(f"{model}.{name}_norm.weight", config.hidden_size, dtype=torch.float32)
        projection = weights.read(f"{model}.{name}_proj.weight", 1, config.hidden_size, dtype=torch.float32)
        return Norm(gain * projection[0], config.rms_norm_eps)

    assert config.attn_res_block_size
    mapping = weights.ranks.mapping
    numbers = mapping.layers(config.num_hidden_layers).members
    scorers = Scorers(
        {number: scorer(f"layers.{number}.self_attention_res") for number in numbers if number},
        {number: scorer(f"layers.{number}.mlp_res") for number in numbers},
        scorer("output_attn_res") if mapping.is_last_stage else None,
    )
    mix: Mix = mix_and_norm
    if config.is_target:
        from fmha_serve.models.fused import kimi_k3  # only the target loads its kernel

        mix = partial(kimi_k3.mix_and_norm, is_persistent=config.attn_res_is_persistent)
    return partial(SnapshotStream, scorers, config.attn_res_block_size, mix)
