"""Launches a scheduled step on the device, and returns without waiting for it."""

from collections.abc import Sequence

import numpy as np
import torch

from fmha_serve.core.batch import Batch
from fmha_serve.core.case import Phase
from fmha_serve.engine.graphs import DecodeGraphs, Recorder
from fmha_serve.engine.sampler import Picks, Sampler
from fmha_serve.engine.scheduler import Step
from fmha_serve.engine.transfer import to_device
from fmha_serve.models.decoder import Decoder
from fmha_serve.selector.attention import RoutedAttention

ROWS_PER_PICK = 256
"""Logits are made for this many requests at a time. More would take memory and gain no speed."""


class Runner:
    def __init__(self, model: Decoder, attention: RoutedAttention, page_size: int, num_seats: int) -> None:
        self._model = model
        self._attention = attention
        self._page_size = page_size
        self._device = model.device
        self._sampler = Sampler(num_seats, model.device)
        self._graphs: DecodeGraphs | None = None

    @torch.inference_mode()
    def capture_graphs(self, sizes: Sequence[int], record: Recorder) -> None:
        """The graphs hold the addresses of the pages, so the pool must be the final one."""
        model, attend, newest_tokens = self._model, self._attention, self._sampler.newest_tokens

        def decode(seats: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
            return model.forward(newest_tokens[seats], positions, attend)

        self._graphs = DecodeGraphs(decode, self._attention, sizes, self._page_size, self._device, record)

    @torch.inference_mode()
    def launch(self, step: Step) -> list[Picks]:
        graph_size = self._graphs.size_for(len(step.decodes)) if self._graphs and not step.chunks else None
        batches = self._batches(step, graph_size)
        shares = self._attention.plan(batches)
        sampled = step.sampled
        host_seats = [request.seat for request in sampled]
        if self._graphs and graph_size:
            hidden, seats = self._graphs.replay(batches[0], host_seats, shares)
        else:
            seats = to_device(host_seats, self._device)
            hidden = self._run_eagerly(step, batches, seats)
        picks = []
        for start in range(0, len(sampled), ROWS_PER_PICK):
            rows = slice(start, min(start + ROWS_PER_PICK, len(sampled)))
            picks.append(self._sampler.pick(self._model.logits(hidden[rows]), sampled[rows], seats[rows]))
        return picks

    def _batches(self, step: Step, pad_to: int | None) -> list[Batch]:
        batches = []
        if step.decodes:
            kv_lens = [request.num_computed for request in step.decodes]
            pages = [request.lease.pages for request in step.decodes]
            batches.append(Batch.of(Phase.DECODE, self._page_size, [1] * len(pages), kv_lens, pages, pad_to))
        if step.chunks:
            query_lens = [chunk.end - chunk.start for chunk in step.chunks]
            kv_lens = [chunk.end for chunk in step.chunks]
            pages = [chunk.request.lease.pages for chunk in step.chunks]
            batches.append(Batch.of(Phase.PREFILL, self._page_size, query_lens, kv_lens, pages))
        return batches

    def _run_eagerly(self, step: Step, batches: Sequence[Batch], seats: torch.Tensor) -> torch.Tensor:
        """Gives the hidden state of each request's last token."""
        tokens = self._sampler.newest_tokens[seats[: len(step.decodes)]]
        last_rows = None
        if step.chunks:
            prompts = np.concatenate([chunk.request.tokens[chunk.start : chunk.end] for chunk in step.chunks])
            tokens = torch.cat([tokens, to_device(prompts, self._device)])
            query_lens = np.concatenate([batch.query_lens for batch in batches])
            last_rows = to_device(query_lens.cumsum() - 1, self._device)
        positions = to_device(np.concatenate([batch.positions for batch in batches]), self._device)
        return self._model.forward(tokens, positions, self._attention, last_rows)
