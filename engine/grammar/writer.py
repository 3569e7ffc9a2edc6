"""Lark expressions for text with markers, which may hold a tokenizer's added tokens."""

import json
import re
from collections.abc import Mapping

from fmha_serve.core.errors import RequestError

ANY_TEXT = "/(?s:.*)/"


class GrammarWriter:
    """Its methods give expressions, and collect in `rules` the definitions that those name."""

    def __init__(self, added_tokens: Mapping[str, int]) -> None:
        self._added_tokens = added_tokens
        self.rules: list[str] = []

    def define(self, stem: str, expression: str, options: str = "") -> str:
        name = f"{stem}_{len(self.rules)}"
        self.rules.append(f"{name}{options}: {expression}")
        return name

    def marker(self, text: str) -> str:
        return " ".join(
            f"<[{piece}]>" if isinstance(piece, int) else json.dumps(piece) for piece in self._pieces(text)
        )

    def starts_with_token(self, marker: str) -> bool:
        return isinstance(self._pieces(marker)[0], int)

    def text_without(self, marker: str) -> str:
        if self.starts_with_token(marker):
            # Text never holds the token itself. To forbid its spelling too would make masks ten times dearer.
            return ANY_TEXT
        return self.define("TEXT", f"{ANY_TEXT} & ~({ANY_TEXT} {json.dumps(marker)} {ANY_TEXT})")

    def text_through(self, marker: str) -> str:
        if self.starts_with_token(marker):
            return f"{ANY_TEXT} {self.marker(marker)}"
        return self.define("through", f"{ANY_TEXT} {json.dumps(marker)}", "[lazy]")

    def tokens_through(self, marker: str, most: int) -> str:
        self.first_token(marker)
        # End-of-sequence is among the added tokens, and must not cut the reply short here.
        ordinary = f"<[^{','.join(map(str, sorted(self._added_tokens.values())))}]>"
        return (f"{ordinary}{{0,{most}}} " if most else "") + self.marker(marker)

    def first_token(self, marker: str) -> int:
        if not isinstance(first := self._pieces(marker)[0], int):
            raise RequestError(
                f"thinking_token_budget needs a model in which {marker} is one token. Leave it out.",
                "thinking_token_budget",
            )
        return first

    def _pieces(self, text: str) -> list[int | str]:
        """The ids of its added tokens, and the text between them."""
        found = [token for token in self._added_tokens if token in text and token.strip()]
        pattern = "|".join(map(re.escape, sorted(found, key=len, reverse=True)))
        pieces = re.split(f"({pattern})", text) if found else [text]
        return [self._added_tokens[piece] if piece in found else piece for piece in pieces if piece]
