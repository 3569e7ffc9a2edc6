"""Which requests an engine takes. A plain value with no torch in it, so the HTTP process has a copy."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fmha_serve.core.errors import RequestError
from fmha_serve.engine.sampling_params import SamplingParams


@dataclass(frozen=True)
class Admission:
    max_seq_len: int
    vocab_size: int

    def validate(self, prompt: Sequence[int], params: SamplingParams) -> None:
        """Raises `RequestError` if the engine would refuse this request."""
        self.checked_tokens(prompt, params)

    def checked_tokens(self, prompt: Sequence[int], params: SamplingParams) -> "array[int]":
        if not len(prompt):
            raise RequestError("The prompt is empty. It needs at least one token.", "prompt")
        if len(prompt) + max(params.min_tokens, 1) > self.max_seq_len:
            room = f"min_tokens ({params.min_tokens})" if params.min_tokens > 1 else "one more"
            raise RequestError(
                f"The prompt has {len(prompt)} tokens, and the maximum context length is {self.max_seq_len} "
                f"tokens, which leaves no room for {room}. Shorten the prompt.",
                "prompt",
            )
        for name in ("stop_token_ids", "logit_bias"):
            if max(getattr(params, name), default=0) >= self.vocab_size:
                raise self._outside_vocabulary(name)
        try:
            tokens = array("i", prompt)
        except (TypeError, OverflowError):
            raise self._outside_vocabulary("prompt") from None
        if np.frombuffer(tokens, np.uint32).max() >= self.vocab_size:  # unsigned, a negative id is huge
            raise self._outside_vocabulary("prompt")
        return tokens

    def _outside_vocabulary(self, name: str) -> RequestError:
        return RequestError(
            f"Each token id in {name} must be an integer from 0 to {self.vocab_size - 1}.", name
        )
