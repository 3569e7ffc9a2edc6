"""Turn the engine's tokens into answers. `LLM` and the HTTP server, streamed or not, all use this."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fmha_serve.core.errors import FmhaServeError
from fmha_serve.engine.detokenizer import StopScanner
from fmha_serve.engine.outputs import FinishReason, StepOutput, TokenLogprobs
from fmha_serve.engine.sampling_params import SamplingParams
from fmha_serve.engine.text import TextCodec


class GenerationError(FmhaServeError, RuntimeError):
    """The engine accepted a request and could not finish it."""


@dataclass(frozen=True)
class CompletionOutput:
    """A choice's answer, or a stretch of it."""

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    """Every generated token, also those of a stop, which `text` leaves out."""

    logprobs: list[TokenLogprobs] = field(default_factory=list)
    """One for each token, if they were asked for."""

    text_offsets: list[int] = field(default_factory=list)
    """How many characters had been decoded before each token."""

    finish_reason: str | None = None
    stop_reason: str | int | None = None
    """The stop string, or the one of `stop_token_ids`, that ended it."""

    @staticmethod
    def join(parts: Sequence["CompletionOutput"]) -> "CompletionOutput":
        return CompletionOutput(
            index=parts[-1].index,
            text="".join(part.text for part in parts),
            token_ids=[token for part in parts for token in part.token_ids],
            logprobs=[entry for part in parts for entry in part.logprobs],
            text_offsets=[offset for part in parts for offset in part.text_offsets],
            finish_reason=parts[-1].finish_reason,
            stop_reason=parts[-1].stop_reason,
        )


class Choice:
    """One sequence in the engine, and the text that it has made."""

    def __init__(
        self, index: int, prompt: list[int], params: SamplingParams, codec: TextCodec | None, is_reply: bool
    ) -> None:
        self.index = index
        self.prompt = prompt
        self.params = params
        self.num_tokens = 0
        self.num_cached_tokens = 0
        self._num_characters = 0
        self._stops = StopScanner(params.stop, include_stop=params.include_stop_str_in_output)
        self._detokenizer = None
        if codec is not None:
            self._detokenizer = codec.detokenizer(
                skip_special_tokens=params.skip_special_tokens, after=() if is_reply else prompt
            )

    def advance(self, step: StepOutput) -> CompletionOutput:
        """The next stretch. Once one has a finish reason the caller aborts the sequence, since the
        engine knows nothing of stop strings."""
        if step.finish_reason is FinishReason.ERROR:
            raise GenerationError(step.error)
        if self.num_tokens == 0:
            self.num_cached_tokens = step.num_cached_tokens
        text, offsets = "", []
        finish_reason: FinishReason | None = None
        stop_reason: str | int | None = None
        for count, token in enumerate(step.token_ids, start=1):
            finish_reason = step.finish_reason if count == len(step.token_ids) else None
            if finish_reason is FinishReason.STOP and token in self.params.stop_token_ids:
                stop_reason = token
            shows_stop = stop_reason is not None and self.params.include_stop_str_in_output
            offsets.append(self._num_characters)
            text += self._take(
                token, finish_reason is not FinishReason.STOP or shows_stop, bool(finish_reason)
            )
            if self._stops.found is not None:
                finish_reason, stop_reason = FinishReason.STOP, self._stops.found
                break
        return CompletionOutput(
            index=self.index,
            text=text,
            token_ids=list(step.token_ids[: len(offsets)]),
            logprobs=list((step.logprobs or ())[: len(offsets)]),
            text_offsets=offsets,
            finish_reason=finish_reason.value if finish_reason else None,
            stop_reason=stop_reason,
        )

    def _take(self, token: int, is_text: bool, is_last: bool) -> str:
        self.num_tokens += 1
        if self._detokenizer is None:
            return ""
        piece = self._detokenizer.push(token) if is_text else ""
        if is_last:
            piece += self._detokenizer.flush()
        self._num_characters += len(piece)
        text = self._stops.push(piece, may_stop=self.num_tokens >= self.params.min_tokens)
        return text + self._stops.flush() if is_last else text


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
    ) -> None:
        """A reply is a new message. Any other output continues the prompt's text."""
        self.prompt = prompt
        self.choices = [
            Choice(first_index + index, prompt, params.for_choice(index), codec, is_reply)
            for index in range(params.n)
        ]

    @property
    def usage(self) -> Usage:
        # The prompt counts once. Later choices reuse the first one's pages, which is no cache hit.
        return Usage(
            prompt_tokens=len(self.prompt),
            cached_tokens=min(choice.num_cached_tokens for choice in self.choices),
            completion_tokens=sum(choice.num_tokens for choice in self.choices),
        )
