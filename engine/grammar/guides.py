"""Keeps a request's tokens within its grammar.

llguidance works out the masks on the host, on several cores and straight into pinned memory. One copy
and one kernel then apply them. Compiling happens on other threads, which release the GIL.
"""

import os
from collections import OrderedDict
from collections.abc import Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from weakref import WeakSet

import msgspec
import numpy as np
import torch
from llguidance import LLExecutor, LLMatcher, LLTokenizer
from llguidance.numpy import fill_next_token_bitmask_par, fill_next_token_bitmask_par_with_draft_tokens
from numpy.typing import NDArray

from fmha_serve.config.settings import Settings
from fmha_serve.core.errors import ConfigError
from fmha_serve.engine.grammar.rules import GRAMMAR_FAILED, LIMITS, MAX_GRAMMAR_LENGTH, on_deep_stack, summary
from fmha_serve.engine.text import has_vocabulary, load_codec, tokenizer_folder

MAX_CACHED_GRAMMARS = 128
MAX_CACHED_LENGTH = 4 * MAX_GRAMMAR_LENGTH

GUIDES_PER_COMPILATION = 4
MAX_COMPILATIONS = 16
"""Of one grammar. Copies of a matcher share its lexer and take turns at it, so only matchers that were
compiled apart can work on several cores."""

_MASK_THREADS = 8
_COMPILER_THREADS = 4

# llguidance allows all tokens of a slice at once, with no walk through them, where the grammar takes any
# of them. Its own slices have two lengths. With more, a mask near a string's maxLength costs half as much.
_IN_STRING = r'[^"\\\x00-\x1F\x7F]'
_SLICES = [r"[ \n\r\t]+", *(f"{_IN_STRING}{{1,{n}}}" for n in (3, 5, 7, 10, 14, 30)), f"{_IN_STRING}+"]


@dataclass(frozen=True)
class _MaskMaker:
    executor: LLExecutor
    only_eos: NDArray[np.int32]


@dataclass(eq=False)
class _Compilation:
    matcher: Future[LLMatcher]
    guides: "WeakSet[Guide]" = field(default_factory=WeakSet)
    is_spoiled: bool = False
    """A guide has failed, perhaps by filling the lexer, which would fail every later one too."""


class Guide:
    """Where one sequence stands in its grammar. It belongs to the engine's thread."""

    def __init__(self, compilation: _Compilation, maker: _MaskMaker) -> None:
        self._compilation = compilation
        self._compiled = compilation.matcher
        self._maker = maker
        self._matcher: LLMatcher | None = None
        compilation.guides.add(self)

    @property
    def is_ready(self) -> bool:
        return self._matcher is not None or self._compiled.done()

    @property
    def error(self) -> str | None:
        """Why the grammar cannot be followed. Such a guide allows only end-of-sequence."""
        if self._matcher is None:
            if not self._compiled.done():
                return None
            if failure := self._compiled.exception():
                return f"{GRAMMAR_FAILED}{failure}"
        if not self.matcher.is_error():
            return None
        self._compilation.is_spoiled = True
        return GRAMMAR_FAILED + summary(self.matcher.get_error())

    @property
    def matcher(self) -> LLMatcher:
        if self._matcher is None:
            self._matcher = self._compiled.result().deep_copy()
        return self._matcher


GuidedRow = tuple[int, Guide, Sequence[int]]
"""A row of logits, its ready guide, and the drafted tokens that are assumed to come first."""


class Grammars:
    def __init__(self, settings: Settings, vocab_size: int, eos_ids: Collection[int]) -> None:
        self._compilers = ThreadPoolExecutor(_COMPILER_THREADS, "grammar")
        self._tokenizer = self._compilers.submit(_load_tokenizer, settings, vocab_size, eos_ids)
        self._compiled: OrderedDict[str, list[_Compilation]] = OrderedDict()
        allowed = np.isin(np.arange(-(-vocab_size // 32) * 32), list(eos_ids))
        self._maker = _MaskMaker(
            LLExecutor(min(_MASK_THREADS, os.cpu_count() or 1)),
            np.packbits(allowed, bitorder="little").view(np.int32),
        )

    def start(self, grammar: str) -> Guide:
        """Never waits. A grammar is compiled again only while many requests use it at once."""
        usable = [each for each in self._compiled.pop(grammar, ()) if not each.is_spoiled]
        chosen = min(usable, key=lambda each: len(each.guides), default=None)
        most = min(MAX_COMPILATIONS, MAX_GRAMMAR_LENGTH // (1 + len(grammar)))
        if chosen is None or (len(chosen.guides) >= GUIDES_PER_COMPILATION and len(usable) < most):
            chosen = _Compilation(self._compilers.submit(on_deep_stack, lambda: self._compile(grammar)))
            usable.append(chosen)
        self._compiled[grammar] = usable
        while len(self._compiled) > 1 and (
            len(self._compiled) > MAX_CACHED_GRAMMARS
            or sum(len(text) * len(each) for text, each in self._compiled.items()) > MAX_CACHED_LENGTH
        ):
            self._compiled.popitem(last=False)
        return Guide(chosen, self._maker)

    def wait_for_tokenizer(self) -> None:
        wait([self._tokenizer])

    def _compile(self, grammar: str) -> LLMatcher:
        matcher = LLMatcher(self._tokenizer.result(), grammar, log_level=0, limits=LIMITS)
        matcher.compute_bitmask()  # The first mask is the dearest, and every copy inherits the work.
        return matcher


def advance_guides(picks: Sequence[tuple[Guide, Sequence[int]]]) -> None:
    """Moves each guide past its tokens. One that cannot follow them has an `error`.

    On one core, since waking others costs as much as they would save.
    """
    for guide, tokens in picks:
        for token in tokens:
            guide.matcher.consume_token(token)


def mask_logits(logits: torch.Tensor, rows: Sequence[GuidedRow]) -> None:
    """Sets what the grammars forbid to minus infinity, in place and with no wait for the device.

    The drafts of one guide must be prefixes of one another.
    """
    if not rows:
        return
    drafts: dict[Guide, Sequence[int]] = {}
    for _, guide, drafted in rows:
        if len(drafted) >= len(drafts.get(guide, ())):
            drafts[guide] = drafted
    first_mask, num_masks = {}, 0
    for guide, drafted in drafts.items():
        first_mask[guide] = num_masks
        num_masks += 1 + len(drafted)

    maker = rows[0][1]._maker
    num_words = num_masks * len(maker.only_eos)
    # torch reuses a pinned block only once the copy from it has ended.
    buffer = torch.empty(num_words + 2 * len(rows), dtype=torch.int32, pin_memory=logits.is_cuda)
    host = buffer.numpy()
    masks, pairs = host[:num_words].reshape(num_masks, -1), host[num_words:]
    pairs[:] = [each for row, guide, drafted in rows for each in (row, first_mask[guide] + len(drafted))]
    if plain := [(guide.matcher, first_mask[guide]) for guide, drafted in drafts.items() if not drafted]:
        fill_next_token_bitmask_par(maker.executor, plain, masks)
    if ahead := [(guide.matcher, first_mask[guide], list(each)) for guide, each in drafts.items() if each]:
        for _, first, drafted in ahead:
            # llguidance writes nothing past the grammar's end, or past a token that it forbids.
            masks[first + 1 : first + 1 + len(drafted)] = maker.only_eos
        fill_next_token_bitmask_par_with_draft_tokens(maker.executor, ahead, masks)

    if logits.is_cuda:
        from fmha_serve.engine.grammar.mask_kernel import forbid_tokens  # A CPU install has no Triton.

        forbid_tokens(logits, buffer.to(logits.device, non_blocking=True), len(rows))
    else:
        row_numbers, mask_numbers = pairs.reshape(-1, 2).T
        bits = np.unpackbits(masks[mask_numbers].view(np.uint8), 1, logits.shape[1], "little")
        for row, allowed in zip(row_numbers.tolist(), bits, strict=True):
            logits[row].masked_fill_(torch.from_numpy(allowed == 0), -torch.inf)


def _load_tokenizer(settings: Settings, vocab_size: int, eos_ids: Collection[int]) -> LLTokenizer:
    if not eos_ids:
        raise ConfigError("the model names no end-of-sequence token. Set eos_token_id in model_kwargs.")
    file = tokenizer_folder(settings) / "tokenizer.json"
    if file.is_file():
        # Read directly, since importing transformers would add seconds to the engine's start.
        parts = msgspec.json.decode(file.read_bytes(), type=dict[str, msgspec.Raw])
        description = msgspec.json.encode({**parts, "padding": None, "truncation": None}).decode()
    elif has_vocabulary(file.parent) and (codec := load_codec(settings)):
        description = codec.to_json()
    else:
        raise ConfigError("the model has no tokenizer. Start it with one.")
    return LLTokenizer(description, vocab_size, sorted(eos_ids), _SLICES)
