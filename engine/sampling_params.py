"""How one request picks its tokens and when it ends. Making one checks every field."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from numbers import Integral, Real
from reprlib import repr as brief
from typing import Any

from fmha_serve.core.errors import RequestError

MAX_CHOICES = 128
MAX_LOGPROBS = 20
MAX_LISTED_TOKENS = 1024
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024

_LARGEST_COUNT = 2**31 - 1
_INTEGER_RANGES = {
    "max_tokens": (1, _LARGEST_COUNT),
    "min_tokens": (0, _LARGEST_COUNT),
    "top_k": (-1, _LARGEST_COUNT),
    "seed": (-(2**63), 2**64 - 1),
    "logprobs": (0, MAX_LOGPROBS),
    "prompt_logprobs": (0, MAX_LOGPROBS),
    "truncate_prompt_tokens": (1, _LARGEST_COUNT),
    "thinking_token_budget": (0, _LARGEST_COUNT),
    "n": (1, MAX_CHOICES),
}
_REAL_RANGES = {
    "temperature": (0, 100),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
}
_OPTIONAL = (
    "max_tokens",
    "seed",
    "logprobs",
    "prompt_logprobs",
    "truncate_prompt_tokens",
    "thinking_token_budget",
)
_SWITCHES = ("ignore_eos", "include_stop_str_in_output", "skip_special_tokens", "detokenize")


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    max_tokens: int | None = None
    """The most tokens to generate. The context length caps it, and is the only limit for None."""

    min_tokens: int = 0
    """End-of-sequence and `stop_token_ids` cannot be picked until this many tokens are out."""

    temperature: float = 1.0
    """0 picks the likeliest token."""

    top_k: int = 0
    """0 or -1 keeps every token."""

    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    repetition_penalty: float = 1.0
    """Counts the prompt and the output. The next two count the output alone."""

    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    ignore_eos: bool = False
    stop_token_ids: Sequence[int] = ()
    logprobs: int | None = None
    """Report each token's log-probability, with this many of the likeliest alternatives."""

    prompt_logprobs: int | None = None
    """The same for each token of the prompt but the first."""

    grammar: str | None = None
    """An llguidance grammar that the output must match."""

    # The engine sees only token ids. These take effect where text is made.
    n: int = 1
    stop: Sequence[str] = ()
    """One string is taken as a list of one."""

    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    detokenize: bool = True
    """False leaves a completion's text empty."""

    # These take effect at intake.
    response_format: Mapping[str, Any] | None = None
    """OpenAI's field, such as `{"type": "json_object"}`. In a chat it applies after any reasoning."""

    thinking_token_budget: int | None = None
    """Reasoning is closed after this many tokens."""

    truncate_prompt_tokens: int | None = None
    """Keep only the last so many tokens of the prompt."""

    def __post_init__(self) -> None:
        for kind, ranges in ((Integral, _INTEGER_RANGES), (Real, _REAL_RANGES)):
            for name, (low, high) in ranges.items():
                if getattr(self, name) is not None or name not in _OPTIONAL:
                    object.__setattr__(self, name, _number(name, getattr(self, name), kind, low, high))
        for name in _SWITCHES:
            if not isinstance(getattr(self, name), bool):
                raise RequestError(f"{name} must be true or false, not {brief(getattr(self, name))}.", name)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError(
                f"min_tokens ({self.min_tokens}) is above max_tokens ({self.max_tokens}).", "min_tokens"
            )
        if not isinstance(self.grammar, str | None):
            raise RequestError(f"grammar must be a string, not {brief(self.grammar)}.", "grammar")
        if self.grammar is not None and self.min_tokens:
            # A finished grammar allows only end-of-sequence, which min_tokens forbids.
            raise RequestError(
                "min_tokens cannot be used with structured output. Leave it out.", "min_tokens"
            )
        if self.stop and not self.detokenize:
            raise RequestError("stop needs text, so detokenize must be true. Use stop_token_ids.", "stop")
        self._check_and_copy_collections()

    def _check_and_copy_collections(self) -> None:
        stops = (self.stop,) if isinstance(self.stop, str) else self.stop
        _check_collection("stop", stops, Sequence, MAX_STOPS)
        if not all(isinstance(stop, str) and 0 < len(stop) <= MAX_STOP_LENGTH for stop in stops):
            raise RequestError(f"Each stop must be a string of 1 to {MAX_STOP_LENGTH} characters.", "stop")
        stop_tokens = _token_ids("stop_token_ids", self.stop_token_ids, Sequence)
        biased = _token_ids("logit_bias", self.logit_bias, Mapping)
        biases = (
            _number("logit_bias", each, Real, -100, 100, "Each bias in ") for each in self.logit_bias.values()
        )
        # Copies, so that the caller cannot change what has been checked.
        object.__setattr__(self, "stop", tuple(stops))
        object.__setattr__(self, "stop_token_ids", stop_tokens)
        object.__setattr__(self, "logit_bias", dict(zip(biased, biases, strict=True)))

    @property
    def is_greedy(self) -> bool:
        # Below this temperature the scaled logits could overflow, and the outcome is the same.
        return self.temperature < 1e-5 or self.top_k == 1 or self.top_p == 0

    @property
    def has_penalties(self) -> bool:
        return (self.repetition_penalty, self.presence_penalty, self.frequency_penalty) != (1, 0, 0)

    def for_choice(self, index: int) -> "SamplingParams":
        """The parameters of one of the `n` choices. With a seed they repeat, but differ from each other."""
        # A large odd stride, so that choice 1 of seed 0 is not choice 0 of seed 1.
        seed = None if self.seed is None else (self.seed + index * 0xD1342543DE82EF95) % 2**64
        choice = copy(self)  # `replace` would check and copy a long logit_bias again for each choice.
        object.__setattr__(choice, "n", 1)
        object.__setattr__(choice, "seed", seed)
        return choice


def _number(name: str, value: Any, kind: Any, low: float, high: float, lead: str = "") -> Any:
    """As Python's own int or float: NumPy's would overflow in a seed's arithmetic, and cross to no rank."""
    # NaN fails both comparisons.
    if isinstance(value, bool) or not isinstance(value, kind) or not low <= value <= high:
        noun = "an integer" if kind is Integral else "a number"
        raise RequestError(f"{lead}{name} must be {noun} from {low} to {high}, not {brief(value)}.", name)
    # NumPy compares a bound in the value's own precision, so its 0.01 can be less than ours.
    return int(value) if kind is Integral else float(min(max(float(value), low), high))


def _token_ids(name: str, tokens: Any, kind: type) -> tuple[int, ...]:
    _check_collection(name, tokens, kind, MAX_LISTED_TOKENS)
    return tuple(_number(name, token, Integral, 0, _LARGEST_COUNT, "Each token id in ") for token in tokens)


def _check_collection(name: str, value: object, kind: type, most: int) -> None:
    if not isinstance(value, kind) or len(value) > most:  # type: ignore[arg-type]
        noun = "mapping" if kind is Mapping else "list"
        raise RequestError(f"{name} must be a {noun} of at most {most} entries, not {brief(value)}.", name)
