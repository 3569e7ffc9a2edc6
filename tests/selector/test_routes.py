import itertools
import re
import shlex
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fmha_serve.backends.registry import libraries, library_for
from fmha_serve.core.case import (
    PAGE_SIZES,
    BlockSparsity,
    Dtype,
    LatentHeads,
    LayerKind,
    LayerSpec,
    Phase,
    Role,
    ScaleOrder,
)
from fmha_serve.core.device import CPU, KNOWN_SMS, Device, describe_gpu
from fmha_serve.core.errors import SetupError
from fmha_serve.kvcache.manager import CachedLayer, KVCacheManager
from fmha_serve.selector.rules import HYBRID_CACHE, MINIMAX_M3_MSA
from fmha_serve.selector.selector import Selector
from tests.selector.routing import FA2, FA3, LLAMA, TRTLLM_GEN, XQA, served_by, set_up

H100 = describe_gpu(90)
KV_DTYPES = [Dtype.BF16, Dtype.FP8, Dtype.NVFP4]


@pytest.mark.parametrize("sm", KNOWN_SMS)
@pytest.mark.parametrize("chain", [None, "-native"])
def test_no_default_order_hides_sdpa_or_rounds_queries_before_blackwell(sm, chain):
    specs = [LLAMA, LayerSpec(16, 1, 128), LayerSpec(64, 8, 64, window=128, has_sinks=True)]
    for kv_dtype, page_size in itertools.product(KV_DTYPES, PAGE_SIZES):
        for route in set_up(chain, describe_gpu(sm), specs, kv_dtype, page_size).routes.routes:
            assert "sdpa" not in (route.library, *route.passed_over)
            assert sm > 90 or not route.rounds_queries


@pytest.mark.parametrize("kv_dtype", KV_DTYPES)
@pytest.mark.parametrize(
    ("device", "library"),
    [
        (CPU, "sdpa"),
        (describe_gpu(100), TRTLLM_GEN),
        (describe_gpu(103), TRTLLM_GEN),
        (describe_gpu(107), "native"),
        *((describe_gpu(sm, flashinfer=False), "native") for sm in KNOWN_SMS),
    ],
    ids=str,
)
def test_default_routes(device, library, kv_dtype):
    assert served_by(set_up(None, device, kv_dtype=kv_dtype)) == [library] * 3


@pytest.mark.parametrize("spec", [LayerSpec(8, 2, 64), LayerSpec(24, 1, 128), LayerSpec(8, 2, 96)])
def test_an_nvfp4_layer_that_trtllm_gen_cannot_decode_goes_whole_to_native(spec):
    assert served_by(set_up(None, describe_gpu(100), [spec], Dtype.NVFP4)) == ["native"] * 3


def test_each_phase_goes_to_the_first_library_that_takes_it_and_says_why():
    prefill, decode, _ = set_up(f"{TRTLLM_GEN},{XQA},{FA3},native", H100).routes.routes
    assert (prefill.library, decode.library) == (FA3, XQA)
    wrong_card = {TRTLLM_GEN: ("needs SM100, SM103 or SM107, not SM90",)}
    assert decode.passed_over == wrong_card
    assert prefill.passed_over == {**wrong_card, XQA: ("serves decode or verify, not prefill",)}


def test_a_route_that_rounds_queries_or_splits_graphs_says_so():
    routes = set_up(f"{XQA},sdpa", H100, kv_dtype=Dtype.FP8, draft_len=0).routes
    assert [(route.library, route.rounds_queries) for route in routes.routes] == [
        ("sdpa", False),
        (XQA, True),
    ]
    assert routes.warnings == ()
    [warning] = set_up("sdpa", H100).routes.warnings
    assert warning.startswith("sdpa cannot run under a CUDA graph")


@pytest.mark.parametrize(
    ("library", "sm", "head_dim"),
    [
        ("native", 90, 72),
        ("native", 90, 512),
        (FA2, 90, 80),
        (FA3, 90, 96),
        (XQA, 90, 80),
        (TRTLLM_GEN, 100, 96),
    ],
)
def test_a_head_size_that_a_library_lacks_is_a_refusal(library, sm, head_dim):
    for route in set_up(f"{library},sdpa", describe_gpu(sm), [LayerSpec(8, 2, head_dim)]).routes.routes:
        assert route.library == "sdpa"
        assert any(
            re.match(f"takes head size .*, not {head_dim}$", why) for why in route.passed_over[library]
        )


@pytest.mark.parametrize(("sm", "library"), [(90, "native"), (100, "sdpa"), (103, "sdpa"), (107, "sdpa")])
def test_a_pinned_layer_ignores_the_chain_where_pins_hold(sm, library):
    manager = set_up("native", describe_gpu(sm), [replace(LLAMA, pinned_library="sdpa"), LLAMA])
    assert served_by(manager) == [library] * 3 + ["native"] * 3


def test_one_error_holds_every_fault_and_every_reason():
    odd = LayerSpec(8, 2, 80, role=Role.DRAFT)
    with pytest.raises(SetupError) as error:
        set_up(FA3, describe_gpu(90, flashinfer=False), [LLAMA, LLAMA, odd, LLAMA], Dtype.FP8)
    layers = ["target layers 0-1, 3", "draft layer 2"]
    for fault, (which, phase) in zip(error.value.faults, itertools.product(layers, Phase), strict=True):
        assert fault.startswith(f"Cannot serve {which} ({phase}, page size 32, fp8 KV cache, SM90)")
        assert "flashinfer is not installed" in fault and "not fp8 (--kv_cache_dtype bf16)" in fault
        assert ("serves prefill, not" in fault) == (phase is not Phase.PREFILL)
        assert ("takes head size" in fault) == ("draft" in which)
        assert fault.endswith(f"\nFix: export TLLM_FMHA_LIBS={FA3},native")


NAMES = [*libraries(), "fallback", "flashinfer", "prims_ts"]
chains = st.one_of(
    st.lists(st.sampled_from(names), max_size=4).map(",".join)
    for names in (NAMES, [sign + name for sign in "+-" for name in NAMES])
)
devices = st.just(CPU) | st.builds(
    Device, st.sampled_from([107, 75, *KNOWN_SMS]), st.frozensets(st.sampled_from(["triton", "flashinfer"]))
)


def of_kind(spec, kind):
    differences = {
        LayerKind.MLA: {"num_kv_heads": 1, "head_dim": 576, "latent": LatentHeads(512, 128, 128)},
        LayerKind.SPARSE: {"sparsity": BlockSparsity(128, 128, 16)},
        LayerKind.RECURRENT: {"num_kv_heads": spec.num_heads, "conv_taps": 4},
    }
    return replace(spec, kind=kind, **differences.get(kind, {}))


@st.composite
def models(draw):
    dtype = draw(st.sampled_from([Dtype.BF16, Dtype.BF16, Dtype.FP16, Dtype.FP32]))
    specs = st.builds(
        LayerSpec,
        num_heads=st.sampled_from([2, 16, 48, 128]),
        num_kv_heads=st.sampled_from([1, 2]),
        head_dim=st.sampled_from([128, 128, 64, 72, 80, 256, 512]),
        dtype=st.just(dtype),
        role=st.sampled_from(Role),
        window=st.sampled_from([None, 128]),
        has_sinks=st.booleans(),
        pinned_library=st.sampled_from([None] * 5 + ["sdpa"]),
    )
    kinds = st.sampled_from([LayerKind.GQA] * 6 + [*LayerKind])
    distinct = draw(st.lists(st.builds(of_kind, specs, kinds), min_size=1, max_size=2))
    pairs = st.tuples(st.sampled_from(distinct), st.sampled_from([dtype, Dtype.NVFP4, *Dtype]))
    return [CachedLayer(i, *pair) for i, pair in enumerate(draw(st.lists(pairs, min_size=1, max_size=3)))]


def pasted(fixes, chain, device):
    """The chain and device after an operator has run these lines in a shell."""
    for fix in fixes:
        match shlex.split(fix):
            case ["unset", "TLLM_FMHA_LIBS"]:
                chain = None
            case ["export", assignment] if assignment.startswith("TLLM_FMHA_LIBS="):
                chain = assignment.partition("=")[2]
            case ["pip", "install", requirement]:
                device = replace(device, packages=device.packages | {re.match("[a-z]+", requirement)[0]})
            case _:
                pytest.fail(f"not a line to paste: {fix}")
    return chain, device


def assert_complete(manager, draft_len):
    phases = [Phase.PREFILL, Phase.DECODE, *([Phase.VERIFY] if draft_len else [])]
    for layer in manager.layers:
        routes = [route for route in manager.routes.routes if layer.index in route.layers]
        assert [route.case.phase for route in routes] == phases
        assert len({route.scale_order for route in routes}) == 1
        for route in routes:
            case, library = route.case, library_for(route.library, route.case)
            assert (case.layer, case.kv_dtype) == (layer.spec, layer.kv_dtype)
            assert not list(library.refusals(case))
            is_nvfp4 = case.kv_dtype.of_values is Dtype.NVFP4
            assert route.scale_order in (library.scale_orders if is_nvfp4 else [ScaleOrder.LINEAR])
            if case.device.sm == 107 and route.library != "sdpa" and case.layer.kind is LayerKind.GQA:
                assert (route.library == TRTLLM_GEN) == (case.page_size == 128)


@settings(max_examples=250)
@given(chains, devices, models(), st.sampled_from([128, *PAGE_SIZES]), st.sampled_from([0, 3]), st.booleans())
def test_setup_routes_every_case_or_fails_with_fixes_that_work(chain, device, layers, page, draft_len, is_m3):
    def faults_with(chain, device):
        selector = Selector(chain, frozenset([HYBRID_CACHE, MINIMAX_M3_MSA] if is_m3 else []))
        try:
            assert_complete(KVCacheManager(layers, page, device, selector, draft_len), draft_len)
        except SetupError as error:
            assert error.faults
            return {fault.partition("): ")[0]: fault for fault in error.faults}
        return {}

    faults = faults_with(chain, device)
    fixes = re.findall(r"^Fix: (.*)$", "\n".join(faults.values()), re.MULTILINE)
    hopeless = {case for case, fault in faults.items() if "\nFix: " not in fault}
    assert faults_with(*pasted(fixes, chain, device)).keys() == hopeless
    for case in hopeless:
        assert "No value of TLLM_FMHA_LIBS helps" in faults[case]
    if hopeless:
        assert all(hopeless <= faults_with(name, device).keys() for name in libraries())
