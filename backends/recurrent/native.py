"""Launches the kernels of `native` for recurrent layers. Each is compiled once, whatever the batch."""

from typing import Any

import torch
import triton.language as tl

from fmha_serve.backends.library import Kernel
from fmha_serve.backends.recurrent import spans
from fmha_serve.backends.recurrent.kernels.chunks import CHANNELS_PER_WARP, TERMS, prepare_chunks
from fmha_serve.backends.recurrent.kernels.decode import decode_step
from fmha_serve.backends.recurrent.kernels.scan import scan_chunks
from fmha_serve.backends.recurrent.kernels.tokens import Layer, Shape
from fmha_serve.backends.recurrent.query import DeltaQuery
from fmha_serve.core.batch import Batch, BatchLimits, Ints
from fmha_serve.core.case import AttentionCase
from fmha_serve.core.tensors import upload
from fmha_serve.kvcache.pools import LayerPages

MAX_GRID_HEIGHT = 65535
PADDED_PROGRAMS = 1024
"""A padded step may hold any number of requests, so this many programs take turns at them."""

CHUNK = 16
"""32 shortens the scan by an eighth, but takes a quarter more time to prepare."""

CHUNK_REGISTERS = 128
"""Four programs then share an SM, which gains more than the few spills cost."""

SCAN_STAGES = 3
STATE_ROWS_PER_WARP = 16


class _Work:
    """A table from `spans` on the device, and the grid of the kernel that follows it: (head, turn)."""

    def __init__(self, case: AttentionCase, max_spans: int) -> None:
        self._heads = case.layer.num_heads
        self.table = torch.empty(
            (1 + max_spans) * spans.FIELDS, dtype=torch.int32, device=case.device.torch_name
        )
        self.grid = self._heads, 0

    def plan(self, batch: Batch, table: Ints) -> None:
        upload(table, self.table)
        turns = len(table) - 1
        if batch.padded_step:
            turns = min(batch.padded_step.num_rows, -(-PADDED_PROGRAMS // self._heads))
        self.grid = self._heads, min(turns, MAX_GRID_HEIGHT)


class DecodeKernel(Kernel):
    def __init__(self, case: AttentionCase, limits: BatchLimits) -> None:
        self._requests = _Work(case, limits.max_rows(case))
        self._constants = _constants(case) | {"num_warps": case.layer.head_dim // STATE_ROWS_PER_WARP}

    def plan(self, batch: Batch) -> None:
        self._requests.plan(batch, spans.request_table(batch, 1))

    def run(self, query: DeltaQuery, pages: LayerPages, out: torch.Tensor, *_: Any, **__: Any) -> None:
        decode_step[self._requests.grid](
            _layer(query, pages),
            query.strength,
            query.strength.stride(0),
            out,
            self._requests.table,
            **self._constants,
        )


class PrefillKernel(Kernel):
    def __init__(self, case: AttentionCase, limits: BatchLimits) -> None:
        self._max_requests = limits.max_requests
        self._requests = _Work(case, limits.max_requests)
        self._chunks = _Work(case, self._most_chunks(limits.max_tokens))
        self._constants = _constants(case) | {"CHUNK": CHUNK}

    def _most_chunks(self, num_tokens: int) -> int:
        return min(num_tokens, num_tokens // CHUNK + self._max_requests)

    def plan(self, batch: Batch) -> None:
        self._requests.plan(batch, spans.request_table(batch, CHUNK))
        self._chunks.plan(batch, spans.chunk_table(batch, CHUNK))

    def run(self, query: DeltaQuery, pages: LayerPages, out: torch.Tensor, *_: Any, **__: Any) -> None:
        (rows, heads, dim), layer = out.shape, _layer(query, pages)
        # Their sizes follow the rows alone, so that the start-up's largest step measures the worst case.
        prepared = (
            out.new_empty(rows, heads, TERMS.value, dim, dtype=torch.float16),
            out.new_empty(rows, heads, CHUNK, dtype=torch.float16),
            out.new_empty(self._most_chunks(rows), heads, dim, dtype=torch.float32),
        )
        prepare_chunks[self._chunks.grid](
            layer,
            query.strength,
            query.strength.stride(0),
            *prepared,
            self._chunks.table,
            LEVELS=CHUNK.bit_length() - 1,
            num_warps=dim // CHANNELS_PER_WARP,
            maxnreg=CHUNK_REGISTERS,
            **self._constants,
        )
        scan_chunks[self._requests.grid](
            layer,
            *prepared,
            out,
            self._requests.table,
            STAGES=SCAN_STAGES,
            num_warps=dim // STATE_ROWS_PER_WARP,
            **self._constants,
        )


def _constants(case: AttentionCase) -> dict[str, Any]:
    layer, overlaps = case.layer, (case.device.sm or 0) >= 90
    shape = Shape(*map(tl.constexpr, (layer.num_heads, layer.head_dim, layer.conv_taps)))
    return {"S": shape, "OVERLAPPED": overlaps, "launch_pdl": overlaps}


def _layer(query: DeltaQuery, pages: LayerPages) -> Layer:
    weights = query.weights
    return Layer(
        query.inputs,
        query.inputs.stride(0),
        query.forget,
        query.forget.stride(0),
        query.gate,
        query.gate.stride(0),
        weights.conv,
        weights.decay_bias,
        weights.decay_rate,
        weights.decay_floor or 0.0,
        weights.norm_gain,
        weights.norm_eps,
        pages.keys.data,
        pages.values.data,
    )
