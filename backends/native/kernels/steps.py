"""The steps that the attention kernels share: reading a segment, the running softmax, storing a result.

A program walks a linked list of segments (see `plan.py`). The rows of a segment are its query
tokens times the heads of its KV head's group. Logits are in base 2 throughout.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fmha_serve.backends.native.kernels.unpack import pair_order
from fmha_serve.backends.native.plan import ENTRY_FIELDS, SEGMENT_FIELDS
from fmha_serve.core import overlap

_ENTRY_FIELDS = tl.constexpr(ENTRY_FIELDS)
_SEGMENT_FIELDS = tl.constexpr(SEGMENT_FIELDS)
_LOG2_E = tl.constexpr(1.4426950408889634)
_SATURATE = tl.constexpr("cvt.rn.satfinite.f16x2.f32 $0, $2, $1;")

LOGIT_FLOOR = tl.constexpr(-1e30)
"""Finite, so that a row that has seen no key yet gets weights of exp2(-inf - floor) = 0 and not NaN."""


class Geometry(NamedTuple):
    """What a kernel is compiled for."""

    KV_HEADS: int
    GROUP: int
    HEAD_DIM: int
    BLOCK_DIM: int = 0  # HEAD_DIM, padded to a power of two
    EXTRA_DIM: int = 0  # how many more channels a query or key has than the HEAD_DIM of a value
    HEADS_ABREAST: int = 0  # how many adjacent programs walk one list of segments, each for its own KV head
    PAGE: int = 0
    PICKS: int = 0  # if set, an earlier kernel has picked this many pages for each token and KV head
    PICKS_AT: int = 0  # where they lie in the plan's buffer
    DENSE: bool = False  # keys and values are `Strided`. A request is one "page", whose id is its first row
    WINDOW: int = 0  # 0 for none
    SOFT_CAP: float = 0.0  # in base 2; 0 for none
    KEY_PAIRS: int = 0  # the cache's formats: see `unpack.py`. Both are quantized, or neither
    VALUE_PAIRS: int = 0
    MEAN_PARTS: bool = False  # a part is an FP16 weighted mean, which is half the size of an FP32 sum
    SHARED: bool = False  # this is the pass over shared pages, whose rows come from many requests
    HAS_FP8: bool = False  # the device converts FP8
    OVERLAPPED: bool = False  # the kernel is launched before the one ahead of it has ended


class Strided(NamedTuple):
    """Keys or values [row, head, channel] that lie in no page. A key is a tuple of these, side by side."""

    data: Any
    head_stride: Any
    ROW_STRIDE: Any
    WIDTH: Any


class Results(NamedTuple):
    """What a launch writes. `sinks` rides along, since it is needed only where outputs are finished."""

    out: Any
    sinks: Any
    stats: Any
    part_outs: Any
    part_stats: Any


class Tables(NamedTuple):
    """Pointers into the plan."""

    start: Any
    entries: Any
    segments: Any


class Segment(NamedTuple):
    first_entry: Any
    num_tokens: Any
    first_position: Any
    page_ids: Any
    first_key: Any
    end_key: Any
    kv_head: Any
    part: Any
    next: Any
    entries: Any


@triton.jit
def first_segment(plan, G: tl.constexpr):
    """It has no tokens if this program is not needed: under a CUDA graph the grid is fixed."""
    segment = _read_segment(plan, tl.program_id(0) // G.HEADS_ABREAST, G)
    if G.PICKS:
        overlap.wait_for_earlier_kernels(G.OVERLAPPED)
    return segment


@triton.jit
def next_segment(plan, segment, G: tl.constexpr):
    return _read_segment(plan, segment.next, G)


@triton.jit
def _read_segment(plan, number, G: tl.constexpr):
    fields = plan.segments + number * _SEGMENT_FIELDS
    first_entry = tl.load(fields)
    kv_head = tl.load(fields + 6) + tl.program_id(0) % min(G.HEADS_ABREAST, G.KV_HEADS)
    pages_at = G.PICKS_AT + (first_entry * G.KV_HEADS + kv_head) * G.PICKS if G.PICKS else tl.load(fields + 3)
    return Segment(
        first_entry,
        tl.load(fields + 1),
        tl.load(fields + 2),
        plan.start + pages_at,
        tl.load(fields + 4),
        tl.load(fields + 5),
        kv_head,
        tl.load(fields + 7),
        tl.load(fields + 8),
        plan.entries,
    )


@triton.jit
def find_pages(segment, positions, G: tl.constexpr):
    return tl.load(segment.page_ids + positions.to(tl.uint32) // G.PAGE, positions < segment.end_key, other=0)


@triton.jit
def cache_rows(pages, positions, segment, G: tl.constexpr):
    """Where the keys at `positions`, which lie in `pages`, are among the rows of their tensor."""
    pages = pages.to(tl.int64)
    if not G.DENSE:
        pages = (pages * G.KV_HEADS + segment.kv_head) * G.PAGE
    return pages + (positions & G.PAGE - 1)


@triton.jit
def head_of(side, kv_head):
    """The first row of one head of a `Strided`."""
    return side.data + kv_head.to(tl.int64) * side.head_stride


@triton.jit
def rows_of(segment, rows, G: tl.constexpr):
    """Each row's token and head, and whether it is more than padding."""
    tokens, real = segment.first_entry + rows // G.GROUP, rows < segment.num_tokens * G.GROUP
    if G.SHARED:  # otherwise entry n is token n
        tokens = tl.load(segment.entries + tokens * _ENTRY_FIELDS, real, other=0)
    return tokens, segment.kv_head * G.GROUP + rows % G.GROUP, real


@triton.jit
def load_queries(query, query_stride, segment, rows, dims, G: tl.constexpr):
    pointers, real = find_queries(query, query_stride, segment, rows, G)
    return tl.load(pointers + dims, real & (dims < G.HEAD_DIM + G.EXTRA_DIM), other=0)


@triton.jit
def find_queries(query, query_stride, segment, rows, G: tl.constexpr):
    tokens, heads, real = rows_of(segment, rows, G)
    return query + (tokens.to(tl.int64) * query_stride + heads * (G.HEAD_DIM + G.EXTRA_DIM)), real


@triton.jit
def as_operand(queries, G: tl.constexpr):
    """Queries in the dtype and channel order that the cache unpacks to."""
    if (
        G.KEY_PAIRS > 1 and queries.dtype != tl.float16
    ):  # FP16 holds every BF16 query of a working model exactly
        queries = tl.inline_asm_elementwise(
            _SATURATE, "=r,f,f", [queries.to(tl.float32)], tl.float16, True, 2
        )
    return pair_order(queries, G.KEY_PAIRS)


@triton.jit
def cap_logits(logits, logit_scale, G: tl.constexpr):
    """cap * tanh(logit / cap), still to be scaled. By exp2, since the hardware's tanh has only 11 bits."""
    if G.SOFT_CAP > 0:
        cap = G.SOFT_CAP / logit_scale
        logits = cap - 2 * cap / (tl.exp2(logits * (2 * _LOG2_E / cap)) + 1)
    return logits


@triton.jit
def hides_keys(segment, start, end, G: tl.constexpr):
    """Whether any row of the segment may not see one of the keys from `start` to `end`."""
    hides = end > tl.minimum(segment.first_position + 1, segment.end_key)
    if G.WINDOW:
        hides |= start < segment.first_position + segment.num_tokens - G.WINDOW
    return hides


@triton.jit
def mask_logits(logits, segment, rows, start, offsets, G: tl.constexpr):
    """Hides from each row the keys `start + offsets` after it, before its window or past the segment."""
    own = segment.first_position - start + (0 if G.SHARED else rows // G.GROUP)
    visible = offsets <= tl.minimum(own, segment.end_key - 1 - start)
    if G.WINDOW:
        visible &= offsets > own - G.WINDOW
    return tl.where(visible, logits, -float("inf"))


@triton.jit
def softmax_step(logits, largest, logit_scale, peak):
    """For one more tile, with keys along axis 1: its weights, the decay of all before it, and the peak."""
    new_peak = tl.maximum(peak, largest * logit_scale)
    weights = tl.exp2(logits * logit_scale - tl.expand_dims(new_peak, 1))
    return weights, tl.exp2(peak - new_peak), new_peak


@triton.jit
def store_segment(acc, peak, total, results, segment, rows, dims, G: tl.constexpr):
    """Stores [row, channel] as the output, or as one part of it. `peak`, `total` and `rows` are [row]."""
    where = rows_of(segment, rows, G)
    if segment.part < 0:
        store_outputs(normalise(acc, peak, total, results, where, G), results, where, dims, G)
    else:
        store_part(acc, peak, total, results, segment, rows, dims, G)


@triton.jit
def store_means(means, peak, total, results, segment, rows, dims, G: tl.constexpr):
    """As `store_segment`, with MEAN_PARTS and no sinks."""
    where = rows_of(segment, rows, G)
    if segment.part < 0:
        _store_statistics(peak, total, results, where, G)
        store_outputs(means.to(tl.float32), results, where, dims, G)
    else:
        store_part(means, peak, total, results, segment, rows, dims, G)


@triton.jit
def store_part(acc, peak, total, results, segment, rows, dims, G: tl.constexpr):
    _, heads, real = rows_of(segment, rows, G)
    first_parts = tl.load(segment.entries + (segment.first_entry + rows // G.GROUP) * _ENTRY_FIELDS + 1, real)
    part_rows = (first_parts + segment.part).to(tl.int64) * (G.KV_HEADS * G.GROUP) + heads
    tl.store(
        results.part_outs + part_rows[:, None] * G.HEAD_DIM + dims, acc, real[:, None] & (dims < G.HEAD_DIM)
    )
    tl.store(results.part_stats + part_rows * 2, peak, real)
    tl.store(results.part_stats + part_rows * 2 + 1, total, real)


@triton.jit
def reciprocal(total, scale=1.0):
    """What turns a row's sum into its mean. A row that has seen no key stays zero."""
    return scale / tl.where(total == 0, 1.0, total)


@triton.jit
def normalise(acc, peak, total, results, where, G: tl.constexpr, scale=1.0):
    """Ends the softmax: counts the sink, which must happen once for each row, and stores the statistics."""
    _, heads, real = where
    share = 1.0
    if results.sinks is not None:
        sink = tl.load(results.sinks + heads, real, other=0) * _LOG2_E
        new_peak = tl.maximum(peak, sink)
        share = tl.exp2(peak - new_peak)
        peak, total = new_peak, total * share + tl.exp2(sink - new_peak)
    _store_statistics(peak, total, results, where, G)
    return acc * reciprocal(total, scale * share)[:, None]


@triton.jit
def _store_statistics(peak, total, results, where, G: tl.constexpr):
    tokens, heads, real = where
    if results.stats is not None:
        stats = results.stats + (tokens.to(tl.int64) * (G.KV_HEADS * G.GROUP) + heads) * 2
        tl.store(stats, tl.where(total == 0, -float("inf"), peak / _LOG2_E), real)
        tl.store(stats + 1, total, real)


@triton.jit
def store_outputs(outputs, results, where, dims, G: tl.constexpr):
    tokens, heads, real = where
    rows = results.out + (tokens.to(tl.int64) * (G.KV_HEADS * G.GROUP) + heads) * G.HEAD_DIM
    tl.store(rows[:, None] + dims, outputs, real[:, None] & (dims < G.HEAD_DIM))
