"""Every MLA library against expanded attention in FP32. All cases on a GPU, and a few without one."""

import itertools
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fmha_serve.backends import latent
from fmha_serve.backends.latent import expanding
from fmha_serve.backends.latent.primitives import Expanded, Ragged
from fmha_serve.backends.latent.query import LatentQuery, UpProjection
from fmha_serve.backends.registry import library_for
from fmha_serve.core.batch import Batch, BatchLimits
from fmha_serve.core.case import AttentionCase, Dtype, LatentHeads, LayerKind, LayerSpec, Phase
from fmha_serve.core.device import CPU, detect_device
from fmha_serve.core.routes import Route
from fmha_serve.core.tensors import TORCH_DTYPES
from fmha_serve.kvcache.layout import PoolLayout
from fmha_serve.kvcache.pools import allocate_pools
from fmha_serve.kvcache.write import write_kv
from tests.backends import latent_doubles, reference
from tests.backends.deployed import BF16_ROUNDING, EXACT_QUERY_BOUNDS, FP8_QUERY_BOUNDS, MAX_RELATIVE_L2
from tests.backends.platforms import Platform, gpu_on_cpu, interpret_kernels

pytestmark = pytest.mark.filterwarnings("ignore:.*is an experimental FlashInfer API")

PREFILL, DECODE, VERIFY = Phase
DEVICE = detect_device()
HEADS, SIZES = (6, 12, 16, 96, 128), ((192, 128), (128, 128), (256, 256))
LIMITS = BatchLimits(max_requests=6, max_tokens=1024 if DEVICE.is_gpu else 96, max_seq_len=16384)
FP8_SCALE = 0.017
MAX_RELATIVE_L2_WITH_FP8_QUERIES = 0.04  # TensorRT-LLM's

PLATFORMS = [Platform(library.name, DEVICE) for library in latent.LIBRARIES]
if not DEVICE.is_gpu:
    PLATFORMS = [
        Platform("sdpa", CPU),
        Platform("native", gpu_on_cpu(90), interpret_kernels, dtype=Dtype.FP16),
        Platform("flashinfer_trtllm_gen", gpu_on_cpu(100), latent_doubles.install_trtllm_gen),
        Platform("prims_ts", gpu_on_cpu(107), latent_doubles.install_prims_ts),
    ]


def mla(heads, sizes=SIZES[0], dtype=Dtype.BF16):
    shape = LatentHeads(512, sizes[0] - 64, sizes[1])
    return LayerSpec(heads, 1, 576, dtype, LayerKind.MLA, scale=1.1 * sizes[0] ** -0.5, latent=shape)


def cases(on_gpu, on_cpu, where=lambda library: True):
    """Rows are (heads, sizes, KV dtype, page size, tokens a request), with 0 tokens for prefill."""
    found = []
    for platform, row in itertools.product(PLATFORMS, on_gpu if DEVICE.is_gpu else on_cpu):
        heads, sizes, kv_dtype, page_size, new = row
        layer, kv_dtype = platform.adapt(mla(heads, sizes), kv_dtype)
        phase = {0: PREFILL, 1: DECODE}.get(new, VERIFY)
        case = AttentionCase(layer, phase, page_size, kv_dtype, platform.device, new or 1)
        library = library_for(platform.library, case)
        if not any(library.refusals(case)) and where(library):
            label = f"{platform}-{heads}x{sizes[0]}x{sizes[1]}-{kv_dtype}-page{page_size}-{phase}{new or ''}"
            found.append(pytest.param((platform, case), id=label))
    return pytest.mark.parametrize("layer", found, indirect=True)


def is_quick(library):
    """Not under Triton's interpreter, which is kept for the tests that are about one primitive."""
    return DEVICE.is_gpu or library.name != "native"


def long(tokens):
    """Shortened without a GPU, and still off a page's edge."""
    return tokens if DEVICE.is_gpu else tokens // 16 | 1


def attention(query, keys, values, bounds, scale):
    """Each token sees its first `bounds` keys. Gives outputs [token, head, dim] and log sums."""
    logits = torch.einsum("thd,khd->thk", query.float(), keys.float()) * scale
    hidden = torch.arange(len(keys))[None, None] >= torch.tensor(bounds)[:, None, None]
    logits = logits.masked_fill(hidden.to(query.device), -torch.inf)
    return torch.einsum("thk,khd->thd", logits.softmax(-1).nan_to_num(), values.float()), logits.logsumexp(-1)


class Layer:
    """A library's kernel for one case, over a pool whose every page is filled."""

    def __init__(self, platform, case):
        self.case, self.spec, self.device = case, case.layer, platform.device.torch_name
        self.library = library_for(platform.library, case)
        self.generator, self.shuffler = torch.Generator(self.device).manual_seed(0), random.Random(0)
        self.num_pages = long(20_000) // case.page_size + 12
        layouts = {0: PoolLayout.of(Route(case, (0,), platform.library))}
        self.pages = allocate_pools(layouts, 1 + self.num_pages, case.device, {0: (FP8_SCALE, 1.0)})[0]
        slots = torch.arange(case.page_size, (1 + self.num_pages) * case.page_size, device=self.device)
        write_kv(self.pages, slots, self.normal(len(slots), 1, 576))
        self.key_dim, self.value_dim = self.spec.latent.key_dim, self.spec.latent.value_dim
        self.up = self.normal(self.spec.num_heads, self.key_dim + self.value_dim, 512) * 512**-0.5

    def normal(self, *shape):
        values = torch.randn(shape, generator=self.generator, device=self.device)
        return values.to(TORCH_DTYPES[self.spec.dtype])

    def batch(self, requests, pad_to=None, bounds=None):
        """Of (cached, new) tokens, on other pages each time."""
        free = iter(self.shuffler.sample(range(1, 1 + self.num_pages), self.num_pages))
        kv_lens, page_size = [cached + new for cached, new in requests], self.case.page_size
        pages = [[next(free) for _ in range(0, length, page_size)] for length in kv_lens]
        batch = Batch.of(self.case.phase, page_size, [new for _, new in requests], kv_lens, pages, pad_to)
        if bounds is None:
            return batch
        return replace(batch, kv_bounds=np.pad(np.int32(bounds), (0, batch.num_tokens - len(bounds))))

    def queries(self, tokens):
        """With a gap after each token's, as in a fused projection."""
        rows = self.normal(tokens, self.spec.num_heads + 3, self.key_dim + 64)
        return LatentQuery(rows[:, :-3], UpProjection.of(self.up, self.key_dim))

    def results(self, tokens):
        out = self.up.new_full((tokens, self.spec.num_heads, self.value_dim), torch.nan)
        return out, torch.full((*out.shape[:2], 2), torch.nan, device=self.device)

    def step(self, batch, limits=LIMITS):
        """Runs it with statistics and without, and checks both."""
        kernel, query = self.library.build(self.case, limits), self.queries(batch.num_tokens)
        (out, stats), (plain, _) = self.results(batch.num_tokens), self.results(batch.num_tokens)
        kernel.plan(batch)
        kernel.run(query, self.pages, out, stats=stats)
        kernel.run(query, self.pages, plain)
        expected = self.expected(batch, query)
        self.check(expected, out, stats)
        self.check(expected, plain)

    def expected(self, batch, query):
        results = []
        for request, kv_len in enumerate(batch.kv_lens.tolist()):
            page_ids = batch.page_ids[batch.page_starts[request] : batch.page_starts[request + 1]]
            rows = reference.cached_values(self.pages.keys, page_ids.tolist(), kv_len)
            expanded = torch.einsum("hdc,kc->khd", self.up.float(), rows[:, 0, :512])
            keys = torch.cat([expanded[..., : self.key_dim], rows[..., 512:].expand(-1, len(self.up), -1)], 2)
            tokens = slice(*batch.query_starts[request : request + 2])
            bounds = range(kv_len - batch.query_lens[request] + 1, kv_len + 1)
            bounds = bounds if batch.kv_bounds is None else batch.kv_bounds[tokens]
            values = expanded[..., self.key_dim :]
            results.append(attention(query.heads[tokens], keys, values, list(bounds), self.spec.scale))
        return [torch.cat(parts) for parts in zip(*results, strict=True)]

    def check(self, expected, out, stats=None):
        (outputs, log_sums), rounds = expected, self.library.rounds_queries(self.case)
        sees_keys = log_sums[:, 0].isfinite()
        worst_row = reference.worst_row_error(out[sees_keys], outputs[sees_keys])
        # The up-projection's results are rounded too, on their way into attention or out of it.
        assert worst_row <= (FP8_QUERY_BOUNDS[1] if rounds else EXACT_QUERY_BOUNDS[0] + BF16_ROUNDING)
        overall = reference.relative_l2(out, outputs)
        assert overall <= (MAX_RELATIVE_L2_WITH_FP8_QUERIES if rounds else MAX_RELATIVE_L2)
        assert not out[~sees_keys].any()
        if stats is not None:
            peaks, totals = stats.unbind(2)
            torch.testing.assert_close(peaks + totals.log(), log_sums, rtol=0, atol=0.2 if rounds else 0.02)
            assert (peaks[~sees_keys] == -torch.inf).all() and not totals[~sees_keys].any()


@pytest.fixture
def layer(request, monkeypatch):
    request.param[0].prepare(monkeypatch)
    return Layer(*request.param)


BF16, FP8 = Dtype.BF16, Dtype.FP8
EVERY_SHAPE = [(heads, sizes, BF16, 32, 0) for heads in HEADS for sizes in SIZES]
EVERY_PREFILL = EVERY_SHAPE + [(heads, SIZES[0], FP8, 128, 0) for heads in HEADS]
EVERY_GENERATION = [
    (heads, SIZES[0], kv_dtype, page_size, new)
    for heads in HEADS
    for kv_dtype in (BF16, FP8)
    for page_size, new in ((64, 1), (32, 4), (128, 8))
] + [(16, SIZES[1], BF16, 16, 1), (12, SIZES[2], FP8, 64, 6)]


@cases(EVERY_PREFILL, [(6, SIZES[0], FP8, 32, 0)], where=is_quick)
@pytest.mark.parametrize("kind", ["fresh", "cached prefix", "chunked"])
def test_prefill(layer, kind, monkeypatch):
    requests = [(0, long(517)), (0, 1), (0, long(128))]
    if kind != "fresh":
        requests = [(long(1400), long(300)), (0, long(129)), (long(2100), 1), (64, 3)]
    if kind == "chunked":  # a call then takes no more keys than a step has tokens
        monkeypatch.setattr(expanding, "EXPANDED_BYTES", 0)
    layer.step(layer.batch(requests))


class Copies(TorchDispatchMode):
    """Lists the operations that copy a tensor whole."""

    def __init__(self, tensor):
        super().__init__()
        self.place, self.made = (tensor.data_ptr(), tensor.shape), []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket.__name__ in ("clone", "copy_", "_to_copy"):
            tensors = (each for each in args if isinstance(each, torch.Tensor))
            self.made += [op for each in tensors if (each.data_ptr(), each.shape) == self.place]
        return op(*args, **kwargs or {})


@cases(EVERY_SHAPE, [(2, SIZES[1], BF16, 32, 0), (2, SIZES[2], BF16, 32, 0)])
@pytest.mark.parametrize("causal", [True, False], ids=["causal", "unmasked, with an empty request"])
def test_values_with_nan_between_their_rows_are_read_in_place(layer, causal):
    query_lens, kv_lens = [long(300), 2, 5], [long(500), 2 * causal, 67]
    heads, num_keys = layer.spec.num_heads, sum(kv_lens)

    def with_gaps(*shape):
        rows = layer.up.new_full((num_keys + 1, 64 + np.prod(shape)), torch.nan)
        return rows[:-1, 32:-32].unflatten(1, shape).copy_(layer.normal(num_keys, *shape))

    kv = Expanded(with_gaps(heads, layer.key_dim), with_gaps(64), with_gaps(heads, layer.value_dim))
    query, (out, stats) = layer.queries(sum(query_lens)).heads, layer.results(sum(query_lens))
    dense = layer.library.dense(layer.case, LIMITS)
    dense.plan([Ragged(np.int32(query_lens), np.int32(kv_lens), causal)])
    with Copies(kv.values) as copies:
        dense.run(0, query, kv, out, stats)
    assert not copies.made or layer.library.name == "sdpa"
    results = []
    for own, keys, rotary, values in zip(
        query.split(query_lens), *(part.split(kv_lens) for part in kv), strict=True
    ):
        bounds = [len(keys) - causal * later for later in reversed(range(len(own)))]
        keys = torch.cat([keys, rotary[:, None].expand(-1, heads, -1)], 2)
        results.append(attention(own, keys, values, bounds, layer.spec.scale))
    layer.check([torch.cat(parts) for parts in zip(*results, strict=True)], out, stats)


@cases(EVERY_GENERATION, [(12, SIZES[0], BF16, 64, 1), (6, SIZES[2], FP8, 32, 8)], where=is_quick)
def test_decode_and_verify_groups_that_cross_a_page(layer):
    page_size, new = layer.case.page_size, layer.case.query_len
    cached = [long(3000), 0, page_size - new, page_size - new + 1, 2 * page_size - 1]
    layer.step(layer.batch([(length, new) for length in cached]))


@cases([row for row in EVERY_GENERATION if row[4] != 4], [(6, SIZES[0], FP8, 32, 4)])
def test_each_token_sees_up_to_its_own_bound_and_may_see_nothing(layer):
    """As on a Helix rank: a group's first tokens may have no keys here, while its later ones do."""
    new, length = layer.case.query_len, long(2500)
    growing = [max(0, token - new // 2) for token in range(new)]
    bounds = [*growing, *[0] * new, *(length - 3 + each for each in growing), *[17] * new]
    layer.step(layer.batch([(0, new), (70, new), (length, new), (length, new)], bounds=bounds))


@pytest.mark.gpu
@cases([(16, SIZES[0], FP8, 64, 1), (128, SIZES[0], FP8, 64, 1), (16, SIZES[0], FP8, 128, 0)], [])
def test_pages_past_two_to_the_32_values(layer):
    """A model with few MLA layers gives each a pool of that size."""
    filled = layer.pages.keys.data
    first = -(-(2**32) // filled[0].numel())
    layouts, scales = {0: layer.pages.layout}, {0: (FP8_SCALE, 1.0)}
    layer.pages = allocate_pools(layouts, first + len(filled), layer.case.device, scales)[0]
    layer.pages.keys.data[first:] = filled
    batch = layer.batch([(long(3000), layer.case.query_len), (70, layer.case.query_len)])
    layer.step(replace(batch, page_ids=batch.page_ids + first))
    del layer.pages
    torch.cuda.empty_cache()  # other test processes may share the card


@pytest.mark.gpu
@cases([row for row in EVERY_GENERATION if row[4] != 4], [], where=lambda library: library.capturable)
@pytest.mark.parametrize("is_bounded", [False, True], ids=["causal", "bounded"])
def test_a_graph_replays_bitwise_after_queries_tables_and_lengths_change(layer, is_bounded):
    new, size = layer.case.query_len, 4
    kernel, query = layer.library.build(layer.case, LIMITS), layer.queries(size * new)

    def plan(cached):
        bounds = [length // (1 + token) for length in cached for token in range(new)] if is_bounded else None
        batch = layer.batch([(length, new) for length in cached], size, bounds)
        kernel.plan(batch)
        return batch

    replayed, eager = layer.results(size * new), layer.results(size * new)
    plan([5])
    kernel.run(query, layer.pages, eager[0], stats=eager[1])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        kernel.run(query, layer.pages, replayed[0], stats=replayed[1])
    for cached in ([2900, 0, 127], [40] * size, [1]):
        query.heads.copy_(layer.normal(*query.heads.shape))
        batch, real = plan(cached), slice(len(cached) * new)
        graph.replay()
        kernel.run(query, layer.pages, eager[0], stats=eager[1])
        assert all(
            torch.equal(ours[real], theirs[real]) for ours, theirs in zip(replayed, eager, strict=True)
        )
        layer.check([part[real] for part in layer.expected(batch, query)], *(part[real] for part in replayed))
