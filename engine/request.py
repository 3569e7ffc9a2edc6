"""One sequence, from its arrival to its last token."""

import secrets
import time
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fmha_serve.core.batch import Ints
from fmha_serve.engine.outputs import TokenLogprobs
from fmha_serve.engine.sampling_params import SamplingParams
from fmha_serve.kvcache.allocator import PageLease

if TYPE_CHECKING:
    from fmha_serve.engine.grammar.guides import Guide


@dataclass(eq=False)
class Request:
    id: int
    tokens: "array[int]"
    """The prompt, then the output that has reached the host. The device may be one token ahead."""

    params: SamplingParams
    max_len: int
    """The length, prompt included, at which it ends."""

    stop_tokens: frozenset[int]
    lease: PageLease
    guide: "Guide | None" = None
    num_computed: int = 0
    """Tokens whose keys are in the cache, or will be once the scheduled steps have run. No draft counts."""

    prefill_len: int = 0
    """Tokens to compute before it decodes: the prompt, and after a preemption the output too."""

    num_cached_tokens: int = 0
    pick_row: int = 0
    """Which of the latest picks is its newest token."""

    has_ended: bool = False
    arrived_at: float = field(default_factory=time.monotonic)
    queued_s: float = 0.0

    def __post_init__(self) -> None:
        params = self.params
        self.prompt_len = len(self.tokens)
        self.seed = secrets.randbits(64) if params.seed is None else params.seed
        self.prompt_logprobs: list[TokenLogprobs] | None = None if params.prompt_logprobs is None else []
        """Those that have reached the host. None unless they are asked for and still to be reported."""

        self.edits_logits = bool(params.has_penalties or params.logit_bias or params.min_tokens)
        self.is_plain = params.is_greedy and params.logprobs is None and not self.edits_logits
        """All that it wants is the token with the largest logit, of those that its grammar allows."""

    @property
    def num_output_tokens(self) -> int:
        return len(self.tokens) - self.prompt_len

    def up_to_end(self, picked: Sequence[int]) -> Sequence[int]:
        """Accepted drafts may reach past a stop token, or past its length."""
        if len(picked) == 1:
            return picked
        stops = (count for count, token in enumerate(picked, 1) if token in self.stop_tokens)
        return picked[: min(next(stops, len(picked)), self.max_len - len(self.tokens))]

    @cached_property
    def distinct_prompt_tokens(self) -> Ints:
        return np.unique(np.array(self.tokens[: self.prompt_len], np.int32))


class Row(NamedTuple):
    """What one row of logits picks: a token of the request's output."""

    request: Request
    output_index: int
    drafted: tuple[int, ...] = ()
    """The tokens that are assumed to lie between the request's own and this one."""
