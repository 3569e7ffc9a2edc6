"""One sequence, from its arrival to its last token."""

from array import array
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from fmha_serve.core.batch import Ints
from fmha_serve.engine.sampling_params import SamplingParams
from fmha_serve.kvcache.allocator import PageLease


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
    prompt_len: int = field(init=False)
    num_computed: int = 0
    """Tokens whose keys are in the cache, or will be once the scheduled steps have run."""

    prefill_len: int = 0
    """Tokens to compute before it decodes: the prompt, and after a preemption the output too."""

    num_cached_tokens: int = 0
    seat: int = 0
    """While it runs, where the device keeps its newest token."""

    has_ended: bool = False

    def __post_init__(self) -> None:
        self.prompt_len = len(self.tokens)

    @property
    def next_output_index(self) -> int:
        """Which output token the step that was scheduled last picks, counted from 0."""
        return self.num_computed - self.prompt_len

    @cached_property
    def distinct_prompt_tokens(self) -> Ints:
        return np.unique(np.array(self.tokens[: self.prompt_len], np.int32))
