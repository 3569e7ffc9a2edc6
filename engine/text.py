"""A model's tokenizer: prompts and conversations to token ids, and token ids back to text."""

import copy
import json
import logging
import os
import re
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from jinja2 import TemplateSyntaxError
from tokenizers import Tokenizer

from fmha_serve.config.chat_formats import AUTO
from fmha_serve.config.settings import Settings
from fmha_serve.core.errors import ConfigError, RequestError
from fmha_serve.engine.chat.template import ChatTemplate
from fmha_serve.engine.detokenizer import HALF_A_CHARACTER, Detokenizer
from fmha_serve.models.checkpoint import hub

if TYPE_CHECKING:
    from transformers import TokenizersBackend

logger = logging.getLogger(__name__)

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_BYTE_FALLBACK_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")

_CHARACTERS_PER_TOKEN = 8
"""Twice what prose takes. A longer prompt is tokenised in growing parts, which may be enough to judge it."""

_EDGE_TOKENS = 256
"""More than a cut through a text can change."""

_ENDING_TOKENS = 16


class Spelling(NamedTuple):
    """How a token appears among logprobs."""

    text: str
    bytes: tuple[int, ...]


class TextCodec:
    """Any thread may call it, and encoding releases the GIL."""

    def __init__(
        self, tokenizer: "TokenizersBackend", tool_parser: str = AUTO, reasoning_parser: str = AUTO
    ) -> None:
        self.chat = ChatTemplate(tokenizer, tool_parser, reasoning_parser)
        self._tokenizer: Tokenizer = tokenizer.backend_tokenizer
        # Some tokenizer.json files keep these from training, and would cut or pad a prompt in silence.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._letter = self._tokenizer.encode("a", add_special_tokens=False).ids
        self._letter_length = len(self._tokenizer.decode(self._letter, skip_special_tokens=False))
        added = self._tokenizer.get_added_tokens_decoder()
        self.added_tokens: dict[str, int] = {token.content: token_id for token_id, token in added.items()}
        self.spellings = Spellings(self)
        markup = " ".join(self.chat.markers)
        self.showing_markers = self._showing(
            {token.content for token in added.values() if token.special and token.content in markup}
        )
        """This codec, except that it never skips the markers of reasoning and tool calls."""

    def encode(
        self, text: str, *, add_special_tokens: bool, max_seq_len: int, last: int | None = None
    ) -> list[int]:
        """With `last`, only that many tokens at the end are sure to be there."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(
                f"The prompt is not valid Unicode: character {error.start} is a lone surrogate.", "prompt"
            ) from None
        # Tokenising takes far more memory than the text does, so a hopeless prompt is not tokenised whole.
        is_cut = last is not None and last < max_seq_len
        enough = (last if last and is_cut else max_seq_len) + _EDGE_TOKENS
        length = enough * _CHARACTERS_PER_TOKEN
        while True:
            [encoding] = self._tokenizer.encode_batch_fast(
                [text[-length:]], add_special_tokens=add_special_tokens
            )
            if length >= len(text) or (is_cut and len(encoding) > enough):
                return list(encoding.ids)
            if len(encoding) > enough:
                raise RequestError(
                    f"The prompt has {len(text)} characters, which cannot fit in the context of "
                    f"{max_seq_len} tokens. Shorten the prompt, or raise max_seq_len.",
                    "prompt",
                )
            length *= 2

    def token_offsets(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """Where in the text each of its tokens starts."""
        [encoding] = self._tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)
        # Some tokenizers leave a token's space out of its span, so it starts where the one before ends.
        starts = (min(start, end) for (_, end), (start, _) in pairwise([(0, 0), *encoding.offsets]))
        return list(accumulate(starts, max))  # An added token has no place of its own.

    def offset_in(self, piece: str, token_id: int) -> int:
        """Where a token starts in the text that it releases, which may begin with a broken character."""
        own = self.spellings[token_id].text
        return len(piece) - len(own) if piece.endswith(own) else 0

    def ending_of(self, token_ids: Sequence[int]) -> str:
        """The last few words of a prompt, with special tokens and without trailing blanks."""
        ending: str = self._tokenizer.decode(token_ids[-_ENDING_TOKENS:], skip_special_tokens=False)
        return ending.rstrip()

    def to_json(self) -> str:
        return str(self._tokenizer.to_str())

    def detokenizer(self, *, skip_special_tokens: bool, after: Sequence[int] = ()) -> Detokenizer:
        return Detokenizer(self._tokenizer, skip_special_tokens=skip_special_tokens, after=after)

    def token_bytes(self, token_id: int) -> bytes:
        """What one token stands for, even if that is only part of a character."""
        # After a letter, so that a SentencePiece token keeps its leading space.
        text: str = self._tokenizer.decode([*self._letter, token_id], skip_special_tokens=False)
        if HALF_A_CHARACTER in text:
            piece = self._tokenizer.id_to_token(token_id) or ""
            if match := _BYTE_FALLBACK_TOKEN.fullmatch(piece):
                return bytes.fromhex(match[1])
            if all(letter in self._byte_alphabet for letter in piece):
                return bytes(self._byte_alphabet[letter] for letter in piece)
        return text[self._letter_length :].encode()

    def _showing(self, special_tokens: set[str]) -> "TextCodec":
        if not special_tokens:
            return self
        description = json.loads(self.to_json())
        for token in description["added_tokens"]:
            token["special"] &= token["content"] not in special_tokens
        twin = copy.copy(self)
        twin._tokenizer = Tokenizer.from_str(json.dumps(description))
        return twin

    @cached_property
    def _byte_alphabet(self) -> dict[str, int]:
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        return {letter: byte for byte, letter in bytes_to_unicode().items()}  # type: ignore[no-untyped-call]


class Spellings(dict[int, Spelling]):
    """By token id. Each is worked out once, since a reply with logprobs needs up to 21 for every token."""

    def __init__(self, codec: TextCodec | None) -> None:
        self._codec = codec

    def __missing__(self, token_id: int) -> Spelling:
        raw = self._codec.token_bytes(token_id) if self._codec else b""
        try:
            text = raw.decode() or f"token_id:{token_id}"
        except UnicodeDecodeError:
            text = "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)
        return self.setdefault(token_id, Spelling(text, tuple(raw)))


def tokenizer_folder(settings: Settings) -> Path:
    return hub.tokenizer_folder(
        settings.tokenizer or settings.model, None if settings.tokenizer else settings.revision
    )


def has_vocabulary(folder: Path) -> bool:
    return any((folder / file).is_file() for file in _VOCABULARY_FILES)


def load_codec(settings: Settings) -> TextCodec | None:
    """None for a checkpoint that has no tokenizer, which then takes and gives only token ids."""
    name = settings.tokenizer or settings.model
    folder = tokenizer_folder(settings)
    if not has_vocabulary(folder):
        if settings.tokenizer:
            raise ConfigError(f"{name} has none of {', '.join(_VOCABULARY_FILES)}. Check --tokenizer.")
        logger.warning(
            "%s has no tokenizer, so it takes and gives only token ids. --tokenizer names one.", name
        )
        return None

    # Imported late: it takes seconds, which a start that fails earlier should not wait for.
    from transformers import AutoTokenizer, TokenizersBackend

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # tokenizers raises no narrower type for a damaged file
        raise ConfigError(f"Cannot load the tokenizer of {name}: {error}") from error
    if not isinstance(tokenizer, TokenizersBackend):
        raise ConfigError(
            f"The tokenizer of {name} has no tokenizer.json form. Name another with --tokenizer."
        )
    if settings.chat_template:
        tokenizer.chat_template = _read_chat_template(settings.chat_template)
        _check_chat_template(tokenizer)
    return TextCodec(tokenizer, settings.tool_parser, settings.reasoning_parser)


def _read_chat_template(path_or_template: str) -> str:
    if "{{" in path_or_template or "{%" in path_or_template:
        return path_or_template
    try:
        return Path(os.path.expanduser(path_or_template)).read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"chat_template is neither a Jinja template nor a readable file: {error}"
        ) from error


def _check_chat_template(tokenizer: "TokenizersBackend") -> None:
    try:
        tokenizer.apply_chat_template([{"role": "user", "content": ""}], tokenize=False)
    except TemplateSyntaxError as error:
        raise ConfigError(
            f"chat_template is not valid Jinja, at line {error.lineno}: {error.message}"
        ) from error
    except Exception:
        logger.debug("chat_template refuses a lone message, as it may.", exc_info=True)
