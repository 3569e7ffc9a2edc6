"""What the engine needs from a source of draft tokens. A draft changes only the speed, never the output."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from fmha_serve.engine.passes import Forward, Group, Indices, Passes
from fmha_serve.engine.request import Request
from fmha_serve.engine.scheduler import Step


class Drafts(NamedTuple):
    sources: Indices
    """[requests, draft length], in the token table. A request with no draft has any valid tokens."""

    wait: Callable[[], Sequence[Sequence[int]]]
    """Gives each request's draft on the host, empty if it has none."""


class Inputs(NamedTuple):
    """What the target's pass of a step ran over."""

    groups: Sequence[Group]
    sources: Indices
    picked_rows: Indices | None
    """The token rows that get a pick, then the last of an unfinished prefill. None means all."""


class Drafter(Protocol):
    @property
    def capturable(self) -> bool:
        """Whether its passes, if it has any, can run under a CUDA graph."""

    @property
    def passes(self) -> Passes | None:
        """Those of its model, if it has one."""

    @property
    def target_forward(self) -> Forward | None:
        """What to run in place of the target's own forward pass, in order to see into it."""

    def propose(self, requests: Sequence[Request]) -> Drafts | None:
        """Drafts what follows each request's tokens, which are all on the host. None if none has a draft."""

    def follow(self, step: Step, inputs: Inputs) -> None:
        """Keeps up with a step whose picks have been launched, before they reach the host."""
