"""One attention layer, deployed through the real selector and manager, and checked against the reference."""

import random
from dataclasses import dataclass, field

import torch

from fmha_serve.backends.registry import libraries
from fmha_serve.core.batch import Batch, BatchLimits
from fmha_serve.core.case import Dtype, Phase
from fmha_serve.core.tensors import TORCH_DTYPES
from fmha_serve.kvcache.manager import CachedLayer, KVCacheManager
from fmha_serve.kvcache.write import write_kv
from fmha_serve.selector.attention import RoutedAttention
from fmha_serve.selector.selector import Selector
from tests.backends import reference

DRAFT_LEN = 3
LIMITS = BatchLimits(max_requests=16, max_tokens=8192, max_seq_len=170_000)
KEY_SCALE, VALUE_SCALE = 0.017, 0.012  # near the largest value / 448, as checkpoints calibrate them

# TensorRT-LLM's bounds on the worst token, for (prefill, other phases), and ours on the whole output.
EXACT_QUERY_BOUNDS, FP8_QUERY_BOUNDS = (7.7e-3, 7.2e-3), (6.2e-2, 0.18)
MAX_RELATIVE_L2 = 0.005

# These round their output to BF16 before the value scale, a sink or a merge, and then once more. They keep
# the published bounds in the cases for which those were set: the oracle's, over a BF16 cache.
ROUND_TWICE, BF16_ROUNDING = ("flashinfer_fa2", "flashinfer_fa3", "flashinfer_xqa"), 2**-8


@dataclass
class Request:
    pages: list = field(default_factory=list)
    length: int = 0


class Deployed:
    def __init__(
        self, platform, layer, kv_dtype, page_size, capacity, is_oracle=False, scales=(KEY_SCALE, VALUE_SCALE)
    ):
        self.is_published_case = is_oracle and kv_dtype is Dtype.BF16
        self.platform, self.page_size = platform, page_size
        self.layer, kv_dtype = platform.adapt(layer, kv_dtype)
        # sdpa takes the phases that the library under test does not have.
        selector = Selector(f"{platform.library},sdpa")
        self.manager = KVCacheManager(
            [CachedLayer(0, self.layer, kv_dtype)], page_size, platform.device, selector, DRAFT_LEN
        )
        self.manager.allocate(capacity + LIMITS.max_requests * page_size, scales={0: scales})
        self.pages = self.manager.pages[0]
        self.attention = RoutedAttention(self.manager, LIMITS)
        self.routes = {route.case.phase: route for route in self.manager.routes.routes}
        self.device = platform.device.torch_name
        self.generator = torch.Generator(self.device).manual_seed(0)
        self.free_pages = list(range(1, self.manager.allocator.num_pages + 1))
        random.Random(0).shuffle(self.free_pages)
        self.sinks = self.normal(layer.num_heads).float() * 2 + 3 if layer.has_sinks else None

    def normal(self, *shape):
        return torch.randn(shape, generator=self.generator, device=self.device).to(
            TORCH_DTYPES[self.layer.dtype]
        )

    def attend(self, query, keys, values):
        write_kv(*self.attention.destination(0), keys, values)
        return self.attention.read(0, query, self.sinks)

    def projections(self, tokens):
        """Queries, keys and values as strided views of one tensor, as a model gives them."""
        heads = [self.layer.num_heads, self.layer.num_kv_heads, self.layer.num_kv_heads]
        return self.normal(tokens, sum(heads), self.layer.head_dim).split(heads, dim=1)

    def fill_with_nan(self):
        for side in (self.pages.keys, self.pages.values):
            for tensor in (side.data, side.block_scales):
                if tensor is not None:
                    tensor[1:].view(torch.uint8).fill_(0xFF)

    def batch(self, phase, rows, pad_to=None):
        """Grows each (request, new tokens) of `rows`."""
        for request, new in rows:
            request.length += new
            while len(request.pages) * self.page_size < request.length:
                request.pages.append(self.free_pages.pop())
        lengths = [request.length for request, _ in rows]
        return Batch.of(
            phase, self.page_size, [new for _, new in rows], lengths, [r.pages for r, _ in rows], pad_to
        )

    def cached(self, length, after=None):
        """A request with `length` tokens written earlier, after the full pages of another that it shares."""
        request = Request(list(after.pages), after.length) if after else Request()
        if length:
            shape = (length, self.layer.num_kv_heads, self.layer.head_dim)
            self.write(
                self.batch(Phase.PREFILL, [(request, length)]), self.normal(*shape), self.normal(*shape)
            )
        return request

    def write(self, batch, keys, values):
        write_kv(self.pages, torch.from_numpy(batch.slots).to(self.device), keys, values)

    def step(self, rows_by_phase, inputs=None):
        """Runs one step, checks it, and gives its queries and output."""
        self.attention.reset_calls()
        batches = [self.batch(phase, rows) for phase, rows in rows_by_phase.items()]
        sizes = [batch.num_tokens for batch in batches]
        query, keys, values = inputs or self.projections(sum(sizes))
        self.shared = self.attention.plan(batches)
        out = self.attend(query, keys, values)
        served = {row["phase"]: row["library"] for row in self.attention.report()["routes"] if row["calls"]}
        assert served.keys() == set(rows_by_phase)
        for (phase, rows), queries, outputs in zip(
            rows_by_phase.items(), query.split(sizes), out.split(sizes), strict=True
        ):
            case = self.routes[phase].case
            accepted = self.platform.accepts(case.layer, case.kv_dtype, case.page_size, phase, case.query_len)
            assert served[phase] == (self.platform.library if accepted else "sdpa")
            self.check(phase, rows, queries, outputs)
        return query, out

    def expected(self, rows, query, forget_prefix=False):
        results = []
        for (request, new), queries in zip(rows, query.split([new for _, new in rows]), strict=True):
            keys, values = (
                reference.cached_values(side, request.pages, request.length)[-new if forget_prefix else 0 :]
                for side in (self.pages.keys, self.pages.values)
            )
            window, cap = self.layer.window, self.layer.soft_cap
            results.append(reference.attention(queries, keys, values, window, self.sinks, cap))
        return [torch.cat(parts) for parts in zip(*results, strict=True)]

    def bound(self, phase):
        route, generates = self.routes[phase], phase is not Phase.PREFILL
        if route.rounds_queries:
            return FP8_QUERY_BOUNDS[generates]
        rounds_twice = route.library in ROUND_TWICE and not self.is_published_case
        return EXACT_QUERY_BOUNDS[generates] + rounds_twice * BF16_ROUNDING

    def check(self, phase, rows, query, out):
        rounds = self.routes[phase].rounds_queries
        if rounds and phase is Phase.PREFILL:
            query = query.to(TORCH_DTYPES[Dtype.FP8])
        expected, _ = self.expected(rows, query)
        worst_row, overall = reference.worst_row_error(out, expected), reference.relative_l2(out, expected)
        errors = f"{phase}: worst row {worst_row:.4f}, relative L2 {overall:.4f}"
        assert worst_row <= self.bound(phase), errors
        assert rounds or overall <= MAX_RELATIVE_L2, errors

    def kernel(self, phase):
        """A kernel of its own for the phase's route."""
        assert self.routes[phase].library == self.platform.library
        return libraries()[self.platform.library].build(self.routes[phase].case, LIMITS)
