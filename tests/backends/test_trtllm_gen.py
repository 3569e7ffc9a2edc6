"""What the conformance suite does not ask of trtllm-gen, and that its double can tell wrong from right."""

from dataclasses import replace

import pytest
import torch

from fmha_serve.backends.flashinfer import TrtllmGen
from fmha_serve.backends.probe import Probe
from fmha_serve.core.batch import BatchLimits
from fmha_serve.core.case import AttentionCase, Dtype, LayerSpec, Phase, ScaleOrder
from fmha_serve.core.errors import SetupError
from fmha_serve.core.routes import Route
from fmha_serve.kvcache.manager import CachedLayer, KVCacheManager
from fmha_serve.selector.attention import RoutedAttention
from fmha_serve.selector.selector import Selector
from tests.backends import reference, trtllm_gen_double
from tests.backends.deployed import DRAFT_LEN, LIMITS, Deployed
from tests.backends.platforms import Platform, gpu_on_cpu

PREFILL, DECODE, VERIFY = Phase
NEW_TOKENS = {PREFILL: 9, DECODE: 1, VERIFY: 1 + DRAFT_LEN}
KV_DTYPES = [Dtype.BF16, Dtype.FP8, Dtype.NVFP4]
LAYER = LayerSpec(8, 2, 128, window=100, has_sinks=True)


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    return trtllm_gen_double.install(monkeypatch)


def deploy(kv_dtype, layer=LAYER, **options):
    return Deployed(Platform(TrtllmGen.name, gpu_on_cpu(100)), layer, kv_dtype, 32, 2048, **options)


def default_attention(sm, kv_dtype):
    manager = KVCacheManager(
        [CachedLayer(0, LAYER, kv_dtype)], 128, gpu_on_cpu(sm), Selector(None), DRAFT_LEN
    )
    return RoutedAttention(manager, LIMITS)


def case_of(layer, phase, kv_dtype):
    return AttentionCase(layer, phase, 32, kv_dtype, gpu_on_cpu(100), 1 + DRAFT_LEN * (phase is VERIFY))


@pytest.mark.parametrize("sm", [100, 103, 107])
@pytest.mark.parametrize("kv_dtype", KV_DTYPES)
def test_the_default_routes_pass_the_self_test_and_say_when_they_round(launches, sm, kv_dtype):
    attention = default_attention(sm, kv_dtype)
    attention.self_test()
    for row, launch in zip(attention.report()["routes"], launches, strict=True):
        [call] = launch.args
        assert (row["library"], call.is_context) == (TrtllmGen.name, row["phase"] == PREFILL)
        assert row["rounds_queries"] == (call.query.dtype == torch.float8_e4m3fn)


def swap_block_scales(call):
    call.key_block_scales, call.value_block_scales = call.value_block_scales, call.key_block_scales


FAULTS = {
    "no key scale": (Dtype.FP8, lambda call: setattr(call, "bmm1_scale", LAYER.softmax_scale)),
    "no value scale": (Dtype.FP8, lambda call: setattr(call, "bmm2_scale", 1.0)),
    "value scale twice": (Dtype.NVFP4, lambda call: setattr(call, "bmm2_scale", 2.9)),
    "block scales swapped": (Dtype.NVFP4, swap_block_scales),
    "window one too wide": (Dtype.BF16, lambda call: setattr(call, "window_left", LAYER.window)),
    "no sinks": (Dtype.BF16, lambda call: setattr(call, "attention_sinks", None)),
}


@pytest.mark.parametrize("phase", Phase)
@pytest.mark.parametrize("fault", FAULTS)
def test_the_double_follows_its_arguments_into_a_planted_fault(launches, monkeypatch, fault, phase):
    kv_dtype, plant = FAULTS[fault]
    layer = deploy(kv_dtype)
    layer.step({phase: [(layer.cached(150), NEW_TOKENS[phase])]})
    run = trtllm_gen_double.run
    monkeypatch.setattr(trtllm_gen_double, "run", lambda call: (plant(call), run(call)))
    with pytest.raises(AssertionError) as failure:
        layer.step({phase: [(layer.cached(150), NEW_TOKENS[phase])]})
    assert failure.traceback[-1].name == "check"


def test_value_scales_in_linear_order_stop_the_start_up(monkeypatch):
    monkeypatch.setattr(TrtllmGen, "scale_orders", (ScaleOrder.LINEAR,))
    with pytest.raises(SetupError) as error:
        default_attention(100, Dtype.NVFP4).self_test()
    assert ["is wrong" in fault for fault in error.value.faults] == [True] * 3


def test_16_bit_queries_over_nvfp4_find_no_cubin(monkeypatch):
    monkeypatch.setattr(TrtllmGen, "rounds_queries", lambda self, case: False)
    with pytest.raises(SetupError, match="Unsupported out_dtype"):
        default_attention(100, Dtype.NVFP4).self_test()


def test_nan_in_the_tail_of_a_last_page_reaches_only_its_own_request():
    layer = deploy(Dtype.BF16)
    layer.fill_with_nan()
    batch = layer.batch(DECODE, [(layer.cached(31), 1), (layer.cached(40), 1)])
    layer.attention.plan([batch])
    full, partial = layer.attend(*layer.projections(2))
    assert full.isfinite().all() and partial.isnan().all()


@pytest.mark.parametrize(("kv_dtype", "phase"), [(Dtype.FP8, PREFILL), *((Dtype.NVFP4, p) for p in Phase)])
def test_queries_beyond_fp8_saturate(launches, kv_dtype, phase):
    layer = deploy(kv_dtype)
    layer.attention.plan([layer.batch(phase, [(layer.cached(50), NEW_TOKENS[phase])])])
    query, keys, values = layer.projections(NEW_TOKENS[phase])
    query[..., :4] = torch.tensor([500, -1e30, torch.inf, torch.nan])
    assert layer.attend(query, keys, values).isfinite().all()
    assert launches[-1].args[0].query[0, 0, :4].tolist() == [448, -448, 448, 0]


@pytest.mark.parametrize("size", [1e-3, 1e3])
def test_fp8_output_keeps_values_of_any_size_that_the_value_scale_describes(size):
    layer = deploy(Dtype.NVFP4, scales=(1.0, size / 64))
    query, keys, values = layer.projections(40)
    layer.step({PREFILL: [(layer.cached(0), 40)]}, (query, keys, values * size))


@pytest.mark.parametrize("phase", [DECODE, VERIFY])
@pytest.mark.parametrize("kv_dtype", [Dtype.BF16, Dtype.FP8])
def test_a_recorded_launch_serves_later_plans_as_a_graph_would(launches, kv_dtype, phase):
    """A graph keeps a launch's host values and addresses, and so does the record."""
    layer, new = deploy(kv_dtype, replace(LAYER, window=None)), NEW_TOKENS[phase]
    query, keys, values = layer.projections(4 * new)
    layer.attention.plan([layer.batch(phase, [(layer.cached(3), new)], pad_to=4)])
    out = layer.attend(query, keys, values)
    [replay] = launches
    for lengths in ([900, 1, 127], [40] * 4):
        rows = [(layer.cached(length), new) for length in lengths]
        query.copy_(layer.normal(*query.shape))
        layer.attention.plan([layer.batch(phase, rows, pad_to=4)])
        replay()
        layer.check(phase, rows, query[: len(rows) * new], out[: len(rows) * new])


@pytest.mark.parametrize("phase", Phase)
def test_the_buffers_hold_a_batch_at_the_limits_and_then_one_from_a_smaller_pool(phase):
    limits = BatchLimits(max_requests=40, max_tokens=339, max_seq_len=301)
    case = case_of(LayerSpec(8, 1, 256), phase, Dtype.BF16)
    longest = 300 if phase is PREFILL else case.query_len
    kernel = TrtllmGen().build(case, limits)
    for requests in ([(301 - longest, longest)] + [(5, case.query_len)] * 39, [(2, case.query_len)]):
        probe = Probe(Route(case, (0,), TrtllmGen.name), requests)
        kernel.plan(probe.batch)
        out = probe.run(kernel)
        assert probe.error(out) < 0.005
        with_stats = torch.empty_like(out)
        kernel.run(probe.query, probe.layers[0], with_stats, stats=torch.empty(*out.shape[:2], 2))
        assert reference.relative_l2(with_stats, out.float()) == 0


@pytest.mark.parametrize(
    ("layer", "kv_dtype", "refused", "reason"),
    [
        (LayerSpec(8, 2, 96), Dtype.BF16, [PREFILL, DECODE, VERIFY], "head size 64, 128 or 256"),
        (LayerSpec(8, 2, 64), Dtype.NVFP4, [PREFILL, DECODE, VERIFY], "nvfp4 at head size 128 or 256"),
        (LAYER, Dtype.FP8_NVFP4, [PREFILL, DECODE, VERIFY], "not fp8_nvfp4"),
        (LayerSpec(24, 1, 128), Dtype.NVFP4, [PREFILL, DECODE, VERIFY], "up to 16 query heads"),
        (LayerSpec(24, 1, 128, Dtype.FP16), Dtype.FP8, [DECODE, VERIFY], "up to 16 query heads"),
        (LayerSpec(24, 1, 128), Dtype.FP8, [], ""),
        (LayerSpec(32, 1, 128), Dtype.NVFP4, [], ""),
    ],
)
def test_shapes_without_a_cubin_are_refused(layer, kv_dtype, refused, reason):
    refusals = {phase: list(TrtllmGen().refusals(case_of(layer, phase, kv_dtype))) for phase in Phase}
    assert [phase for phase in Phase if refusals[phase]] == refused
    assert all(reason in refusals[phase][0].reason for phase in refused)
