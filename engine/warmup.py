"""Steps that run before the first request. They read the null page and write no page at all."""

from array import array
from collections.abc import Iterator, Sequence

import torch

from fmha_serve.core.batch import NULL_PAGE, Batch, BatchLimits
from fmha_serve.core.routes import Route
from fmha_serve.core.tensors import TORCH_DTYPES
from fmha_serve.engine.request import Request
from fmha_serve.engine.sampling.sampler import ROWS_PER_PICK
from fmha_serve.engine.sampling_params import MAX_LOGPROBS, SamplingParams
from fmha_serve.engine.scheduler import Chunk, Step
from fmha_serve.kvcache.allocator import PageLease
from fmha_serve.selector.attention import RoutedAttention

ROW_COUNTS = tuple(sorted({2**power + more for power in range(10) for more in (0, 1)}))
"""A product changes its kernel only where its rows pass a power of two. These lie on both sides."""

LONG_ROW_COUNTS = tuple(2**power for power in range(10, 20))
"""An expert gets a fraction of a step's rows, so its kernels still change among these."""

_GREEDY = SamplingParams(temperature=0)
_SCORED = SamplingParams(temperature=0, prompt_logprobs=MAX_LOGPROBS)
_COSTLIEST = SamplingParams(
    top_p=0.9, min_p=0.01, repetition_penalty=1.1, min_tokens=2, logprobs=MAX_LOGPROBS
)
_EVERY_PATH = (
    [_GREEDY],
    [SamplingParams(top_k=2, seed=0), _GREEDY],
    [_COSTLIEST],
    [_COSTLIEST, SamplingParams(temperature=0, logit_bias={0: 1.0})],
)


class WarmUp:
    def __init__(self, limits: BatchLimits, page_size: int, draft_len: int = 0, num_groups: int = 1) -> None:
        self._limits = limits
        self._page_size = page_size
        self._draft_len = draft_len
        self._num_groups = num_groups

    def largest_steps(self) -> Iterator[Step]:
        """The steps that need the most memory: the longest context, and the most requests."""
        yield self._prefilling(self._limits.max_tokens, _GREEDY)
        # The rows of one pick are freed before the next, so the costliest sampling is needed only once.
        all_params = [_COSTLIEST] * ROWS_PER_PICK + [_GREEDY] * self._limits.max_requests
        # One long request is enough for whatever is sized by a batch's longest.
        yield from self._decoding(all_params, longest=max(1, self._limits.max_seq_len - self._draft_len))

    def steps_on_every_path(self) -> Iterator[Step]:
        """Short steps that reach each phase, alone and mixed, and each way of sampling."""
        for all_params in _EVERY_PATH:
            yield from self._decoding(all_params)
            if self._limits.max_requests > 1:
                yield Step([self._stand_in(1)], [self._chunk(all_params[-1])])
            yield Step([], [self._chunk(all_params[-1])])

    def steps_of_every_size(self) -> Iterator[Step]:
        """They take the layers and the logits through `ROW_COUNTS`, as far as the limits let a real step."""
        verifying = (-(-count // (1 + self._draft_len)) for count in ROW_COUNTS)
        for num_requests in sorted(
            {min(each, self._limits.max_requests) for each in (*ROW_COUNTS, *verifying)}
        ):
            yield from self._decoding([_GREEDY] * num_requests)
        for count in ROW_COUNTS:
            # More rows than requests take a prompt, and more logits a prompt that is scored.
            if self._limits.max_requests < count <= self._limits.max_tokens:
                yield self._prefilling(count, _SCORED, context=count)
        for count in LONG_ROW_COUNTS:
            if count < self._limits.max_tokens:  # the largest step has run
                yield self._prefilling(count, _GREEDY, context=count)

    def _prefilling(self, num_tokens: int, params: SamplingParams, context: int | None = None) -> Step:
        """Chunks of that many tokens in all, each at the end of a context, by default the longest."""
        end = min(context or self._limits.max_seq_len, self._limits.max_seq_len)
        lengths = [min(left, end) for left in range(num_tokens, 0, -end)][: self._limits.max_requests]
        return Step([], [Chunk(self._stand_in(end, params), end - length, end) for length in lengths])

    def _decoding(self, all_params: Sequence[SamplingParams], longest: int = 1) -> Iterator[Step]:
        """Requests decode, and then verify a draft that continues from those picks."""
        limits, query_len = self._limits, 1 + self._draft_len
        first, *others = all_params[: limits.max_requests]
        requests = [self._stand_in(longest, first), *(self._stand_in(1, params) for params in others)]
        yield Step(requests, [])
        verified = requests[: limits.max_tokens // query_len]
        if self._draft_len and verified and query_len < limits.max_seq_len:
            for request in verified:  # so that even NGram has a draft
                request.tokens.append(0)
            yield Step(verified, [], may_draft=True)

    def _chunk(self, params: SamplingParams) -> Chunk:
        """It has a cached prefix, which may take another kernel."""
        length = min(2, self._limits.max_seq_len)
        return Chunk(self._stand_in(length, params), length - 1, length)

    def _stand_in(self, length: int, params: SamplingParams = _GREEDY) -> Request:
        pages = array("i", [NULL_PAGE]) * -(-(length + self._draft_len) // self._page_size)
        has_next = params.prompt_logprobs is not None  # as mid-prompt, so that the last row is scored too
        lease, tokens = (
            PageLease(b"", pages=[pages] * self._num_groups),
            array("i", [0]) * (length + has_next),
        )
        return Request(0, tokens, params, length + 1, frozenset({0}), lease, None, length, length)


@torch.inference_mode()
def attend_at_every_batch_size(attention: RoutedAttention, route: Route, limits: BatchLimits) -> None:
    """Runs one layer of a decode or verify route, without the rest of the model."""
    case, layer = route.case, route.case.layer
    most = min(limits.max_requests, limits.max_tokens // case.query_len)
    shape = most * case.query_len, layer.num_heads, layer.head_dim
    queries = torch.zeros(shape, dtype=TORCH_DTYPES[layer.dtype], device=case.device.torch_name)
    pages = [NULL_PAGE] * -(-case.query_len // case.page_size)
    for size in range(1, most + 1):
        lengths = [case.query_len] * size
        attention.plan([
            Batch.of(case.phase, page_size, lengths, lengths, [pages] * size, group=number)
            for number, page_size in attention.page_sizes.items()
        ])  # fmt: skip
        attention.read(route.layers[0], queries[: size * case.query_len])
