"""Runs steps on one stage of a pipeline: activations go down it, and tokens come back from the last stage.

The earlier stages launch a step as soon as it is scheduled, part by part, each part once its own tokens are
back. The last stage runs it only when its results are asked for, after the next has been scheduled. So the
first stage starts on one step while the last finishes the one before.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from fmha_serve.engine.parallel.microbatches import Lanes
from fmha_serve.engine.parallel.peers import Peers
from fmha_serve.engine.request import Request
from fmha_serve.engine.runner import Runner
from fmha_serve.engine.sampling.sampler import Pick
from fmha_serve.engine.scheduler import Step
from fmha_serve.engine.speculation.drafter import Drafts, Inputs
from fmha_serve.models.decoder import Decoder


@dataclass
class _Part:
    step: Step
    inputs: Inputs
    drafts: Drafts | None
    arrival: Callable[[], None] | None = None
    """On the last stage: waits for its activations, and puts them where the model reads them."""


@dataclass
class _Returning:
    """A part's picks, on their way back. A row holds the draft's length, a count, and that many tokens."""

    requests: Sequence[Request]
    table: torch.Tensor
    work: Any

    @cached_property
    def rows(self) -> dict[Request, list[int]]:
        self.work.wait()
        return dict(zip(self.requests, self.table.tolist(), strict=True))


class _Launched(NamedTuple):
    parts: list[_Part]
    sends: list[tuple[Any, torch.Tensor]]


class _Results(NamedTuple):
    wait: Callable[[], Iterator[Pick]]


class Pipeline:
    """In a `Runner`'s place."""

    def __init__(self, runner: Runner, model: Decoder, peers: Peers, max_tokens: int, draft_len: int) -> None:
        self._runner = runner
        self._peers = peers
        self._mapping = peers.ranks.mapping
        self._draft_len = draft_len
        self._incoming = model.embedding.new_zeros(max_tokens, model.incoming_width)
        if self._mapping.stage:
            model.incoming = self._incoming
        # gloo sends only from the host.
        self._wire = torch.device("cpu") if peers.activations.name() == "gloo" else model.device
        self._lanes: Lanes | None = None
        self._returning: dict[Request, _Returning] = {}

    def split_steps(self) -> None:
        """From now on. Only for an engine that schedules a step before it has the last one's tokens.

        Any other would gain little, and may let a prompt read a page that a decode of the same step fills.
        """
        self._lanes = Lanes(self._mapping.pp)

    def idle(self) -> None:
        """Stages have work or lack it together."""

    @torch.inference_mode()
    def forward(self, step: Step) -> _Launched:
        launched, drafts = _Launched([], []), self._drafts(step) if step.may_draft else None
        for part in self._lanes.split(step) if self._lanes else [step]:
            newest = np.array(list(map(self._newest_token, part.decodes)), np.int64)
            inputs = self._runner.inputs(part, drafts, newest)
            if self._mapping.is_last_stage:
                inputs = _with_own_pages(inputs)
            else:
                launched.sends.append(self._launch(inputs))
            launched.parts.append(_Part(part, inputs, drafts))
        return launched

    @torch.inference_mode()
    def sample(self, launched: _Launched) -> _Results:
        """Receives are posted only now, when their senders need nothing more from this stage."""
        parts, sends = launched
        if self._mapping.is_last_stage:
            for part in parts:
                part.arrival = self._receive(len(part.inputs.sources))
            return _Results(lambda: iter([pick for part in parts for pick in self._finish(part)]))
        returning = []
        for part in parts:
            if requests := part.step.sampled:
                table = self._pick_table(len(requests))
                returning.append(_Returning(requests, table, self._from_last_stage(table)))
        self._returning = {request: each for each in returning for request in each.requests}
        return _Results(lambda: self._collect(returning, sends))

    def _launch(self, inputs: Inputs) -> tuple[Any, torch.Tensor]:
        if self._mapping.stage:
            self._receive(len(inputs.sources))()
        # A copy, since the next part's graph writes the same memory.
        outgoing = self._runner.passes.run(inputs.groups, inputs.sources).to(self._wire, copy=True)
        return dist.isend(
            outgoing, group=self._peers.activations, group_dst=self._mapping.stage + 1
        ), outgoing

    def _receive(self, num_tokens: int) -> Callable[[], None]:
        arriving = torch.empty_like(self._incoming[:num_tokens], device=self._wire)
        work = dist.irecv(arriving, group=self._peers.activations, group_src=self._mapping.stage - 1)

        def wait() -> None:
            assert work
            work.wait()
            self._incoming[:num_tokens] = arriving

        return wait

    @torch.inference_mode()
    def _finish(self, part: _Part) -> list[Pick]:
        assert part.arrival
        part.arrival()
        picks = list(self._runner.sample(self._runner.launch(part.step, part.inputs, part.drafts)).wait())
        if picks:
            table = self._pick_table(len(picks))
            for row, (_, tokens, _, num_drafted) in zip(table.numpy(), picks, strict=True):
                row[: 2 + len(tokens)] = num_drafted, len(tokens), *tokens
            self._from_last_stage(table).wait()
        return picks

    def _collect(
        self, returning: Sequence[_Returning], sends: Sequence[tuple[Any, torch.Tensor]]
    ) -> Iterator[Pick]:
        self._returning = {}
        for work, _ in sends:
            work.wait()
        for part in returning:
            for request, (num_drafted, count, *tokens) in part.rows.items():
                yield request, tokens[:count], None, num_drafted

    def _newest_token(self, request: Request) -> int:
        """Only the first stage reads it, so no other waits for it."""
        if self._mapping.stage == 0 and request in self._returning:
            return self._returning[request].rows[request][2]
        return request.tokens[-1]

    def _drafts(self, step: Step) -> Drafts | None:
        """The last stage has the drafter. A row holds whether its request has a draft, and then that."""
        table = torch.zeros(len(step.decodes), 1 + self._draft_len, dtype=torch.int64)
        if self._mapping.is_last_stage:
            drafts = self._runner.propose(step)
            for row, draft in zip(table.numpy(), drafts.wait() if drafts else (), strict=False):
                row[: 1 + len(draft)] = bool(draft), *draft
            self._from_last_stage(table).wait()
            return drafts
        self._from_last_stage(table).wait()
        return Drafts(table[:, 1:].numpy(), list) if table[:, 0].any() else None

    def _pick_table(self, num_requests: int) -> torch.Tensor:
        return torch.zeros(num_requests, 3 + self._draft_len, dtype=torch.int64)

    def _from_last_stage(self, table: torch.Tensor) -> Any:
        return dist.broadcast(table, group=self._peers.tokens, async_op=True, group_src=self._mapping.pp - 1)


def _with_own_pages(inputs: Inputs) -> Inputs:
    """The scheduler changes its leases in place, and will have done so before the last stage runs."""
    groups = [
        group._replace(pages=[[ids[:] for ids in pages] for pages in group.pages]) for group in inputs.groups
    ]
    return inputs._replace(groups=groups)
