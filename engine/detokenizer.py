"""Turn tokens into text as they arrive, and find stop strings in that text."""

from collections.abc import Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

_CONTEXT_TOKENS = 4
"""No character has more bytes."""

_MAX_HELD_TOKENS = 16
"""A stream decodes all that it holds back again at each token, and a model can keep it waiting for ever."""

HALF_A_CHARACTER = "\N{REPLACEMENT CHARACTER}"


class Detokenizer:
    """The pieces that `push` and `flush` return add up to a one-shot decode of the same tokens."""

    def __init__(self, tokenizer: Tokenizer, *, skip_special_tokens: bool, after: Sequence[int] = ()) -> None:
        """`after` is the text being continued. Without it SentencePiece drops the first word's space."""
        self._tokenizer = tokenizer
        self._skip_special_tokens = skip_special_tokens
        self._held: list[int] = []
        self._num_sent = 0
        """Characters of the held tokens that have been given out already."""

        self._textless: set[int] = set()
        context = list(after[-_CONTEXT_TOKENS:])
        ending = self._decode(context)
        # A stream that starts inside a character would repeat the context once the character is whole, and
        # one that starts after no text would drop the space. Any letter stands for the text before.
        if ending.endswith(HALF_A_CHARACTER) or (not ending and len(after) > len(context)):
            context = tokenizer.encode("a", add_special_tokens=False).ids
        self._restart(context)

    def push(self, token_id: int) -> str:
        """The text that this token completes: nothing while a character is still missing bytes."""
        if token_id in self._textless:
            return ""
        try:
            piece: str | None = self._stream.step(self._tokenizer, token_id)
        except Exception:  # tokenizers raises no narrower type
            # One invalid byte makes a byte-fallback decoder disown the characters before it, which
            # have been sent already. They stand, and decoding goes on from here.
            self._restart([token_id])
            self._held.append(token_id)
            return self.flush()
        if piece is None:
            return self._hold(token_id)
        if self._held:
            piece = piece[self._num_sent :]
            self._held, self._num_sent = [], 0
        return piece

    def flush(self) -> str:
        """What is left when the tokens end in the middle of a character."""
        text = self._decode(self._held)[self._num_sent :]
        self._held, self._num_sent = [], 0
        return text

    def _hold(self, token_id: int) -> str:
        if not self._decode([token_id, token_id]):  # Twice, since SentencePiece drops a first space.
            self._textless.add(token_id)
            return ""
        self._held.append(token_id)
        if len(self._held) < _MAX_HELD_TOKENS:
            return ""
        last_tokens = self._held[-_CONTEXT_TOKENS:]
        text, ending = self.flush(), self._decode(last_tokens)
        self._restart(last_tokens)
        if not ending.endswith(HALF_A_CHARACTER):
            return text
        # Only the last character can still change. The new stream will give it with the rest of `ending`.
        self._held, self._num_sent = last_tokens, len(ending) - 1
        return text[:-1]

    def _restart(self, context: list[int]) -> None:
        self._stream = DecodeStream(ids=context, skip_special_tokens=self._skip_special_tokens)

    def _decode(self, token_ids: list[int]) -> str:
        text: str = self._tokenizer.decode(token_ids, skip_special_tokens=self._skip_special_tokens)
        return text


class StopScanner:
    """Passes text on up to the first stop string, holding back only what may yet become one."""

    def __init__(self, stops: Sequence[str], *, include_stop: bool = False) -> None:
        self._stops = stops
        self._first_letters = frozenset(stop[0] for stop in stops)
        self._include_stop = include_stop
        self._held = ""
        self.found: str | None = None

    def push(self, text: str, *, may_stop: bool = True) -> str:
        """The text that is now safe to send. Sets `found` when a stop string ends it."""
        if not self._held and self._first_letters.isdisjoint(text):
            return text
        text, self._held = self._held + text, ""
        matches = [(text.find(stop), len(stop), stop) for stop in self._stops if may_stop and stop in text]
        if matches:
            start, length, self.found = min(matches)
            return text[: start + length if self._include_stop else start]
        for start in range(len(text)):
            tail = text[start:]
            if any(len(tail) < len(stop) and stop.startswith(tail) for stop in self._stops):
                self._held = tail
                return text[:start]
        return text

    def flush(self) -> str:
        """A near miss, released because the text has ended."""
        held, self._held = self._held, ""
        return held
