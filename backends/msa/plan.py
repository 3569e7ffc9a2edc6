"""Turns a batch into the integers that the sparse kernels read. It runs on the host, once per step.

Tokens are taken in *chunks*, whose scores fit the scratch. A *tile* is a few tokens of one request, which
score its blocks together. A chunk's tiles lay their blocks end to end, and every program gets an equal
share of them, so one long request among short ones costs just its bytes.

The scoring array holds the tokens, the tiles, each chunk's programs and the page ids. Under a CUDA
graph, where each table begins depends only on the number of rows that the kernel is given.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fmha_serve.backends.msa import BLOCK_SIZE
from fmha_serve.backends.native.plan import MERGE_FIELDS
from fmha_serve.core.batch import Batch, Ints, spread, starts_of

TOKEN_FIELDS = 3
"""Its row of the step, how many keys it sees (0 for padding), and where its request's page ids lie."""

TILE_FIELDS = 5
"""Its first row, its first token within the chunk, its tokens, its blocks, and where their page ids lie."""

PROGRAM_FIELDS = 3
"""Where its first tile lies, its first block of that tile, and how many blocks it scores in all."""

CHUNK_FIELDS = 4
"""Its first row, its picks for each KV head, and padding that keeps the merges after it aligned."""

TOKEN_GRAIN, BLOCK_GRAIN = 4, 16
"""Counts are padded to these, since Triton would compile anew for tables and strides of other alignments."""

MAX_CHUNK_TOKENS = 4096
"""Their parts for one KV head take 256 MiB. Half as many cost 6% more time, and twice as many save 1%."""


@dataclass(frozen=True)
class Scoring:
    """How one route's scoring may be divided."""

    kv_heads: int
    top_blocks: int
    tokens_per_tile: int
    programs: int
    max_scores: int
    max_seq_len: int
    max_tokens: int
    """In a batch, before a graph pads it."""

    def chunk_tokens(self, width: int) -> int:
        fitting = self.max_scores // (self.kv_heads * width * TOKEN_GRAIN) * TOKEN_GRAIN
        return min(MAX_CHUNK_TOKENS, fitting)

    def max_plan_size(self, rows: int, pages: int) -> int:
        tokens = round_up(rows, TOKEN_GRAIN)
        chunks = -(-tokens // self.chunk_tokens(score_width(self.max_seq_len)))
        return tokens * (TOKEN_FIELDS + TILE_FIELDS) + chunks * self.programs * PROGRAM_FIELDS + pages


class Chunk(NamedTuple):
    first_token: int
    num_tokens: int
    programs_at: int


class Plan(NamedTuple):
    packed: Ints
    chunks: list[Chunk]
    width: int
    """From the scores of one token and head to the next."""

    rows: Ints
    num_picks: Ints
    """For each token of the chunks: its row of the step, and how many blocks it attends to."""


def round_up(number: int, grain: int) -> int:
    return -(-number // grain) * grain


def score_width(num_keys: int) -> int:
    return round_up(-(-num_keys // BLOCK_SIZE), BLOCK_GRAIN)


def plan_scoring(batch: Batch, scoring: Scoring) -> Plan:
    num_rows, first_row = batch.padded_step or (0, 0)
    num_tokens = round_up(max(batch.num_tokens, min(num_rows, scoring.max_tokens)), TOKEN_GRAIN)
    # Drafts may reach past the longest sequence, but only into a block that is their own and has no score.
    width = score_width(
        scoring.max_seq_len if batch.graphed else min(int(batch.kv_lens.max()), scoring.max_seq_len)
    )
    num_chunks = -(-num_tokens // scoring.chunk_tokens(width))
    chunk_tokens = round_up(-(-num_tokens // num_chunks), TOKEN_GRAIN)
    bounds = np.minimum(np.arange(num_chunks + 1) * chunk_tokens, num_tokens)

    sizes = (
        num_tokens * TOKEN_FIELDS,
        num_tokens * TILE_FIELDS,
        num_chunks * scoring.programs * PROGRAM_FIELDS,
    )
    _, tiles_at, programs_at, pages_at = starts_of(np.array(sizes)).tolist()
    packed = np.zeros(pages_at + len(batch.page_ids), np.int32)
    packed[pages_at:] = batch.page_ids
    rows, seen, pages_of = packed[:tiles_at].reshape(-1, TOKEN_FIELDS).T
    rows[:] = first_row + np.arange(num_tokens)
    seen[: batch.num_tokens] = batch.positions + 1
    pages_of[: batch.num_tokens] = np.repeat(pages_at + batch.page_starts[:-1], batch.query_lens)
    num_blocks = -(-seen // BLOCK_SIZE)

    # A token's own block needs no score, nor does any block of a token that takes them all.
    firsts, counts = _cut_tiles(batch, bounds, scoring.tokens_per_tile)
    has_choice = num_blocks[firsts + counts - 1] > scoring.top_blocks
    firsts, counts = firsts[has_choice], counts[has_choice]
    scored = num_blocks[firsts + counts - 1] - 1
    tiles = np.stack((rows[firsts], firsts % chunk_tokens, counts, scored, pages_of[firsts]), axis=1)
    packed[tiles_at:][: tiles.size] = tiles.ravel()

    starts = starts_of(scored)
    ends = starts[np.searchsorted(firsts, bounds)].astype(np.int64)[:, None]
    cuts = ends[:-1] + (ends[1:] - ends[:-1]) * np.arange(scoring.programs + 1) // scoring.programs
    first_tiles = np.searchsorted(starts, cuts[:, :-1], side="right") - 1
    programs = tiles_at + first_tiles * TILE_FIELDS, cuts[:, :-1] - starts[first_tiles], np.diff(cuts)
    packed[programs_at:pages_at] = np.stack(programs, axis=2).ravel()

    places = range(programs_at, pages_at, scoring.programs * PROGRAM_FIELDS)
    chunks = list(map(Chunk, bounds.tolist(), np.diff(bounds).tolist(), places))
    return Plan(packed, chunks, width, rows, np.minimum(num_blocks, scoring.top_blocks))


def _cut_tiles(batch: Batch, chunk_bounds: Ints, tokens_per_tile: int) -> tuple[Ints, Ints]:
    """Each tile's first token and length. None spans two requests or two chunks."""
    edges = np.union1d(batch.query_starts, np.minimum(chunk_bounds, batch.num_tokens))
    owners, numbers = spread(-(-np.diff(edges) // tokens_per_tile))
    firsts = edges[owners] + numbers * tokens_per_tile
    return firsts, np.diff(firsts, append=batch.num_tokens)


class Round(NamedTuple):
    """The KV heads of a chunk that prefill attends to in one launch."""

    first_head: int
    num_heads: int
    merges_at: int


def max_round_size(rows: int, kv_heads: int) -> int:
    """The most tokens times KV heads in a round. No chunk has more tokens."""
    return min(MAX_CHUNK_TOKENS, round_up(rows, TOKEN_GRAIN) * kv_heads)


def max_rounds_table(rows: int, kv_heads: int) -> int:
    return -(-rows // TOKEN_GRAIN) * (CHUNK_FIELDS + TOKEN_GRAIN * kv_heads * MERGE_FIELDS)


def plan_rounds(
    plan: Plan, scoring: Scoring, round_size: int
) -> tuple[Ints, list[tuple[Chunk, int, list[Round]]]]:
    """Prefill's table of each chunk's fields and merges; and each chunk, its place there and its rounds."""
    kv_heads, heads = scoring.kv_heads, np.arange(scoring.kv_heads)[:, None]
    tables: list[Ints] = []
    chunks, chunk_at = [], 0
    for chunk in plan.chunks:
        tokens = slice(chunk.first_token, chunk.first_token + chunk.num_tokens)
        rows, num_picks, step = plan.rows[tokens], plan.num_picks[tokens], round_size // chunk.num_tokens
        merges = np.empty((kv_heads, len(rows), MERGE_FIELDS), np.int32)
        merges[..., 0] = rows * kv_heads + heads
        merges[..., 1] = (heads % step * len(rows) + np.arange(len(rows))) * scoring.top_blocks
        merges[..., 2] = num_picks
        tables += [np.array([rows[0], num_picks.sum(), 0, 0], np.int32), merges.ravel()]
        rounds = [
            Round(head, min(step, kv_heads - head), chunk_at + CHUNK_FIELDS + head * merges[0].size)
            for head in range(0, kv_heads, step)
        ]
        chunks.append((chunk, chunk_at, rounds))
        chunk_at += CHUNK_FIELDS + merges.size
    return np.concatenate(tables), chunks
