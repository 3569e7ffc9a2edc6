"""Every library, over every case here that it accepts, against the FP32 reference.

On a GPU all registered libraries run. Without one, `platforms` says what stands in.
"""

import gc
import itertools
from dataclasses import replace

import pytest
import torch

from fmha_serve.backends.registry import libraries
from fmha_serve.core.case import Dtype, LayerSpec, Phase
from tests.backends import reference
from tests.backends.deployed import DRAFT_LEN, EXACT_QUERY_BOUNDS, Deployed
from tests.backends.platforms import platforms

PREFILL, DECODE, VERIFY = Phase
QUERY_LENS = {PREFILL: 1, DECODE: 1, VERIFY: 1 + DRAFT_LEN}

# Name: layer, page size, and its unquantized KV dtype.
SHAPES = {
    "oracle": (LayerSpec(16, 1, 128), 128, Dtype.BF16),
    "llama": (LayerSpec(8, 2, 128), 32, Dtype.BF16),
    "group3": (LayerSpec(9, 3, 64), 32, Dtype.BF16),
    "window_sinks": (LayerSpec(16, 2, 64, window=128, has_sinks=True), 64, Dtype.BF16),
    "odd_window": (LayerSpec(10, 2, 128, window=77), 16, Dtype.BF16),
    "wide_sinks": (LayerSpec(2, 2, 256, has_sinks=True), 64, Dtype.BF16),
    "head80": (LayerSpec(6, 2, 80), 16, Dtype.BF16),
    "fp16": (LayerSpec(8, 2, 128, Dtype.FP16), 32, Dtype.FP16),
    "capped": (LayerSpec(4, 2, 64, soft_cap=2.0), 32, Dtype.BF16),
}


def cases(shapes, phases=(None,), *, kv_dtypes=None, where=lambda library: True):
    """Parameters (platform, shape, KV dtype, phase) that the platform's library accepts.

    With no `phases`, the library must accept some phase. The interpreter is slow, so over a large grid
    the architectures that it stands in for take turns. Each still meets every shape, phase and KV dtype.
    """
    found, is_large = [], len(shapes) * len(phases) >= 6
    grid = itertools.product(platforms(), enumerate(shapes), enumerate(phases))
    for platform, (row, name), (column, phase) in grid:
        layer, page_size, plain = SHAPES[name]
        for turn, kv_dtype in enumerate(kv_dtypes or (plain, Dtype.FP8, Dtype.NVFP4), row + column):
            if is_large and platform.turn not in (None, turn % 2):
                continue
            accepted = (
                platform.accepts(layer, kv_dtype, page_size, p, QUERY_LENS[p])
                for p in ([phase] if phase else Phase)
            )
            if where(libraries()[platform.library]) and any(accepted):
                label = "-".join(str(part) for part in (platform, name, kv_dtype, phase) if part)
                found.append(pytest.param((platform, name, kv_dtype), phase, id=label))
    return pytest.mark.parametrize(("setup", "phase"), found)


@pytest.fixture
def deploy(setup, monkeypatch, request):
    platform, name, kv_dtype = setup
    platform.prepare(monkeypatch)
    layer, page_size, _ = SHAPES[name]
    is_oracle = request.node.name.startswith("test_oracle")
    return lambda capacity: Deployed(platform, layer, kv_dtype, page_size, capacity, is_oracle)


@pytest.fixture
def short(setup):
    """Shortens a long run of tokens where the platform is slow, and keeps it on or off a page's edge."""
    shrink = setup[0].shrink
    return lambda tokens: (
        tokens if shrink == 1 or tokens < 130 else max(128, tokens // shrink // 128 * 128) + tokens % 128
    )


def ragged_rows(layer, phase):
    """Lengths around the edges of pages, tiles and windows."""
    if phase is PREFILL:
        lengths = [(0, 1), (0, 70), (127, 2), (600, 37), (256, 17)]
    else:
        lengths = [(cached, QUERY_LENS[phase]) for cached in (0, 14, 127, 1500, 126, 256)]
    return [(layer.cached(cached), new) for cached, new in lengths]


@cases(["capped"], [PREFILL, DECODE], kv_dtypes=[Dtype.FP8])
def test_logits_are_soft_capped(deploy, phase):
    layer = deploy(4096)
    layer.step({phase: ragged_rows(layer, phase)})


@cases([name for name in SHAPES if name != "capped"], Phase)
def test_ragged_batches_match_the_reference(deploy, phase):
    layer = deploy(4096)
    layer.step({phase: ragged_rows(layer, phase)})


@cases(["oracle", "llama", "window_sinks", "head80"], Phase, kv_dtypes=[Dtype.FP8_NVFP4])
def test_keys_and_values_may_differ_in_format(deploy, phase):
    layer = deploy(4096)
    layer.step({phase: ragged_rows(layer, phase)})


@cases(["llama"], Phase, kv_dtypes=[Dtype.FP16], where=lambda library: library.converts_cache)
def test_a_cache_may_differ_in_dtype_from_the_queries(deploy, phase):
    layer = deploy(4096)
    layer.step({phase: ragged_rows(layer, phase)})


@cases(["oracle", "window_sinks"], Phase, where=lambda library: library.gives_statistics)
def test_statistics_give_the_sum_of_each_softmax(deploy, phase):
    layer = deploy(4096)
    rows = ragged_rows(layer, phase)
    batch = layer.batch(phase, rows)
    query, keys, values = layer.projections(batch.num_tokens)
    layer.write(batch, keys, values)
    out, stats = (
        torch.empty_like(query).contiguous(),
        torch.full((*query.shape[:2], 2), torch.nan, device=query.device),
    )
    kernel = layer.kernel(phase)
    kernel.plan(batch)
    kernel.run(query, layer.pages, out, layer.sinks, stats)
    layer.check(phase, rows, query, out)
    rounded = query.to(torch.float8_e4m3fn) if layer.routes[phase].rounds_queries else query
    torch.testing.assert_close(
        stats[..., 0] + stats[..., 1].log(), layer.expected(rows, rounded)[1], atol=5e-3, rtol=0
    )


@cases(["oracle", "llama", "odd_window", "head80"], Phase, where=lambda library: library.name == "native")
def test_nan_in_tails_and_free_pages_changes_nothing(deploy, phase):
    outputs = []
    for poisoned in (False, True):
        layer = deploy(4096)
        if poisoned:
            layer.fill_with_nan()
        outputs.append(layer.step({phase: ragged_rows(layer, phase)})[1])
    assert torch.equal(*outputs)


@cases(["llama"], Phase)
def test_pages_of_a_request_that_went_nan_harm_no_later_one(deploy, phase):
    layer = deploy(4096)
    pool = list(layer.free_pages)
    batch = layer.batch(PREFILL, [(layer.cached(0), len(pool) * layer.page_size)])
    _, keys, values = layer.projections(batch.num_tokens)
    keys[0::2], keys[1::2], values[0::2], values[1::2] = torch.nan, torch.inf, -torch.inf, torch.nan
    layer.write(batch, keys, values)
    layer.free_pages = pool
    layer.step({phase: ragged_rows(layer, phase)})


@cases(
    ["llama", "window_sinks", "odd_window", "wide_sinks"],
    [PREFILL],
    kv_dtypes=[Dtype.FP8, Dtype.NVFP4, Dtype.FP8_NVFP4],
    where=lambda library: library.name == "native",
)
@pytest.mark.parametrize("scratch_bytes", [1 << 30, 1 << 16], ids=["fits", "too_small"])
def test_prefill_through_scratch_pages(deploy, monkeypatch, phase, scratch_bytes):
    monkeypatch.setattr("fmha_serve.backends.native.expanding.MIN_READS", dict.fromkeys(Dtype, 0))
    monkeypatch.setattr("fmha_serve.backends.native.expanding.SCRATCH_BYTES", scratch_bytes)
    layer = deploy(4096)
    layer.fill_with_nan()
    layer.step({PREFILL: ragged_rows(layer, PREFILL)})


def sharing_rows(layer, new):
    """Two groups, one of which holds a smaller group, and two requests that share nothing."""
    prompt, other_prompt = layer.cached(384), layer.cached(640)
    document = layer.cached(256, after=prompt)
    parents = [prompt, document, other_prompt] * 4 + [None, document, None]
    return [(layer.cached(place * 7 % 40, after=parent), new) for place, parent in enumerate(parents)]


@pytest.fixture
def eager_to_share(monkeypatch):
    monkeypatch.setattr("fmha_serve.backends.native.tiling.MIN_SAVED_BYTES", 0)


@cases(["oracle", "llama", "group3", "wide_sinks", "head80"], [DECODE, VERIFY])
def test_requests_that_share_pages(deploy, eager_to_share, phase):
    layer = deploy(4096)
    layer.step({phase: sharing_rows(layer, QUERY_LENS[phase])})
    assert layer.shared == (layer.platform.library == "native")


@cases(["oracle"], [PREFILL])
@pytest.mark.parametrize("chunks", [[512], [1000, 700], [1024, 300]], ids=["fresh", "unaligned", "aligned"])
def test_oracle_prefixes(deploy, short, phase, chunks):
    layer = deploy(2048)
    request = layer.cached(0)
    for new in map(short, chunks):
        query, out = layer.step({PREFILL: [(request, new)]})
    if len(chunks) > 1:
        forgetful, _ = layer.expected([(request, new)], query, forget_prefix=True)
        assert reference.worst_row_error(out, forgetful) > 4 * layer.bound(PREFILL)


@cases(["oracle"], [PREFILL])
def test_oracle_prefix_beside_fresh(deploy, short, phase):
    layer = deploy(1024)
    request = layer.cached(0)
    layer.step({PREFILL: [(request, short(384))]})
    layer.step({PREFILL: [(request, short(257)), (layer.cached(0), 129)]})


@cases(["oracle"], [PREFILL])
def test_oracle_chunked_equals_unchunked(deploy, short, phase):
    chunks = [short(new) for new in (2048, 2048, 2000)]
    whole, chunked = deploy(6144), deploy(6144)
    inputs = whole.projections(sum(chunks))
    _, expected = whole.step({PREFILL: [(whole.cached(0), sum(chunks))]}, inputs)
    request = chunked.cached(0)
    pieces = zip(*(tensor.split(chunks) for tensor in inputs), strict=True)
    out = torch.cat([chunked.step({PREFILL: [(request, len(piece[0]))]}, piece)[1] for piece in pieces])
    for ours, theirs in ((whole.pages.keys, chunked.pages.keys), (whole.pages.values, chunked.pages.values)):
        assert all(
            torch.equal(a, b)
            for a, b in zip(ours.as_pointers, theirs.as_pointers, strict=True)
            if a is not None
        )
    # Other libraries place their tiles, or split their keys, by the length of the chunk.
    if chunked.platform.library in ("native", "flashinfer_trtllm_gen"):
        assert torch.equal(out, expected)
    else:
        assert reference.worst_row_error(out, expected.float()) <= 2 * EXACT_QUERY_BOUNDS[0]


@cases(["oracle"], [DECODE, VERIFY])
def test_oracle_generation(deploy, short, phase):
    pasts = [short(past) for past in (2047, 16383, 165000, 640)]
    layer = deploy(sum(pasts))
    layer.step({phase: [(layer.cached(past), QUERY_LENS[phase]) for past in pasts]})


@cases(["oracle"])
@pytest.mark.parametrize("generation", [DECODE, VERIFY])
def test_oracle_mixed(deploy, short, phase, generation):
    pasts = [short(past) for past in (640, 16383, 165000)]
    layer = deploy(sum(pasts) + short(16384) + 2 * short(2048))
    layer.step({
        PREFILL: [(layer.cached(short(past)), short(2048)) for past in (0, 16384)],
        generation: [(layer.cached(past), QUERY_LENS[generation]) for past in pasts],
    })  # fmt: skip


@pytest.mark.gpu
@cases(["llama"], Phase)
def test_pages_past_two_to_the_31_elements(deploy, setup, phase):
    """NVFP4's pool is over 2^31 bytes, and so holds over 2^32 values."""
    spec = SHAPES["llama"][0]
    elements_per_token = spec.num_kv_heads * spec.head_dim // (2 if setup[2] is Dtype.NVFP4 else 1)
    layer = deploy(2**31 // elements_per_token + 4096)
    num_pages = len(layer.free_pages)
    layer.free_pages = [page for low in range(1, 65) for page in (low, num_pages + 1 - low)]
    assert layer.pages.keys.data[: num_pages - 64].numel() > 2**31
    rows = ragged_rows(layer, phase)
    inputs = layer.projections(sum(new for _, new in rows))
    layer.step({phase: rows}, inputs)
    # The reference reads the cache, so it would not notice a write that went astray.
    written = [reference.cached_values(layer.pages.keys, r.pages, r.length)[-new:] for r, new in rows]
    assert reference.relative_l2(torch.cat(written), inputs[1].float()) < 0.12
    del layer
    gc.collect()
    torch.cuda.empty_cache()  # other test processes may share the card


def recorded(function):
    """A function that replays this one's CUDA graph, and gives its result."""
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return lambda: graph.replay() or result


def replay_and_check(layer, phase, captured, steps):
    """Captures a padded batch, and replays it for each list of rows, with NaN in the padding."""
    new = QUERY_LENS[phase]
    inputs = layer.projections(captured.num_tokens)
    shares = layer.attention.plan([captured])
    replay = recorded(lambda: layer.attend(*inputs))
    for rows in steps:
        for tensor, fresh in zip(inputs, layer.projections(captured.num_tokens), strict=True):
            tensor.copy_(fresh)[len(rows) * new :] = torch.nan
        assert layer.attention.plan([layer.batch(phase, rows, pad_to=captured.num_requests)]) == shares
        layer.check(phase, rows, inputs[0][: len(rows) * new], replay()[: len(rows) * new])
    assert not layer.pages.keys.as_pointers[0][0].any(), "padding was written to the null page"


@pytest.mark.gpu
@cases(["oracle", "llama", "window_sinks"], [DECODE, VERIFY], where=lambda library: library.capturable)
def test_a_graph_replays_other_lengths(deploy, phase):
    layer, new = deploy(40_000), QUERY_LENS[phase]
    captured = layer.batch(phase, [(layer.cached(3), new)], pad_to=8)
    lengths = ([20_000, 5, 127, 700, 0], [3000] * 3, [40] * 7)
    replay_and_check(layer, phase, captured, [[(layer.cached(n), new) for n in step] for step in lengths])


@pytest.mark.gpu
@cases(["oracle", "llama"], [DECODE, VERIFY], where=lambda library: library.name == "native")
def test_a_graph_replays_other_groups_of_sharers(deploy, eager_to_share, phase):
    layer, new = deploy(40_000), QUERY_LENS[phase]
    captured = replace(layer.batch(phase, [(layer.cached(3), new)], pad_to=16), shared_runs=())
    long_prompt = layer.cached(16_384)
    one_group = [(layer.cached(own, after=long_prompt), new) for own in (0, 900, 31, 64, 5)]
    replay_and_check(layer, phase, captured, [sharing_rows(layer, new), one_group])


@cases(["llama"], [DECODE, VERIFY], where=lambda library: library.pads_steps)
def test_one_padded_step_serves_any_mix_of_requests(deploy, phase):
    layer, new, num_rows = deploy(40_000), QUERY_LENS[phase], 64
    inputs, long = layer.projections(num_rows), 9000 // layer.platform.shrink

    def plan(generating, prompts):
        rows = {phase: [(layer.cached(n), new) for n in generating]}
        rows[PREFILL] = [(layer.cached(cached), length) for cached, length in prompts]
        layer.attention.plan([layer.batch(*each) for each in rows.items()], pad_to=num_rows)
        return rows

    def attend():
        return layer.attend(*inputs)

    plan([0], [(0, 1)])
    replay = recorded(attend) if layer.device == "cuda" else attend
    for step in [([long, 5, 127], [(0, 35), (long, 9)]), ([40], [(70, 2)])]:
        rows = plan(*step)
        sizes = [sum(count for _, count in each) for each in rows.values()]
        for tensor, fresh in zip(inputs, layer.projections(num_rows), strict=True):
            tensor.copy_(fresh)[sum(sizes) :] = torch.nan
        queries, outputs = (each[: sum(sizes)].split(sizes) for each in (inputs[0], replay()))
        for part, query, out in zip(rows.items(), queries, outputs, strict=True):
            layer.check(*part, query, out)
    assert not layer.pages.keys.as_pointers[0][0].any(), "padding was written to the null page"
