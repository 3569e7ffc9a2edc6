"""The bodies of OpenAI's replies. A plain reply is built from the same parts as a stream, in one piece.

`chunk` runs once for every streamed token, so its usual path is a few dict literals.
"""

import secrets
import string
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from fmha_serve.config.chat_formats import SectionFormat
from fmha_serve.engine.chat.harmony import HarmonyParser
from fmha_serve.engine.chat.reply_grammar import ReplyLayout
from fmha_serve.engine.chat.reply_parser import CallPart, ReplyParser
from fmha_serve.engine.chat.sections import SectionParser
from fmha_serve.engine.chat.template import CALL_ID_LENGTH
from fmha_serve.engine.generation import CompletionOutput, Generation, Usage
from fmha_serve.engine.intake import ChatGeneration
from fmha_serve.engine.outputs import TokenLogprobs
from fmha_serve.engine.text import Spellings

Json = dict[str, Any]

_LOWEST = -9999.0
"""OpenAI's stand-in for a logprob of minus infinity, which JSON lacks."""


class Reply(ABC):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(
        self, model: str, generations: Sequence[Generation], spellings: Spellings, *, usage_in_chunks: bool
    ) -> None:
        self.choices = [choice for generation in generations for choice in generation.choices]
        self._generations = generations
        self._spellings = spellings
        self._usage_in_chunks = usage_in_chunks
        self._chunk: Json = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_object,
            "created": int(time.time()),
            "model": model,
        }

    def whole(self, outputs: Sequence[CompletionOutput]) -> Json:
        choices = [self._choice(output, False) for output in outputs]
        return {**self._chunk, "object": self.whole_object, "choices": choices, "usage": self.usage()}

    def chunk(self, parts: Sequence[CompletionOutput]) -> Json:
        """Of one part, or of none."""
        chunk = self._chunk.copy()
        chunk["choices"] = [self._choice(parts[0], True)] if parts else []
        if self._usage_in_chunks and parts:
            choice = self.choices[parts[0].index]
            chunk["usage"] = self._usage(
                Usage(len(choice.prompt), choice.num_cached_tokens, choice.num_tokens)
            )
        return chunk

    def opening_chunks(self) -> list[Json]:
        return []

    def usage(self) -> Json:
        return self._usage(Usage(*map(sum, zip(*(each.usage for each in self._generations), strict=True))))

    def _usage(self, usage: Usage) -> Json:
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }

    @abstractmethod
    def _choice(self, output: CompletionOutput, is_chunk: bool) -> Json: ...


def _ending(output: CompletionOutput) -> Json:
    return {
        "finish_reason": output.finish_reason,
        "stop_reason": output.stop_reason,
        "avg_decoded_tokens_per_iter": output.tokens_per_step,
    }


@dataclass(frozen=True)
class Echo:
    """A prompt, as a completion repeats it."""

    text: str
    offsets: Sequence[int]
    """Of its tokens in the text, if logprobs were asked for."""


class CompletionReply(Reply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(
        self,
        model: str,
        generations: Sequence[Generation],
        spellings: Spellings,
        *,
        usage_in_chunks: bool,
        echoes: Sequence[Echo] = (),
        is_echo_only: bool = False,
    ) -> None:
        """`echoes` has one for each generation. `is_echo_only` drops the engine's one token."""
        super().__init__(model, generations, spellings, usage_in_chunks=usage_in_chunks)
        self._echoes = [echo for echo, each in zip(echoes, generations, strict=False) for _ in each.choices]
        self._has_echoed: set[int] = set()
        self._is_echo_only = is_echo_only

    def _choice(self, output: CompletionOutput, is_chunk: bool) -> Json:
        if self._is_echo_only:
            output = CompletionOutput(
                output.index, prompt_logprobs=output.prompt_logprobs, finish_reason="length"
            )
        choice: Json = {
            "index": output.index,
            "text": output.text,
            "token_ids": output.token_ids,
            "logprobs": None,
            "finish_reason": None,
        }
        if output.logprobs:
            choice["logprobs"] = self._logprobs(output.token_ids, output.logprobs, output.text_offsets)
        if self._echoes:
            self._add_echo(choice, output)
        if output.finish_reason:
            choice |= _ending(output)
        return choice

    def _usage(self, usage: Usage) -> Json:
        return super()._usage(usage._replace(completion_tokens=0) if self._is_echo_only else usage)

    def _add_echo(self, choice: Json, output: CompletionOutput) -> None:
        echo, logprobs = self._echoes[output.index], choice["logprobs"]
        if logprobs:
            logprobs["text_offset"] = [len(echo.text) + offset for offset in output.text_offsets]
        if output.index in self._has_echoed:
            return
        self._has_echoed.add(output.index)
        choice["text"] = echo.text + output.text
        if echo.offsets:
            first, *others = self.choices[output.index].prompt
            scored = self._logprobs(others, output.prompt_logprobs, echo.offsets[1:])
            unscored = {"tokens": self._spellings[first].text, "text_offset": echo.offsets[0]}
            choice["logprobs"] = {
                name: [unscored.get(name), *values, *(logprobs[name] if logprobs else ())]
                for name, values in scored.items()
            }

    def _logprobs(
        self, token_ids: Sequence[int], entries: Sequence[TokenLogprobs], offsets: Sequence[int]
    ) -> Json:
        spellings = self._spellings
        tokens = [spellings[token_id][0] for token_id in token_ids]
        own = [entry[0] if entry[0] > _LOWEST else _LOWEST for entry in entries]
        tops = []
        for token, logprob, entry in zip(tokens, own, entries, strict=True):
            top = {
                spellings[token_id][0]: value if value > _LOWEST else _LOWEST for token_id, value in entry[1]
            }
            top[token] = logprob  # This older format lists the chosen token too.
            tops.append(top)
        return {"tokens": tokens, "token_logprobs": own, "top_logprobs": tops, "text_offset": offsets}


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(
        self,
        model: str,
        generation: ChatGeneration,
        spellings: Spellings,
        *,
        usage_in_chunks: bool,
        echo: str = "",
    ) -> None:
        super().__init__(model, [generation], spellings, usage_in_chunks=usage_in_chunks)
        layout = generation.layout
        self._echo = echo
        self._may_call = layout.tools is not None
        self._parsers = [parser_for(layout) for _ in self.choices] if layout.reasoning or layout.tools else []

    def opening_chunks(self) -> list[Json]:
        delta = {"role": "assistant", "content": self._echo or (None if self._may_call else "")}
        opening = {"delta": delta, "logprobs": None, "finish_reason": None}
        return [{**self._chunk, "choices": [{"index": choice.index, **opening}]} for choice in self.choices]

    def _choice(self, output: CompletionOutput, is_chunk: bool) -> Json:
        message: Json = self._parsed(output) if self._parsers else {"content": output.text}
        if not is_chunk:
            content = self._echo + (message["content"] or "") if self._echo else message["content"]
            message = {"role": "assistant", **message, "content": content}
            for call in message.get("tool_calls", ()):
                del call["index"]
        choice: Json = {
            "index": output.index,
            "delta" if is_chunk else "message": message,
            "logprobs": {"content": self._logprobs(output)} if output.logprobs else None,
            "finish_reason": None,
        }
        if output.finish_reason:
            choice |= _ending(output)
            if (
                output.finish_reason == "stop"
                and self._parsers
                and self._parsers[output.index].has_whole_calls
            ):
                choice["finish_reason"] = "tool_calls"
        return choice

    def _parsed(self, output: CompletionOutput) -> Json:
        parser, is_last = self._parsers[output.index], output.finish_reason is not None
        part = parser.push(output.text, is_last=is_last)
        message: Json = {"content": part.content}
        # A message of nothing but calls has null for content, also once a client has joined its parts.
        if self._may_call and not part.content and (parser.num_calls or not is_last):
            message["content"] = None
        if part.reasoning:
            message["reasoning_content"] = part.reasoning
        if part.calls:
            message["tool_calls"] = [_call(each) for each in part.calls]
        return message

    def _logprobs(self, output: CompletionOutput) -> list[Json]:
        spellings = self._spellings
        entries = []
        for token_id, (logprob, top) in zip(output.token_ids, output.logprobs, strict=True):
            own, *others = [
                {
                    "token": (spelling := spellings[each])[0],
                    "logprob": value if value > _LOWEST else _LOWEST,
                    "bytes": spelling[1],
                }
                for each, value in ((token_id, logprob), *top)
            ]
            entries.append({**own, "top_logprobs": others})
        return entries


def parser_for(layout: ReplyLayout) -> ReplyParser | SectionParser | HarmonyParser:
    if layout.is_harmony:
        return HarmonyParser(layout)
    has_trailers = layout.reasoning and layout.reasoning.trailers
    if has_trailers or isinstance(layout.tool_format, SectionFormat):
        return SectionParser(layout)
    return ReplyParser(layout)


def _call(part: CallPart) -> Json:
    if part.name is None:
        return {"index": part.index, "function": {"arguments": part.arguments}}
    call_id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(CALL_ID_LENGTH))
    function = {"name": part.name, "arguments": part.arguments}
    return {"index": part.index, "id": call_id, "type": "function", "function": function}
