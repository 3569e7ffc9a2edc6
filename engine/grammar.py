"""Keeps a request's tokens within its grammar. llguidance works out the masks on the host."""

from collections.abc import Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from llguidance import LLExecutor, LLMatcher, LLTokenizer
from llguidance.numpy import fill_next_token_bitmask_par

from fmha_serve.config.settings import Settings
from fmha_serve.engine.text import load_codec


class Guide:
    """Where one sequence stands in its grammar."""

    def __init__(self, compiled: Future[LLMatcher], executor: LLExecutor) -> None:
        self._compiled = compiled
        self.executor = executor

    @property
    def is_ready(self) -> bool:
        return self._compiled.done()

    @property
    def matcher(self) -> LLMatcher:
        return self._compiled.result()

    @property
    def error(self) -> str | None:
        if not self.is_ready:
            return None
        return str(self._compiled.exception() or self.matcher.get_error()) or None

    def accept(self, token: int) -> None:
        if not self.matcher.is_stopped():
            self.matcher.consume_token(token)


class Grammars:
    def __init__(self, settings: Settings, vocab_size: int, eos_ids: Collection[int]) -> None:
        self._compilers = ThreadPoolExecutor(2, "grammar")
        self._executor = LLExecutor(4)
        self._tokenizer = self._compilers.submit(_load, settings, vocab_size, eos_ids)

    def start(self, grammar: str) -> Guide:
        compiled = self._compilers.submit(lambda: LLMatcher(self._tokenizer.result(), grammar, log_level=0))
        return Guide(compiled, self._executor)

    def warm_up(self, logits: torch.Tensor) -> None:
        """Waits for the tokenizer, and builds the kernel for logits of this kind, which it overwrites."""
        guide = self.start("start: /.*/")
        if guide._compiled.exception() is None:
            mask_logits(logits, [(0, guide, ())])


def _load(settings: Settings, vocab_size: int, eos_ids: Collection[int]) -> LLTokenizer:
    codec = load_codec(settings)
    assert codec is not None
    return LLTokenizer(codec._tokenizer.to_str(), vocab_size, sorted(eos_ids))


def mask_logits(logits: torch.Tensor, rows: Sequence[tuple[int, Guide, Sequence[int]]]) -> None:
    masks = np.full((len(rows), (logits.shape[1] + 31) // 32), -1, np.int32)
    matchers = []
    for index, (_, guide, drafts) in enumerate(rows):
        matcher = guide.matcher.deep_copy() if drafts else guide.matcher
        matcher.try_consume_tokens(list(drafts))
        matchers.append((matcher, index))
    fill_next_token_bitmask_par(rows[0][1].executor, matchers, masks)
    allowed = np.unpackbits(masks.view(np.uint8), axis=1, count=logits.shape[1], bitorder="little")
    for (row, _, _), each in zip(rows, allowed, strict=True):
        logits[row].masked_fill_(torch.from_numpy(each == 0).to(logits.device), -torch.inf)
