import pytest
from hypothesis import given
from hypothesis import strategies as st

from fmha_serve.backends.registry import libraries
from fmha_serve.core.device import describe_gpu
from fmha_serve.core.errors import ConfigError, SetupError
from fmha_serve.selector.chain import parse_chain
from fmha_serve.selector.selector import Selector
from tests.selector.routing import FA2, FA3, LLAMA, TRTLLM_GEN, XQA, served_by, set_up

KNOWN, DEFAULT = ["a", "b", "c", "opt_in"], ["a", "b", "c"]


@pytest.mark.parametrize(
    ("text", "order"),
    [
        *((blank, "a b c") for blank in (None, "", "  ", ",", " , ,")),
        ("c,a", "c a"),
        (" c ,, a, ", "c a"),
        ("c,a,c", "c a"),
        ("-a", "b c"),
        ("-opt_in", "a b c"),
        ("-a,-b,-c", ""),
        ("+opt_in,+c", "opt_in c a b"),
        ("+c,-a", "c b"),
        ("+b,-b", "a c"),
        ("-b,+b", "b a c"),
        ("fp4_mla,c", "c"),
        ("+fp4_mla,-gqa_decode", "a b c"),
    ],
)
def test_the_order_that_a_value_gives(text, order):
    assert parse_chain(text, KNOWN).order(DEFAULT) == tuple(order.split())


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("native,-sdpa", "mixes an exact list with changes"),
        ("+sdpa,native", "mixes an exact list with changes"),
        ("+", "no library after it"),
        ("-sdpa,-", "no library after it"),
        ("nativ", "'nativ'. Did you mean 'native'"),
        ("+falback", "'falback'. Did you mean 'fallback'"),
        ("-flashinfer_trtllmgen", f"Did you mean '{TRTLLM_GEN}'"),
        ("SDPA", "'SDPA'. Did you mean 'sdpa'"),
        ("prim_ts", "Did you mean 'prims_ts'"),
        ("zzz", "'zzz'. The libraries are: native, "),
    ],
)
def test_a_bad_value_names_the_variable_and_the_cause(text, words):
    with pytest.raises(ConfigError, match=f"^TLLM_FMHA_LIBS.*{words}") as error:
        Selector(text)
    assert isinstance(error.value, ValueError)


@pytest.mark.parametrize(
    ("text", "order"),
    [
        ("fallback,sdpa,native", ["native", "sdpa"]),
        ("-fallback", [XQA, FA2]),
        ("flashinfer", [TRTLLM_GEN, XQA, FA3, FA2, "flashinfer_mla"]),
        (f"{FA2},flashinfer", [FA2, TRTLLM_GEN, XQA, FA3, "flashinfer_mla"]),
        (f"-flashinfer,+{FA2}", [FA2, "native"]),
    ],
)
def test_aliases(text, order):
    assert list(parse_chain(text, libraries()).order(["native", XQA, FA2])) == order


@given(st.lists(st.sampled_from(KNOWN)) | st.lists(st.sampled_from([s + n for s in "+-" for n in KNOWN])))
def test_a_chain_prints_as_a_value_that_gives_it_again(items):
    chain = parse_chain(",".join(items), KNOWN)
    assert parse_chain(str(chain), KNOWN) == chain


def test_tensorrt_llms_own_default_list_starts_and_reports_each_foreign_name_once():
    foreign = [
        "fp4_mla", "triton_custom_mask", "cute_dsl_mla", "flashinfer_sparse_mla", "prims_ts_block_sparse",
        "prims_ts_sparse_mla", "prims_ts_dsa_sparse_mla", "gqa_kv_replica_fused", "gqa_kv_replica",
        "gqa_split_kv", "gqa_segmented", "gqa_decode", "msa_sparse_gqa",
    ]  # fmt: skip
    manager = set_up(",".join([*foreign, *foreign, TRTLLM_GEN, "fallback"]), describe_gpu(90), [LLAMA] * 2)
    assert served_by(manager) == ["native"] * 3
    for name, warning in zip(foreign, manager.routes.warnings, strict=True):
        assert f"names {name}, which only TensorRT-LLM has" in warning


def test_an_exact_list_of_foreign_names_does_not_become_the_default():
    with pytest.raises(SetupError, match=r"Fix: export TLLM_FMHA_LIBS=native\b"):
        set_up("gqa_decode", describe_gpu(90))
