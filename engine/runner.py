"""Launches a scheduled step on the device in two halves, and waits for neither."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from fmha_serve.core.batch import BatchLimits
from fmha_serve.core.case import Phase
from fmha_serve.engine.graphs import Recorder
from fmha_serve.engine.parallel.peers import Peers
from fmha_serve.engine.passes import Group, Indices, Passes
from fmha_serve.engine.request import Request
from fmha_serve.engine.sampling.sampler import Pick, Picks, Report, Sampler
from fmha_serve.engine.scheduler import Step
from fmha_serve.engine.speculation.drafter import Drafter, Drafts, Inputs
from fmha_serve.engine.transfer import TokenTable, to_device
from fmha_serve.models.build import Model
from fmha_serve.selector.attention import RoutedAttention

MAX_GRAPHED_VERIFY_ROWS = 1024
"""More would lengthen the start, for steps that outlast their launches anyway."""


class Forwarded(NamedTuple):
    """A step whose forward pass has been launched."""

    step: Step
    inputs: Inputs
    drafts: Drafts | None
    hidden: torch.Tensor
    """Of the picked rows, or of all if the step scores a prompt."""

    scores_prompts: bool


class Results(NamedTuple):
    """A step's results, on their way to the host."""

    picks: Picks | None
    prompt_scores: Sequence[tuple[Request, Report]]

    def wait(self) -> Iterator[Pick]:
        for request, report in self.prompt_scores:
            assert request.prompt_logprobs is not None
            request.prompt_logprobs += report.wait()
        return self.picks.wait() if self.picks else iter(())


class Pending(Protocol):
    def wait(self) -> Iterator[Pick]: ...


class StepRunner(Protocol):
    """A `Runner`, or a pipeline's stage around one."""

    def forward(self, step: Step) -> Any: ...

    def sample(self, forwarded: Any, /) -> Pending: ...

    def idle(self) -> Any:
        """In place of `forward`, when there is nothing to compute. It gives None."""


class Runner:
    def __init__(
        self,
        model: Model,
        attention: RoutedAttention,
        table: TokenTable,
        limits: BatchLimits,
        page_size: int,
        drafter: Drafter | None = None,
        peers: Peers | None = None,
    ) -> None:
        self._table = table
        self._drafter = drafter
        forward = (drafter and drafter.target_forward) or model.forward
        self.passes = Passes(forward, attention, table, page_size, limits.max_tokens)
        sharers = peers.ranks.tensor if peers and peers.ranks.tensor.size > 1 else None
        self._sampler = Sampler(model.logits, table, sharers)
        self._max_tokens = limits.max_tokens
        self._in_lockstep = peers is not None and peers.ranks.mapping.dp > 1
        for passes in (self.passes, drafter and drafter.passes):
            if peers and passes:
                passes.join(peers)

    @torch.inference_mode()
    def capture_graphs(
        self, batch_sizes: Sequence[int], token_counts: Sequence[int], record: Recorder
    ) -> None:
        """Steps with a prefill are padded to `token_counts`, and the others to `batch_sizes` requests."""
        shapes: dict[tuple[Phase, ...], Sequence[int]] = {
            (Phase.PREFILL,): token_counts,
            (Phase.DECODE,): batch_sizes,
            (Phase.DECODE, Phase.PREFILL): [count for count in token_counts if count > 1],
        }
        if self._table.draft_len:
            query_len, most = 1 + self._table.draft_len, min(MAX_GRAPHED_VERIFY_ROWS, self._max_tokens)
            shapes[Phase.VERIFY,] = [size * query_len for size in batch_sizes if size * query_len <= most]
            shapes[Phase.VERIFY, Phase.PREFILL] = [count for count in token_counts if count > query_len]
        self.passes.capture(shapes, record)
        if self._drafter and self._drafter.passes:
            self._drafter.passes.capture(shapes, record)

    @torch.inference_mode()
    def forward(self, step: Step) -> Forwarded:
        """The picks of the step before must have been launched, and if it may draft, received."""
        drafts = self.propose(step) if step.may_draft else None
        if self._in_lockstep:
            self._wait_for_drafts()
        return self.launch(step, self.inputs(step, drafts, self._newest_sources(step.decodes)), drafts)

    def idle(self) -> None:
        """Under attention DP, a rank with no work still takes part in the others' passes."""
        if self._in_lockstep:
            with torch.inference_mode():
                self._wait_for_drafts()
                if self.passes.keep_company() and self._drafter and self._drafter.passes:
                    self._drafter.passes.keep_company()  # they follow their step

    def propose(self, step: Step) -> Drafts | None:
        return self._drafter.propose(step.decodes) if self._drafter else None

    def launch(self, step: Step, inputs: Inputs, drafts: Drafts | None) -> Forwarded:
        scores_prompts = any(chunk.request.prompt_logprobs is not None for chunk in step.chunks)
        hidden = self.passes.run(
            inputs.groups, inputs.sources, None if scores_prompts else inputs.picked_rows
        )
        return Forwarded(step, inputs, drafts, hidden, scores_prompts)

    @torch.inference_mode()
    def sample(self, forwarded: Forwarded) -> Results:
        """The results of the step before must have been received."""
        step, inputs, drafts, hidden, scores_prompts = forwarded
        scores = []
        if scores_prompts:
            assert inputs.picked_rows is not None
            for chunk, last in zip(step.chunks, inputs.picked_rows[-len(step.chunks) :], strict=True):
                states = hidden[last + 1 - (chunk.end - chunk.start) : last + 1]
                scores += [(chunk.request, report) for report in self._sampler.score(states, chunk)]
            hidden = hidden[to_device(inputs.picked_rows, hidden.device)]
        sampled = step.sampled
        picks = self._sampler.pick(hidden, sampled, drafts.wait() if drafts else ()) if sampled else None
        if self._drafter:
            self._drafter.follow(step, inputs)
        return Results(picks, scores)

    def inputs(self, step: Step, drafts: Drafts | None, sources: Indices) -> Inputs:
        """`sources` are those of each decode's newest token."""
        groups = []
        if drafts:
            groups.append(Group.decoding(step.decodes, self._table.draft_len, 1 + self._table.draft_len))
            sources = np.concatenate([sources[:, None], drafts.sources], axis=1).ravel()
        elif step.decodes:
            groups.append(Group.decoding(step.decodes))
        if not step.chunks:
            return Inputs(groups, sources, None)
        query_lens = [end - start for _, start, end in step.chunks]
        pages = [chunk.request.lease.pages for chunk in step.chunks]
        groups.append(Group(Phase.PREFILL, query_lens, [chunk.end for chunk in step.chunks], pages))
        picked_rows = np.cumsum([1] * len(sources) + query_lens) - 1
        prompts = [request.tokens[start:end] for request, start, end in step.chunks]
        return Inputs(groups, np.concatenate([sources, *prompts]), picked_rows)

    def _wait_for_drafts(self) -> None:
        """Other ranks may draft when this one does not."""
        while self._drafter and self._drafter.passes and self._drafter.passes.keep_company():
            pass

    def _newest_sources(self, decodes: Sequence[Request]) -> Indices:
        """Each decode was sampled in the step before, so its newest token is among the latest picks."""
        picks_at = self._table.picks_at
        return np.array([picks_at + request.pick_row for request in decodes], np.int64)
