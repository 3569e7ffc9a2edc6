"""Steps that run before the first request. They read the null page and write no page at all."""

from array import array
from collections.abc import Iterator

import torch

from fmha_serve.core.batch import NULL_PAGE, Batch, BatchLimits
from fmha_serve.core.routes import Route
from fmha_serve.core.tensors import TORCH_DTYPES
from fmha_serve.engine.request import Request
from fmha_serve.engine.runner import ROWS_PER_PICK
from fmha_serve.engine.sampling_params import MAX_LOGPROBS, SamplingParams
from fmha_serve.engine.scheduler import Chunk, Step
from fmha_serve.kvcache.allocator import PageLease
from fmha_serve.selector.attention import RoutedAttention

_GREEDY = SamplingParams(temperature=0)
_COSTLIEST = SamplingParams(
    top_p=0.9, min_p=0.01, repetition_penalty=1.1, min_tokens=2, logprobs=MAX_LOGPROBS
)
_EVERY_PATH = (
    [_GREEDY],
    [SamplingParams(top_k=2, seed=0)],
    [SamplingParams(temperature=0, logit_bias={0: 1.0}), _COSTLIEST],
)


def largest_steps(limits: BatchLimits, page_size: int) -> Iterator[Step]:
    """The steps that need the most memory: the longest context, and the most requests."""
    yield Step([], _fill(limits.max_tokens, limits, page_size))
    # The rows of one pick are freed before the next, so the costliest sampling is needed only once.
    params = [_COSTLIEST if seat < ROWS_PER_PICK else _GREEDY for seat in range(limits.max_requests)]
    requests = [_stand_in(1, params[seat], page_size, seat) for seat in range(limits.max_requests)]
    yield Step(requests, [])


def steps_on_every_path(limits: BatchLimits, page_size: int) -> Iterator[Step]:
    """Short steps that reach each phase, alone and mixed, and each way of sampling."""
    for all_params in _EVERY_PATH:
        params = all_params[: limits.max_requests]
        for num_decodes in range(len(params) + 1):
            # The second request has a cached prefix, which may take another kernel.
            requests = [_stand_in(seat + 1, each, page_size, seat) for seat, each in enumerate(params)]
            chunks = [Chunk(each, each.prompt_len - 1, each.prompt_len) for each in requests[num_decodes:]]
            yield Step(requests[:num_decodes], chunks)


@torch.inference_mode()
def attend_at_every_batch_size(attention: RoutedAttention, route: Route, limits: BatchLimits) -> None:
    """Runs one layer of a decode route, without the rest of the model."""
    case, layer = route.case, route.case.layer
    head_counts = [layer.num_heads, layer.num_kv_heads, layer.num_kv_heads]
    shape = limits.max_requests, sum(head_counts), layer.head_dim
    heads = torch.zeros(shape, dtype=TORCH_DTYPES[layer.dtype], device=case.device.torch_name)
    for size in range(1, limits.max_requests + 1):
        attention.plan([Batch.of(case.phase, case.page_size, [1] * size, [1] * size, [[NULL_PAGE]] * size)])
        attention.attend(route.layers[0], *heads[:size].split_with_sizes(head_counts, dim=1))


def _fill(num_tokens: int, limits: BatchLimits, page_size: int) -> list[Chunk]:
    """Chunks of `num_tokens` tokens in all, each at the end of a context of the greatest length."""
    context = limits.max_seq_len
    lengths = [min(left, context) for left in range(num_tokens, 0, -context)][: limits.max_requests]
    return [
        Chunk(_stand_in(context, _GREEDY, page_size, seat), context - length, context)
        for seat, length in enumerate(lengths)
    ]


def _stand_in(length: int, params: SamplingParams, page_size: int, seat: int) -> Request:
    lease = PageLease(b"", array("i", [NULL_PAGE]) * -(-length // page_size))
    tokens = array("i", [0]) * length
    return Request(seat, tokens, params, length + 1, frozenset({0}), lease, length, length, seat=seat)
