"""What FlashInfer's three ways of dense attention for MLA have in common."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from fmha_serve.backends.latent.primitives import (
    DenseAttention,
    Expanded,
    Ragged,
    clear,
    write_statistics,
)
from fmha_serve.core.case import AttentionCase
from fmha_serve.core.tensors import on_device


class Operands(NamedTuple):
    """Only `values` has gaps."""

    query: torch.Tensor
    keys: torch.Tensor
    values: torch.Tensor
    out: torch.Tensor
    log2_sums: torch.Tensor | None

    def part(self, tokens: slice, seen: slice) -> "Operands":
        sums = None if self.log2_sums is None else self.log2_sums[tokens]
        return Operands(self.query[tokens], self.keys[seen], self.values[seen], self.out[tokens], sums)


class OneCallAtATime(DenseAttention, ABC):
    """It holds the plan of one call. Most steps have no other, and plan once for all layers. The rest have
    calls that take much longer than planning them again."""

    def __init__(self, case: AttentionCase) -> None:
        self._layer, self._device = case.layer, case.device.torch_name

    def plan(self, calls: Sequence[Ragged]) -> None:
        self._calls = calls
        self._take_up(0)

    def run(
        self, call: int, query: torch.Tensor, kv: Expanded, out: torch.Tensor, stats: torch.Tensor | None
    ) -> None:
        if call != self._number:
            self._take_up(call)
        log2_sums = None if stats is None else stats.new_empty(stats.shape[:2])
        self.attend(Operands(query.contiguous(), kv.whole_keys(), kv.values, out, log2_sums))
        if stats is not None and log2_sums is not None:
            write_statistics(stats, log2_sums * math.log(2))
        if self._empty is not None:
            clear(self._empty, out, stats)

    def load(self, query: torch.Tensor, kv: Expanded, out: torch.Tensor) -> None:
        lengths = np.array([len(query)], np.int32)
        for causal in (True, False):
            self.plan([Ragged(lengths, lengths, causal)])
            for stats in (None, out.new_empty(*out.shape[:2], 2, dtype=torch.float32)):
                self.run(0, query, kv, out, stats)

    def _take_up(self, number: int) -> None:
        self._number, call = number, self._calls[number]
        is_empty = np.repeat(call.kv_lens == 0, call.query_lens)
        self._empty = on_device(is_empty, self._device) if is_empty.any() else None
        self._prepare(call)

    @abstractmethod
    def _prepare(self, call: Ragged) -> None: ...

    @abstractmethod
    def attend(self, operands: Operands) -> None:
        """It may leave anything in the rows of a request with no keys."""
