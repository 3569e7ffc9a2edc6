"""The bodies of OpenAI's replies. A plain reply is built from the same parts as a stream, joined."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from fmha_serve.engine.generation import Choice, CompletionOutput, Generation, Usage
from fmha_serve.engine.text import TextCodec

Json = dict[str, Any]

_LOWEST_LOGPROB = -9999.0
"""OpenAI's stand-in for minus infinity, which JSON lacks."""


@dataclass(frozen=True)
class Reply(ABC):
    model: str
    generations: Sequence[Generation]
    codec: TextCodec | None
    serial: str = field(default_factory=lambda: uuid.uuid4().hex)
    created: int = field(default_factory=lambda: int(time.time()))

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    @property
    def choices(self) -> list[Choice]:
        return [choice for generation in self.generations for choice in generation.choices]

    def whole(self, outputs: Sequence[CompletionOutput]) -> Json:
        choices = [self._choice(output, is_chunk=False) for output in outputs]
        return self._envelope(self.whole_object, choices) | {"usage": self.usage()}

    def chunk(self, parts: Sequence[CompletionOutput]) -> Json:
        return self._envelope(self.chunk_object, [self._choice(part, is_chunk=True) for part in parts])

    def opening_chunks(self) -> list[Json]:
        return []

    def usage(self) -> Json:
        total = Usage(*map(sum, zip(*(generation.usage for generation in self.generations), strict=True)))
        return {
            "prompt_tokens": total.prompt_tokens,
            "completion_tokens": total.completion_tokens,
            "total_tokens": total.prompt_tokens + total.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": total.cached_tokens},
        }

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        identity = {"id": f"{self.id_prefix}-{self.serial}", "object": kind, "created": self.created}
        return identity | {"model": self.model, "choices": choices}

    def _choice(self, output: CompletionOutput, *, is_chunk: bool) -> Json:
        return {
            "index": output.index,
            **self._content(output, is_chunk=is_chunk),
            "logprobs": self._logprobs(output) if output.logprobs else None,
            "finish_reason": output.finish_reason,
            "stop_reason": output.stop_reason,
        }

    def _token(self, token_id: int, logprob: float) -> Json:
        raw = self.codec.token_bytes(token_id) if self.codec else b""
        try:
            text = raw.decode() or f"token_id:{token_id}"
        except UnicodeDecodeError:
            text = "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)
        return {"token": text, "logprob": max(_LOWEST_LOGPROB, logprob), "bytes": list(raw)}

    def _tokens(self, output: CompletionOutput) -> list[Json]:
        return [
            self._token(token_id, entry.logprob) | {"top_logprobs": [self._token(*top) for top in entry.top]}
            for token_id, entry in zip(output.token_ids, output.logprobs, strict=True)
        ]

    @abstractmethod
    def _content(self, output: CompletionOutput, *, is_chunk: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, output: CompletionOutput) -> Json: ...


class CompletionReply(Reply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def _content(self, output: CompletionOutput, *, is_chunk: bool) -> Json:
        return {"text": output.text, "token_ids": output.token_ids}

    def _logprobs(self, output: CompletionOutput) -> Json:
        tokens = self._tokens(output)
        return {
            "tokens": [token["token"] for token in tokens],
            "token_logprobs": [token["logprob"] for token in tokens],
            # This older format lists the chosen token too.
            "top_logprobs": [
                {top["token"]: top["logprob"] for top in (*token["top_logprobs"], token)} for token in tokens
            ],
            "text_offset": output.text_offsets,
        }


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def opening_chunks(self) -> list[Json]:
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [
            self._envelope(self.chunk_object, [{"index": choice.index} | opening]) for choice in self.choices
        ]

    def _content(self, output: CompletionOutput, *, is_chunk: bool) -> Json:
        if is_chunk:
            return {"delta": {"content": output.text}}
        return {"message": {"role": "assistant", "content": output.text}}

    def _logprobs(self, output: CompletionOutput) -> Json:
        return {"content": self._tokens(output)}
