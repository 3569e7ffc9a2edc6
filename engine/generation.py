"""Turn the engine's tokens into answers. `LLM` and the HTTP server, streamed or not, all use this."""

import time
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from fmha_serve.core.errors import FmhaServeError
from fmha_serve.engine.detokenizer import StopScanner
from fmha_serve.engine.outputs import FinishReason, StepOutput, TokenLogprobs
from fmha_serve.engine.sampling_params import SamplingParams
from fmha_serve.engine.text import TextCodec


class GenerationError(FmhaServeError, RuntimeError):
    """The engine accepted a request and could not finish it."""


# Not frozen: a stream makes one for each token, and a frozen one takes several times as long to make.
@dataclass(slots=True)
class CompletionOutput:
    """A choice's answer, or a stretch of it."""

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    """Every generated token, also those of a stop, which `text` leaves out."""

    logprobs: list[TokenLogprobs] = field(default_factory=list)
    """One for each token, if they were asked for."""

    text_offsets: list[int] = field(default_factory=list)
    """Where in the text each token starts, if logprobs were asked for."""

    finish_reason: str | None = None
    stop_reason: str | int | None = None
    """The stop string, or the one of `stop_token_ids`, that ended it."""

    prompt_logprobs: Sequence[TokenLogprobs] = ()
    """In the first stretch, if they were asked for: one for each prompt token but the first."""

    tokens_per_step: float | None = None
    """In the last stretch: the tokens gained in each step after the first. Speculation raises it above 1."""


class Choice:
    """One sequence in the engine, and the text that it has made. Times are `time.perf_counter`'s."""

    def __init__(
        self,
        index: int,
        prompt: Sequence[int],
        params: SamplingParams,
        codec: TextCodec | None,
        is_reply: bool,
        end_tokens: Sequence[int] = (),
    ) -> None:
        self.index = index
        self.prompt = prompt
        self._end_tokens = end_tokens
        self.params = params
        self.prompt_logprobs: Sequence[TokenLogprobs] = ()
        self.num_tokens = self.num_cached_tokens = self.num_steps = 0
        self.finish_reason: str | None = None
        self.admitted_s = self.first_token_s = self.last_token_s = time.perf_counter()
        self._untaken = CompletionOutput(index)
        self._pieces: list[str] = []
        self._num_characters = 0
        self._wants_offsets = params.logprobs is not None or params.prompt_logprobs is not None
        self._is_plain = not (params.stop or self._wants_offsets)
        self._stops = StopScanner(params.stop, include_stop=params.include_stop_str_in_output)
        self._codec = codec
        self._detokenizer = None
        if codec is not None:
            self._detokenizer = codec.detokenizer(
                skip_special_tokens=params.skip_special_tokens, after=() if is_reply else prompt
            )

    @property
    def num_untaken(self) -> int:
        return len(self._untaken.token_ids)

    def advance(self, step: StepOutput, now_s: float) -> None:
        """Takes a step in. Once there is a finish reason the caller aborts the sequence, since the
        engine knows nothing of stop strings."""
        if not self.num_steps:
            self.first_token_s = now_s
            self.num_cached_tokens = step.num_cached_tokens
            self.prompt_logprobs = self._untaken.prompt_logprobs = step.prompt_logprobs or ()
        self.num_steps += 1
        if self._is_plain and step.finish_reason is None:
            # Nearly every token comes this way, and in `LLM` on the engine's own thread.
            self._untaken.token_ids += step.token_ids
            self.num_tokens += len(step.token_ids)
            if self._detokenizer is not None:
                for token in step.token_ids:
                    self._pieces.append(self._detokenizer.push(token))
            return
        if step.finish_reason is FinishReason.ERROR:
            raise GenerationError(step.error)
        self._advance_token_by_token(step)
        if self.finish_reason is not None:
            self.last_token_s = now_s
            self._untaken.finish_reason = self.finish_reason
            self._untaken.tokens_per_step = max((self.num_tokens - 1) / max(self.num_steps - 1, 1), 1.0)

    def take(self) -> CompletionOutput:
        """All that it has made since the last call."""
        part, self._untaken = self._untaken, CompletionOutput(self.index, "", [], [], [])
        part.text = "".join(self._pieces)
        self._pieces.clear()
        return part

    def _advance_token_by_token(self, step: StepOutput) -> None:
        part = self._untaken
        for place, token in enumerate(step.token_ids):
            part.token_ids.append(token)
            self.num_tokens += 1
            if step.logprobs:
                part.logprobs.append(step.logprobs[place])
            if self._wants_offsets:
                part.text_offsets.append(self._num_characters)
            is_text = True
            if step.finish_reason is not None and place == len(step.token_ids) - 1:
                self.finish_reason = step.finish_reason.value
                if step.finish_reason is FinishReason.STOP:
                    is_asked = token in self.params.stop_token_ids and token not in self._end_tokens
                    part.stop_reason = token if is_asked else None
                    is_text = part.stop_reason is not None and self.params.include_stop_str_in_output
            self._decode(token, is_text)
            if self._stops.found is not None:
                self.finish_reason, part.stop_reason = FinishReason.STOP.value, self._stops.found
                return

    def _decode(self, token: int, is_text: bool) -> None:
        if self._codec is None or self._detokenizer is None:
            return
        is_last = self.finish_reason is not None
        piece = self._detokenizer.push(token) if is_text else ""
        if self._wants_offsets:
            self._untaken.text_offsets[-1] += self._codec.offset_in(piece, token)
        if is_last:
            piece += self._detokenizer.flush()
        self._num_characters += len(piece)
        self._pieces.append(self._stops.push(piece, may_stop=self.num_tokens >= self.params.min_tokens))
        if is_last:
            self._pieces.append(self._stops.flush())


class Usage(NamedTuple):
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int


class Generation:
    """One prompt and its `n` choices."""

    def __init__(
        self,
        prompt: list[int],
        params: SamplingParams,
        codec: TextCodec | None,
        *,
        is_reply: bool = False,
        first_index: int = 0,
        end_tokens: Sequence[int] = (),
    ) -> None:
        """A reply is a new message. Any other output continues the prompt's text.

        `end_tokens` end it as the model's end-of-sequence tokens do.
        """
        self.prompt = prompt
        if end_tokens := [token for token in end_tokens if token not in params.stop_token_ids]:
            params = replace(params, stop_token_ids=(*params.stop_token_ids, *end_tokens))
        packed = array("i", prompt)  # which the engine and the link copy in one go
        self.choices = [
            Choice(first_index + index, packed, params.for_choice(index), codec, is_reply, end_tokens)
            for index in range(params.n)
        ]

    @property
    def prompt_logprobs(self) -> Sequence[TokenLogprobs]:
        """If they were asked for, once any choice has output: one for each prompt token but the first."""
        return next((choice.prompt_logprobs for choice in self.choices if choice.prompt_logprobs), ())

    @property
    def usage(self) -> Usage:
        # The prompt counts once. Later choices reuse the first one's pages, which is no cache hit.
        return Usage(
            prompt_tokens=len(self.prompt),
            cached_tokens=min(choice.num_cached_tokens for choice in self.choices),
            completion_tokens=sum(choice.num_tokens for choice in self.choices),
        )
