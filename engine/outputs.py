"""What the engine reports. Plain values with no torch in them, so they can cross a thread or process."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple


class FinishReason(StrEnum):
    STOP = "stop"
    """The last token is end-of-sequence or one of `stop_token_ids`. It counts, but is not text."""

    LENGTH = "length"
    ERROR = "error"


class TokenLogprobs(NamedTuple):
    """Under the model's own distribution: before penalties, bias, temperature and truncation."""

    logprob: float
    top: tuple[tuple[int, float], ...]
    """The likeliest tokens with their log-probabilities, best first."""


class StepOutput(NamedTuple):
    """What one request gained in one step. Nothing follows an output with a finish reason."""

    request_id: int
    token_ids: tuple[int, ...]
    """The new tokens: several with speculation, and none only with `FinishReason.ERROR`."""

    logprobs: tuple[TokenLogprobs, ...] | None = None
    """One for each new token, if the request asked for them."""

    finish_reason: FinishReason | None = None
    num_cached_tokens: int = 0
    """Prompt tokens that came from the prefix cache."""

    error: str | None = None
    prompt_logprobs: tuple[TokenLogprobs, ...] | None = None
    """With a request's first output, if it asked: one for each prompt token but the first."""

    queued_s: float = 0.0
    """From its arrival until it was first scheduled."""


@dataclass(frozen=True)
class EngineStats:
    num_waiting: int
    num_running: int
    num_pages: int
    num_free_pages: int
    page_size: int
    num_steps: int
    """This and the fields below count from the start."""

    num_mixed_steps: int
    """Steps that held both prefill and decode."""

    num_computed_tokens: int
    num_preemptions: int
    num_prompt_tokens: int = 0
    """Of the requests that have started."""

    num_cached_tokens: int = 0
    """Those of them that came from the prefix cache."""

    num_allocated_pages: int = 0
    """Pages that were taken for new tokens."""

    num_output_tokens: int = 0
    num_verify_steps: int = 0
    """Drafts that were verified: one for each request that has one in a step."""

    num_drafted_tokens: int = 0
    num_accepted_tokens: int = 0

    @property
    def acceptance_length(self) -> float | None:
        """The tokens that a request gains from a verified draft, on average: 1 if none is ever accepted."""
        return 1 + self.num_accepted_tokens / self.num_verify_steps if self.num_verify_steps else None
