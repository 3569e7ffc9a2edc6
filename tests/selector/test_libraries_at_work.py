"""Libraries from other packages, the start-up self-test, and the count of calls."""

from dataclasses import replace

import pytest
import torch

from fmha_serve.backends.registry import libraries
from fmha_serve.backends.sdpa import Sdpa
from fmha_serve.backends.sdpa.kernel import SdpaKernel
from fmha_serve.core.batch import Batch, BatchLimits
from fmha_serve.core.case import Dtype, LayerSpec, Phase, ScaleOrder
from fmha_serve.core.device import CPU
from fmha_serve.core.errors import ConfigError, SetupError
from fmha_serve.selector.attention import RoutedAttention
from fmha_serve.selector.selector import Selector
from tests.selector.routing import served_by, set_up

LAYER = LayerSpec(4, 2, 32, window=100, has_sinks=True)
LIMITS = BatchLimits(max_requests=4, max_tokens=512, max_seq_len=2048)


class DecodeOnly(Sdpa):
    name = "decode_only"
    phases = (Phase.DECODE,)
    scale_orders = (ScaleOrder.INTERLEAVED,)


class LinearOnly(Sdpa):
    name = "linear_only"
    scale_orders = (ScaleOrder.LINEAR,)


def test_an_entry_point_library_serves_only_when_the_chain_names_it(install):
    install(f"{__name__}:DecodeOnly")
    assert served_by(set_up(None, CPU, [LAYER])) == ["sdpa"] * 3
    manager = set_up("+decode_only", CPU, [LAYER])
    assert served_by(manager) == ["sdpa", "decode_only", "sdpa"]
    RoutedAttention(manager, LIMITS).self_test()


@pytest.mark.parametrize(
    ("target", "words"),
    [
        ("no_such_module:Library", "no_such_module:Library does not load"),
        ("fmha_serve.backends.library:FmhaLibrary", "FmhaLibrary does not load"),
        ("fmha_serve.backends.sdpa:Sdpa", "takes the name of the attention library 'sdpa'"),
    ],
)
def test_a_broken_entry_point_is_an_error_and_is_not_skipped(install, target, words):
    install(target)
    with pytest.raises(ConfigError, match=words):
        Selector(None)


def test_all_phases_of_a_layer_agree_on_one_scale_order(install):
    install(f"{__name__}:DecodeOnly", f"{__name__}:LinearOnly")
    routes = set_up("decode_only,sdpa", CPU, [LAYER], Dtype.NVFP4).routes.routes
    assert [route.scale_order for route in routes] == [ScaleOrder.INTERLEAVED] * 3
    manager = set_up("decode_only,linear_only", CPU, [LAYER], Dtype.NVFP4)
    assert served_by(manager) == ["linear_only"] * 3
    assert "cannot read the linear block scales" in manager.routes.routes[1].passed_over["decode_only"][0]


def changed_side(pages, side, **changes):
    return replace(pages, **{side: replace(getattr(pages, side), **changes)})


class FaultyKernel(SdpaKernel):
    def __init__(self, case, fault):
        if fault == "build":
            raise OSError("nvcc is missing")
        window = {"window one too wide": LAYER.window + 1, "no window": None}.get(fault, LAYER.window)
        super().__init__(replace(case, layer=replace(case.layer, window=window)))
        self.fault = fault

    def run(self, query, pages, out, sinks=None, stats=None):
        match self.fault:
            case "run":
                raise RuntimeError("no kernel image")
            case "no key scale":
                pages = changed_side(pages, "keys", scale=1.0)
            case "values 2% off":
                pages = changed_side(pages, "values", scale=pages.values.scale * 1.02)
            case "scale order":
                pages = changed_side(pages, "values", scale_order=ScaleOrder.INTERLEAVED)
            case "no sinks":
                sinks = None
            case "fp8 queries":
                query = query.to(torch.float8_e4m3fn).to(query.dtype)
            case "last token unwritten":
                out[:-1] = self.result(query, pages, sinks)[:-1]
                return
        out.copy_(self.result(query, pages, sinks))

    def result(self, query, pages, sinks):
        out = query.new_empty(query.shape)
        super().run(query, pages, out, sinks)
        return out


def start_with(fault, monkeypatch, *, admits_rounding=False, limits=LIMITS):
    class Faulty(LinearOnly):
        name = "faulty"

        def build(self, case, limits):
            return FaultyKernel(case, fault)

        def rounds_queries(self, case):
            return admits_rounding

    monkeypatch.setitem(libraries(), Faulty.name, Faulty())
    RoutedAttention(set_up("+faulty", CPU, [LAYER], Dtype.NVFP4), limits).self_test()


SUBTLE_FAULTS = [
    "no key scale", "values 2% off", "scale order", "no sinks", "no window", "window one too wide",
    "fp8 queries", "last token unwritten",
]  # fmt: skip


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("build", "fails to build or run: OSError: nvcc is missing"),
        ("run", "fails to build or run: RuntimeError: no kernel image"),
        *((fault, "is wrong: its relative error is") for fault in SUBTLE_FAULTS),
    ],
)
def test_the_self_test_stops_every_route_of_a_faulty_library(monkeypatch, fault, words):
    with pytest.raises(SetupError) as error:
        start_with(fault, monkeypatch)
    for phase, message in zip(Phase, error.value.faults, strict=True):
        assert message.startswith(f"faulty, the route for target layer 0 ({phase},")
        assert words in message and message.endswith("TLLM_FMHA_LIBS=-faulty")


@pytest.mark.parametrize("limits", [LIMITS, BatchLimits(max_requests=1, max_tokens=4, max_seq_len=8)])
def test_the_self_test_passes_a_right_library_and_one_that_admits_to_rounding(monkeypatch, limits):
    start_with(None, monkeypatch, limits=limits)
    start_with("fp8 queries", monkeypatch, admits_rounding=True, limits=limits)


def test_calls_count_layers_times_steps_for_each_route():
    manager = set_up(None, CPU, [LAYER, replace(LAYER, window=None), LAYER])
    attention = RoutedAttention(manager, LIMITS)
    attention.self_test()

    def calls():
        return [row["calls"] for row in attention.report()["routes"]]

    assert calls() == [0] * 6
    prefill = Batch.of(Phase.PREFILL, 32, [5, 7], [5, 7], [[1], [2]])
    decode = Batch.of(Phase.DECODE, 32, [1], [9], [[3]])
    for step in ([prefill], [prefill, decode], [decode], [decode]):
        attention.plan([replace(batch, group=group) for batch in step for group in (0, 1)])
    assert calls() == [4, 6, 0, 2, 3, 0]
    attention.reset_calls()
    assert calls() == [0] * 6
