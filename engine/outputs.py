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
    """The new tokens. Empty only with `FinishReason.ERROR`."""

    logprobs: tuple[TokenLogprobs, ...] | None = None
    """One for each new token, if the request asked for them."""

    finish_reason: FinishReason | None = None
    num_cached_tokens: int = 0
    """Prompt tokens that came from the prefix cache."""

    error: str | None = None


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
