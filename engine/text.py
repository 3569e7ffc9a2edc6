"""A model's tokenizer: prompts and conversations to token ids, and token ids back to text."""

import inspect
import logging
import os
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fmha_serve.config.settings import Settings
from fmha_serve.core.errors import ConfigError, RequestError
from fmha_serve.engine.detokenizer import HALF_A_CHARACTER, Detokenizer
from fmha_serve.models import hub

if TYPE_CHECKING:
    from tokenizers import Tokenizer
    from transformers import TokenizersBackend

logger = logging.getLogger(__name__)

Conversation = Sequence[Mapping[str, Any]]

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_BYTE_FALLBACK_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


class TextCodec:
    """Any thread may call it, and encoding releases the GIL."""

    def __init__(self, tokenizer: "TokenizersBackend") -> None:
        self._chat = tokenizer
        self._tokenizer: Tokenizer = tokenizer.backend_tokenizer
        # Some tokenizer.json files keep these from training, and would cut or pad a prompt in silence.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._letter = self._tokenizer.encode("a", add_special_tokens=False).ids
        self._letter_length = len(self._tokenizer.decode(self._letter, skip_special_tokens=False))

    def encode(self, text: str, *, add_special_tokens: bool, max_seq_len: int) -> list[int]:
        # Tokenising takes far more memory than the text does, so a hopeless prompt is not tokenised.
        if len(text) > max_seq_len and len(text) > max_seq_len * self._longest_token:
            raise RequestError(
                f"The prompt has {len(text)} characters, which cannot fit in the context of {max_seq_len} "
                "tokens. Shorten the prompt, or raise max_seq_len.",
                "prompt",
            )
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(
                f"The prompt is not valid Unicode: character {error.start} is a lone surrogate.", "prompt"
            ) from None
        [encoding] = self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def render_chat(
        self,
        messages: Conversation,
        *,
        add_generation_prompt: bool = True,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """The prompt for a conversation. transformers runs the template in Jinja's sandbox."""
        if not self._chat.chat_template:
            raise RequestError(
                "This model has no chat template. Start it with chat_template set, or send a plain prompt.",
                "messages",
            )
        # Such a name would reach transformers as an option, and could replace the template itself.
        if options := sorted(self._rendering_options.intersection(variables or ())):
            raise RequestError(
                f"chat_template_kwargs cannot set {options[0]!r}: it takes only the template's variables.",
                "chat_template_kwargs",
            )
        try:
            prompt = self._chat.apply_chat_template(
                [self._plain(message) for message in messages],
                add_generation_prompt=add_generation_prompt,
                tokenize=False,
                **(variables or {}),
            )
        except Exception as error:  # A template is a program, and may fail in any way.
            raise RequestError(f"The chat template refused these messages: {error}", "messages") from None
        return str(prompt)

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

    def _plain(self, message: Mapping[str, Any]) -> dict[str, Any]:
        """OpenAI's other spellings of a message, in the form that every template knows."""
        plain = dict(message)
        if isinstance(plain.get("content"), list):
            plain["content"] = "\n".join(part["text"] for part in plain["content"])
        if plain["role"] == "developer" and "developer" not in self._chat.get_chat_template():
            plain["role"] = "system"
        return plain

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self._tokenizer.get_vocab()))

    @cached_property
    def _byte_alphabet(self) -> dict[str, int]:
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        return {letter: byte for byte, letter in bytes_to_unicode().items()}  # type: ignore[no-untyped-call]

    @cached_property
    def _rendering_options(self) -> frozenset[str]:
        return frozenset(inspect.signature(self._chat.apply_chat_template).parameters)


def load_codec(settings: Settings) -> TextCodec | None:
    """None for a checkpoint that has no tokenizer, which then takes and gives only token ids."""
    name = settings.tokenizer or settings.model
    folder = hub.tokenizer_folder(name, None if settings.tokenizer else settings.revision)
    if not any((folder / file).is_file() for file in _VOCABULARY_FILES):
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
    return TextCodec(tokenizer)


def _read_chat_template(path_or_template: str) -> str:
    if "{{" in path_or_template or "{%" in path_or_template:
        return path_or_template
    try:
        return Path(os.path.expanduser(path_or_template)).read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"chat_template is neither a Jinja template nor a readable file: {error}"
        ) from error
