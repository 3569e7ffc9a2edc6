"""Picks tokens on the device. Each feature runs on the rows that ask for it, and nothing syncs."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from hashlib import blake2b

import torch

from fmha_serve.engine.outputs import TokenLogprobs
from fmha_serve.engine.penalties import edit_logits, edits_logits
from fmha_serve.engine.request import Request
from fmha_serve.engine.sampling_params import SamplingParams
from fmha_serve.engine.transfer import Download, to_device

_ROWS_PER_SORT = 64
"""Sorting takes about 30 bytes a logit, which would otherwise come out of the KV cache."""


@dataclass(frozen=True)
class Picks:
    """The tokens of some requests, on their way to the host."""

    requests: Sequence[Request]
    reporting_rows: Sequence[int]
    download: Download

    def wait(self) -> Iterator[tuple[Request, int | None, TokenLogprobs | None]]:
        """Each request with its token, which is None if its logits were not finite."""
        tokens, best_logits, *report = self.download.wait()
        logprobs = {}
        for row, own, top_tokens, top_values in zip(self.reporting_rows, *report, strict=True):
            top = tuple(zip(top_tokens, top_values, strict=True))
            logprobs[row] = TokenLogprobs(own, top[: self.requests[row].params.logprobs])
        for row, request in enumerate(self.requests):
            yield request, tokens[row] if math.isfinite(best_logits[row]) else None, logprobs.get(row)


class Sampler:
    def __init__(self, num_seats: int, device: torch.device) -> None:
        self.newest_tokens = torch.zeros(num_seats, dtype=torch.int64, device=device)
        """By seat. The next decode step reads its input here, so it need not wait for the host."""

        self._device = device
        self._seeded = torch.Generator(device)
        self._unseeded = torch.Generator(device)
        self._unseeded.seed()

    def pick(self, logits: torch.Tensor, requests: Sequence[Request], seats: torch.Tensor) -> Picks:
        """Picks a token for each row of `logits` [requests, vocabulary]."""
        best_logits, tokens = logits.max(dim=-1)  # NaN wins, so this also finds the rows that failed
        rows = [row for row, each in enumerate(requests) if not each.params.is_greedy or edits_logits(each)]
        if rows:
            index = to_device(rows, self._device)
            tokens[index] = self._pick_with_care(logits[index].float(), [requests[row] for row in rows])
        self.newest_tokens.index_copy_(0, seats, tokens)

        results = [tokens, best_logits]
        reporting = [row for row, each in enumerate(requests) if each.params.logprobs is not None]
        if reporting:
            index = to_device(reporting, self._device)
            logprobs = logits[index].log_softmax(dim=-1, dtype=torch.float32)
            most = max(requests[row].params.logprobs or 1 for row in reporting)
            top = logprobs.topk(min(most, logits.shape[1]))
            results += [logprobs.gather(1, tokens[index][:, None])[:, 0], top.indices, top.values]
        return Picks(requests, reporting, Download(results))

    def _pick_with_care(self, logits: torch.Tensor, requests: Sequence[Request]) -> torch.Tensor:
        edit_logits(logits, requests, self.newest_tokens)
        rows = [row for row, request in enumerate(requests) if not request.params.is_greedy]
        if len(rows) == len(requests):
            return self._draw(logits, requests)
        tokens = logits.argmax(dim=-1)
        if rows:
            index = to_device(rows, self._device)
            tokens[index] = self._draw(logits[index], [requests[row] for row in rows])
        return tokens

    def _draw(self, logits: torch.Tensor, requests: Sequence[Request]) -> torch.Tensor:
        """The largest of probability / exponential noise is a fair draw. Overwrites `logits`."""
        params = [request.params for request in requests]
        temperatures = to_device([[each.temperature] for each in params], self._device, torch.float32)
        probs = logits.div_(temperatures).softmax(dim=-1)
        _truncate(probs, params)
        noise = logits.exponential_(generator=self._unseeded)
        for row, request in enumerate(requests):
            if request.params.seed is not None:
                self._seeded.manual_seed(_token_seed(request.params.seed, request.next_output_index))
                noise[row].exponential_(generator=self._seeded)
        return probs.div_(noise.clamp_min_(1e-30)).argmax(dim=-1)


def _token_seed(seed: int, output_index: int) -> int:
    """Depends on nothing else, so neither the rest of the batch nor a preemption changes a draw."""
    return int.from_bytes(blake2b(b"%d %d" % (seed % 2**64, output_index), digest_size=7).digest())


def _truncate(probs: torch.Tensor, params: Sequence[SamplingParams]) -> None:
    """Zeroes what top_k, top_p and min_p leave out. Tokens that tie with the last one kept stay."""
    vocab_size, device = probs.shape[1], probs.device
    top_ks = [each.top_k if 0 < each.top_k < vocab_size else vocab_size for each in params]
    ranked = [row for row, each in enumerate(params) if top_ks[row] < vocab_size or each.top_p < 1]
    if not ranked and not any(each.min_p for each in params):
        return
    min_ps = to_device([[each.min_p] for each in params], device, torch.float32)
    floors = probs.amax(dim=-1, keepdim=True) * min_ps
    ranked.sort(key=top_ks.__getitem__)  # so that few rows with a small top_k share a full sort
    for start in range(0, len(ranked), _ROWS_PER_SORT):
        rows = ranked[start : start + _ROWS_PER_SORT]
        index = to_device(rows, device)
        last_kept = _last_kept(
            probs[index], [top_ks[row] for row in rows], [params[row].top_p for row in rows]
        )
        floors[index] = torch.maximum(floors[index], last_kept)
    probs.masked_fill_(probs < floors, 0)


def _last_kept(probs: torch.Tensor, top_ks: Sequence[int], top_ps: Sequence[float]) -> torch.Tensor:
    """For each row, the smallest probability in the top_p share of its top_k tokens."""
    depth = max(top_ks)
    ordered = (probs.topk(depth) if depth < probs.shape[1] else probs.sort(descending=True)).values
    mass = ordered.cumsum(dim=-1)
    last_rank = to_device([[k - 1] for k in top_ks], probs.device)
    shares = to_device([[p] for p in top_ps], probs.device, torch.float32)
    enough_rank = torch.searchsorted(mass, mass.gather(1, last_rank) * shares)
    return ordered.gather(1, torch.minimum(enough_rank, last_rank))
