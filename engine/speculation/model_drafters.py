"""Drafters that run a model: a smaller one of the target's kind, or an Eagle3 or MTP layer.

Each follows the target over the very same batches and page numbers. So its cache is right for every
accepted token, and chunking, prefix reuse and preemption need nothing more.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import torch

from fmha_serve.engine.passes import Forward, Group, Indices, Passes
from fmha_serve.engine.request import Request, Row
from fmha_serve.engine.sampling.sampler import ROWS_PER_PICK, draw_over
from fmha_serve.engine.scheduler import Step
from fmha_serve.engine.speculation.drafter import Drafts, Inputs
from fmha_serve.engine.transfer import Download, TokenTable, to_device
from fmha_serve.models.build import Model, is_capturable
from fmha_serve.models.eagle3 import EagleModel
from fmha_serve.models.mtp import MtpModel
from fmha_serve.selector.attention import RoutedAttention


class ModelDrafter(ABC):
    @property
    def capturable(self) -> bool:
        return True

    @property
    def target_forward(self) -> Forward | None:
        return None

    def __init__(
        self,
        model: Model | EagleModel | MtpModel,
        attention: RoutedAttention,
        table: TokenTable,
        page_size: int,
        max_tokens: int,
    ) -> None:
        self._model = model
        self._table = table
        self._vocab_size = table.drafts_at
        self.passes = Passes(self._forward, attention, table, page_size, max_tokens)

    def propose(self, requests: Sequence[Request]) -> Drafts:
        table, count = self._table, len(requests)
        sources = table.drafts_at + np.arange(table.draft_len * count).reshape(-1, count)
        tokens = table.tokens[table.drafts_at :][: sources.size].view(sources.shape)
        hidden = self._begin(requests)
        for ahead in range(table.draft_len):
            if ahead:
                hidden = self._continue(requests, ahead, sources[ahead - 1], hidden)
            for start in range(0, count, ROWS_PER_PICK):
                rows = slice(start, start + ROWS_PER_PICK)
                self._draft(tokens[ahead, rows], hidden[rows], requests[rows], ahead)
        download = Download([tokens])
        return Drafts(sources.T, lambda: download.wait()[0].T.tolist())

    def _draft(
        self, tokens: torch.Tensor, hidden: torch.Tensor, requests: Sequence[Request], ahead: int
    ) -> None:
        """With the noise that the target will use, so that alike logits give the same token."""
        logits = self._model.logits(hidden)
        if logits.shape[1] > self._vocab_size:
            logits = logits[:, : self._vocab_size].contiguous()
        torch.argmax(logits, -1, out=tokens)
        rows = {at: Row(each, each.num_output_tokens + ahead) for at, each in enumerate(requests)}
        draw_over(tokens, logits, rows)

    def _forward(
        self,
        tokens: torch.Tensor,
        positions: torch.Tensor,
        attention: RoutedAttention,
        rows: torch.Tensor | None,
    ) -> torch.Tensor:
        if len(self._model.embedding) < self._vocab_size:  # the target's vocabulary is padded further
            tokens = tokens.clamp_max(len(self._model.embedding) - 1)
        return self._model.forward(tokens, positions, attention, rows)

    @abstractmethod
    def follow(self, step: Step, inputs: Inputs) -> None: ...

    @abstractmethod
    def _begin(self, requests: Sequence[Request]) -> torch.Tensor:
        """The hidden states that give the first drafted token."""

    @abstractmethod
    def _continue(
        self, requests: Sequence[Request], ahead: int, sources: Indices, hidden: torch.Tensor
    ) -> torch.Tensor:
        """Those that give the next, after `ahead` drafted tokens whose last came from `hidden`."""


class DraftTarget(ModelDrafter):
    _model: Model

    @property
    def capturable(self) -> bool:
        return is_capturable(self._model)

    def follow(self, step: Step, inputs: Inputs) -> None:
        # The step's picks have taken the place of each decode's token, which is on the host by now.
        sources = inputs.sources.copy()
        if step.decodes:
            query_len = inputs.groups[0].query_lens[0]
            sources[: len(step.decodes) * query_len : query_len] = [each.tokens[-1] for each in step.decodes]
        self.passes.run(inputs.groups, sources, inputs.picked_rows)

    def _begin(self, requests: Sequence[Request]) -> torch.Tensor:
        return self.passes.run([Group.decoding(requests)], np.array([each.tokens[-1] for each in requests]))

    def _continue(
        self, requests: Sequence[Request], ahead: int, sources: Indices, hidden: torch.Tensor
    ) -> torch.Tensor:
        return self.passes.run([Group.decoding(requests, ahead)], sources)


class Eagle(ModelDrafter):
    """For a layer that continues the target's own features."""

    _model: EagleModel | MtpModel
    _followed: torch.Tensor
    """Its output for each of the latest picks. The last accepted one gives the first drafted token."""

    @property
    def target_forward(self) -> Forward:
        return self._model.run_target

    def follow(self, step: Step, inputs: Inputs) -> None:
        # Each slot takes the token after its own. Where a draft was right, that is also the pick.
        following = np.roll(inputs.sources, -1)
        rows = np.arange(len(following)) if inputs.picked_rows is None else inputs.picked_rows
        following[rows] = self._table.picks_at + np.arange(len(rows))
        if step.chunks and (last := step.chunks[-1]).end < last.request.prefill_len:
            following[-1] = last.request.tokens[last.end]
        self._model.take_target_features(len(following))
        self._followed = self.passes.run(inputs.groups, following, inputs.picked_rows)

    def _begin(self, requests: Sequence[Request]) -> torch.Tensor:
        return self._followed[to_device([each.pick_row for each in requests], self._followed.device)]

    def _continue(
        self, requests: Sequence[Request], ahead: int, sources: Indices, hidden: torch.Tensor
    ) -> torch.Tensor:
        self._model.features[: len(requests)] = hidden
        return self.passes.run([Group.decoding(requests, ahead - 1)], sources)
