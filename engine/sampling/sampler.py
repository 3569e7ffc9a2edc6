"""Picks tokens on the device. Each feature runs on the rows that ask for it, and nothing syncs.

A draft's rows are picked like any other, as if the draft were right so far. Since a draw depends only on
the logits, the seed and the place in the output, keeping the picks up to the first that differs from the
draft gives the very tokens of plain decoding.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from fmha_serve.core.collectives import Group
from fmha_serve.engine.grammar.guides import GuidedRow, mask_logits
from fmha_serve.engine.outputs import TokenLogprobs
from fmha_serve.engine.request import Request, Row
from fmha_serve.engine.sampling.draw import draw, report_logprobs
from fmha_serve.engine.sampling.penalties import edit_logits
from fmha_serve.engine.scheduler import Chunk
from fmha_serve.engine.transfer import Download, TokenTable, to_device

ROWS_PER_PICK = 256
"""Logits are made for this many rows at a time. More would take memory and gain no speed."""

Head = Callable[[torch.Tensor], torch.Tensor]
"""From hidden states to logits."""


class Report(NamedTuple):
    """The log-probabilities of some rows, on their way to the host."""

    download: Download
    counts: Sequence[int]
    """How many alternatives each row reports."""

    @classmethod
    def of(cls, logits: torch.Tensor, tokens: torch.Tensor, counts: Sequence[int]) -> "Report":
        return cls(Download(report_logprobs(logits, tokens, max(counts))), counts)

    def wait(self) -> list[TokenLogprobs]:
        rows = zip(*(each.tolist() for each in self.download.wait()), self.counts, strict=True)
        return [
            TokenLogprobs(own, tuple(zip(tokens[:count], values, strict=False)))
            for own, tokens, values, count in rows
        ]


Pick = tuple[Request, list[int], list[TokenLogprobs] | None, int]
"""A request's new tokens, none if its logits were not finite; their logprobs; the length of its draft."""


@dataclass
class Picks:
    """A step's tokens, on their way to the host."""

    requests: Sequence[Request]
    drafts: Sequence[Sequence[int]]
    """Of the first requests, if the step verifies."""

    download: Download
    logits_dtype: torch.dtype
    reports: list[tuple[list[int], Report]]
    """Each with its rows."""

    def wait(self) -> Iterator[Pick]:
        (results,) = self.download.wait()
        tokens, best_logits = (each.tolist() for each in _split(results, self.logits_dtype))
        logprobs: dict[int, TokenLogprobs] = {}
        for rows, report in self.reports:
            logprobs.update(zip(rows, report.wait(), strict=True))
        for number, request in enumerate(self.requests):
            draft = self.drafts[number] if number < len(self.drafts) else ()
            first = last = request.pick_row
            for drafted in draft:
                if tokens[last] != drafted or not math.isfinite(best_logits[last + 1]):
                    break
                last += 1
            request.pick_row = last
            reported = [logprobs[row] for row in range(first, last + 1)] if first in logprobs else None
            picked = tokens[first : last + 1] if math.isfinite(best_logits[first]) else []
            yield request, picked, reported, len(draft)


class Sampler:
    def __init__(self, head: Head, table: TokenTable, sharers: Group | None = None) -> None:
        """`sharers` are the ranks that split the model's layers. All take the picks of the first."""
        self._head = head
        self._sharers = sharers
        self._table = table

    def pick(
        self, hidden: torch.Tensor, requests: Sequence[Request], drafts: Sequence[Sequence[int]] = ()
    ) -> Picks:
        """Picks a token for each row of `hidden`, into the table. Every earlier token must be on the host.

        A request has one row, or if it is among the first `len(drafts)`, a full draft's worth more.
        """
        num_rows, particular, guided = self._assign_rows(requests, drafts)
        results = self._table.tokens[self._table.picks_at : self._table.picks_at + 2 * num_rows]
        reports = []
        for start in range(0, num_rows, ROWS_PER_PICK):
            end = min(start + ROWS_PER_PICK, num_rows)
            logits = self._head(hidden if end - start == hidden.shape[0] else hidden[start:end])
            tokens, best_logits = _split(results, logits.dtype)
            if num_rows > ROWS_PER_PICK:
                tokens, best_logits = tokens[start:end], best_logits[start:end]
            rows = {at - start: row for at, row in particular.items() if start <= at < end}
            counts = {at: n for at, row in rows.items() if (n := row.request.params.logprobs) is not None}
            if counts:
                reported = to_device(list(counts), logits.device)
                unmasked = logits[reported]  # log-probabilities are the model's own
            mask_logits(
                logits, [(at - start, guide, ahead) for at, guide, ahead in guided if start <= at < end]
            )
            torch.max(logits, -1, out=(best_logits, tokens))  # NaN wins, so this finds the rows that failed
            if rows:
                _pick_with_care(tokens, logits, rows)
            if counts:
                report = Report.of(unmasked, tokens[reported], list(counts.values()))
                reports.append(([start + at for at in counts], report))
        if self._sharers:
            self._sharers.broadcast(results, 0)
        return Picks(requests, drafts, Download([results]), logits.dtype, reports)

    def score(self, hidden: torch.Tensor, chunk: Chunk) -> Iterator[Report]:
        """For the prompt tokens that follow the chunk's, whose states are `hidden`, and have no score yet."""
        request = chunk.request
        if request.prompt_logprobs is None:
            return
        end = min(chunk.end, request.prompt_len - 1)
        for start in range(max(chunk.start, len(request.prompt_logprobs)), end, ROWS_PER_PICK):
            following = request.tokens[start + 1 : min(start + ROWS_PER_PICK, end) + 1]
            logits = self._head(hidden[start - chunk.start :][: len(following)])
            counts = [request.params.prompt_logprobs or 0] * len(following)
            yield Report.of(logits, to_device(following, hidden.device), counts)

    def _assign_rows(
        self, requests: Sequence[Request], drafts: Sequence[Sequence[int]]
    ) -> tuple[int, dict[int, Row], list[GuidedRow]]:
        """Gives the number of rows, those for which the largest logit is not all, and the guided ones."""
        num_rows, particular = 0, {}
        guided: list[GuidedRow] = []
        for number, request in enumerate(requests):
            request.pick_row = num_rows
            if (request.guide or not request.is_plain) and not request.has_ended:
                draft = tuple(drafts[number]) if number < len(drafts) else ()
                for ahead in range(len(draft) + 1):
                    if request.guide:
                        guided.append((num_rows + ahead, request.guide, draft[:ahead]))
                    if not request.is_plain:
                        index = request.num_output_tokens + ahead
                        particular[num_rows + ahead] = Row(request, index, draft[:ahead])
            num_rows += 1 + self._table.draft_len if number < len(drafts) else 1
        return num_rows, particular, guided


def draw_over(tokens: torch.Tensor, logits: torch.Tensor, rows: Mapping[int, Row]) -> None:
    """Replaces the greedy `tokens` by draws, in those of `rows` that are not greedy."""
    drawn = {at: row for at, row in rows.items() if not row.request.params.is_greedy}
    if not drawn:
        return
    rules = (
        [row.request.params for row in drawn.values()],
        [row.request.seed for row in drawn.values()],
        [row.output_index for row in drawn.values()],
    )
    if len(drawn) == len(logits):
        tokens.copy_(draw(logits, *rules))
    else:
        index = to_device(list(drawn), logits.device)
        tokens.index_copy_(0, index, draw(logits[index], *rules))


def _pick_with_care(tokens: torch.Tensor, logits: torch.Tensor, rows: Mapping[int, Row]) -> None:
    """Edits go to an FP32 copy of their rows."""
    edited = {at: row for at, row in rows.items() if row.request.edits_logits}
    draw_over(tokens, logits, {at: row for at, row in rows.items() if at not in edited})
    if edited:
        index = to_device(list(edited), logits.device)
        changed = logits[index].float()
        edit_logits(changed, list(edited.values()))
        picked = changed.argmax(dim=-1)
        draw_over(picked, changed, dict(enumerate(edited.values())))
        tokens.index_copy_(0, index, picked)


def _split(results: torch.Tensor, logits_dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """Views of the tokens and of the best logits, which lie after them."""
    num_rows = results.shape[0] // 2
    return results[:num_rows], results[num_rows:].view(logits_dtype)[:num_rows]
