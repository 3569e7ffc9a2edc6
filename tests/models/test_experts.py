"""Both paths against a token-by-token reference. Without a GPU, Triton's interpreter runs the kernels."""

import math

import pytest
import torch

pytest.importorskip("triton")

from fmha_serve.core.errors import ConfigError
from fmha_serve.models import gpu_experts
from fmha_serve.models.experts import Stack, TorchExperts
from fmha_serve.models.feed_forward_spec import SWIGLU, ClampedSwiGlu, ExpertsSpec, Groups, Routing, Situ
from fmha_serve.models.gpu_experts import GpuExperts
from fmha_serve.models.products import packed_tilings
from fmha_serve.models.products.linear import Norm
from fmha_serve.models.products.packing import pack
from fmha_serve.models.routing import Router
from tests.models.random_matrices import DEVICE, assert_close, normal, random_matrix

DTYPE = torch.bfloat16 if DEVICE == "cuda" else torch.float16  # the interpreter has no BF16

# The routing, the activation, the format, and the number of experts without and with a GPU.
FAMILIES = {
    "qwen": (Routing(3), SWIGLU, "plain", 6, 128),
    "gpt-oss": (Routing(2, has_bias=True), ClampedSwiGlu(1.5), "mxfp4", 4, 32),
    "v2": (Routing(2, renormalises=False, scale=3.0, groups=Groups(3, 1, 1)), SWIGLU, "fp8-rows", 9, 60),
    "r1": (
        Routing(2, "sigmoid", scale=2.5, groups=Groups(4, 2), correction="b"),
        SWIGLU,
        "fp8-blocks",
        12,
        256,
    ),
    "small-groups": (Routing(2, "sigmoid", groups=Groups(4, 2), correction="b"), SWIGLU, "plain", 8, 8),
    "m3": (
        Routing(2, "sigmoid", scale=2.0, correction="b", in_fp32=True),
        ClampedSwiGlu(1.5),
        "nvfp4",
        5,
        128,
    ),
    "k3": (Routing(2, "sigmoid", correction="b"), Situ(1.0, 2.0), "mxfp8", 5, 896),
}


@pytest.fixture(autouse=True)
def sms_without_a_gpu(monkeypatch):
    if DEVICE == "cpu":  # with so few, some of the small matrices are cut into slices and some are not
        monkeypatch.setattr(packed_tilings, "num_sms", lambda: 8)


def make_parts(family):
    torch.manual_seed(0)
    routing, activation, name, *counts = FAMILIES[family]
    experts, outer, inner = (counts[1], 1056, 352) if DEVICE == "cuda" else (counts[0], 160, 32)
    router = Router(
        routing,
        normal(experts, outer, dtype=torch.float32 if routing.in_fp32 else DTYPE, size=outer**-0.5),
        normal(experts) if routing.has_bias else None,
        normal(experts, size=0.2) if routing.correction else None,
    )
    gate_up, down = (
        Stack(
            random_matrix(name, experts, outputs, inputs, dtype=DTYPE),
            normal(experts, outputs, dtype=DTYPE) if routing.has_bias else None,
        )
        for outputs, inputs in [(2 * inner, outer), (outer, inner)]
    )
    return router, gate_up, down, activation


def on_kernels(router, gate_up, down, activation):
    return GpuExperts(router, pack(*gate_up), pack(*down), activation, DTYPE)


def run(experts, values, norm=None):
    residual = values.clone()
    normed, choice = experts.route(residual, norm)
    normed_before = normed.clone()
    experts.add_to(residual, normed, choice)
    return residual, normed_before


def reference_choice(router, token):
    """The chosen experts with their weights, or None where rounding could change the choice."""
    routing = router.routing
    logits = router.weight.double() @ token + (0 if router.bias is None else router.bias)
    scores = logits.softmax(0) if routing.scores == "softmax" else logits.sigmoid()
    merits = (scores + (0 if router.correction is None else router.correction)).tolist()
    groups, margins = routing.groups or Groups(1, 1, 1), []

    def best(items, count, merit):
        ranked = sorted(items, key=merit, reverse=True)
        margins.extend(merit(ranked[count - 1]) - merit(other) for other in ranked[count : count + 1])
        return ranked[:count]

    size = len(merits) // groups.count
    kept = best(
        [range(first, first + size) for first in range(0, len(merits), size)],
        groups.kept,
        lambda group: sum(sorted(merits[each] for each in group)[-groups.ranked_by :]),
    )
    chosen = best([each for group in kept for each in group], routing.top_k, merits.__getitem__)
    weights = scores[chosen] / (scores[chosen].sum() if routing.renormalises else 1) * routing.scale
    return dict(zip(chosen, weights, strict=True)) if min(margins) > 2e-5 else None


def reference_expert(gate_up, down, activation, expert, token):
    def multiply(stack, x):
        return stack.matrix[expert].decode().double() @ x + (0 if stack.bias is None else stack.bias[expert])

    gate, up = multiply(gate_up, token).chunk(2)
    if isinstance(activation, ClampedSwiGlu):
        gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
        return multiply(down, (up + 1) * gate / (1 + (-1.702 * gate).exp()))
    if isinstance(activation, Situ):
        a, b = activation.gate_limit, activation.up_limit
        return multiply(down, a * (gate / a).tanh() * gate.sigmoid() * b * (up / b).tanh())
    return multiply(down, gate * gate.sigmoid() * up)


@pytest.mark.parametrize("tokens", [1, 3, *(pytest.param(n, marks=pytest.mark.gpu) for n in (2, 700, 5000))])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_token_gets_the_weighted_sum_of_its_experts(family, tokens):
    router, *expert_parts = parts = make_parts(family)
    values = normal(tokens, router.weight.shape[1], dtype=DTYPE, size=0.5)
    norm = Norm(normal(values.shape[1]), 0.1)
    for experts in (on_kernels(*parts), TorchExperts(*parts)):
        residual, normed = run(experts, values, norm)
        wide = values.double()
        assert_close(normed, wide / (wide.square().mean(1, keepdim=True) + 0.1).sqrt() * norm.weight, "")
        rows = range(tokens - 1, -1, -math.ceil(tokens / 12))
        choices = {row: choice for row in rows if (choice := reference_choice(router, normed[row].double()))}
        assert len(choices) > len(rows) / 2
        exact = [
            wide[row]
            + sum(w * reference_expert(*expert_parts, e, normed[row].double()) for e, w in choice.items())
            for row, choice in choices.items()
        ]
        assert_close(residual[list(choices)], torch.stack(exact), FAMILIES[family][2])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter computes with numpy
@pytest.mark.parametrize("tokens", [2, 4, pytest.param(700, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family", ["gpt-oss", "r1"])
def test_garbage_in_some_rows_changes_no_bit_of_the_others(family, tokens):
    router, *_ = parts = make_parts(family)
    experts, values = on_kernels(*parts), normal(tokens, router.weight.shape[1], dtype=DTYPE)
    clean, _ = run(experts, values)
    values[::4], values[2::4, 0] = math.nan, math.inf
    assert torch.equal(run(experts, values)[0][1::2], clean[1::2])


def test_a_lone_token_gets_the_same_from_a_choice_made_beforehand(monkeypatch):
    router, *_ = parts = make_parts("gpt-oss")
    experts, token = on_kernels(*parts), normal(1, router.weight.shape[1], dtype=DTYPE)
    chosen_in_passing, _ = run(experts, token)
    monkeypatch.setattr(gpu_experts, "QUICK_CHOICE", 0)
    assert experts.route(token, None)[1].experts is not None
    assert_close(run(experts, token)[0], chosen_in_passing.double(), "mxfp4")


@pytest.mark.parametrize(
    ("dtype", "width", "fix"), [(torch.float32, 32, "Set dtype to bfloat16"), (DTYPE, 36, "multiples of 8")]
)
def test_what_the_kernels_cannot_run_is_refused(dtype, width, fix):
    router, *stacks, _ = make_parts("qwen")
    with pytest.raises(ConfigError, match=fix):
        gpu_experts.load_gpu_experts(router, iter(stacks), ExpertsSpec(6, width, router.routing), 160, dtype)


@pytest.mark.parametrize(
    "routing", [Routing(9), Routing(2, groups=Groups(3, 1)), Routing(3, groups=Groups(4, 1))]
)
def test_a_choice_that_cannot_be_made_is_refused(routing):
    with pytest.raises(ConfigError, match=r"config\.json"):
        ExpertsSpec(8, 32, routing)


@pytest.mark.parametrize("tokens", [2, 4, pytest.param(700, marks=pytest.mark.gpu)])
def test_the_parts_of_ranks_that_hold_some_experts_add_up(tokens):
    router, *stacks, activation = parts = make_parts("gpt-oss")
    count, values = len(router.weight), normal(tokens, router.weight.shape[1], dtype=DTYPE)
    total = torch.zeros_like(values, dtype=torch.float64)
    for held in (range(1), range(1, count)):
        own = slice(held.start, held.stop)
        gate_up, down = (pack(matrix[own], bias[own]) for matrix, bias in stacks)
        experts, part = GpuExperts(router, gate_up, down, activation, DTYPE, held), torch.zeros_like(values)
        experts.add_to(part, *experts.route(values, None))
        has_none = ~torch.isin(router(values)[0], torch.tensor(held, device=DEVICE)).any(1)
        assert not part[has_none].any()
        total += part
    whole, plain = torch.zeros_like(values), TorchExperts(*parts)
    plain.add_to(whole, *plain.route(values, None))
    assert_close(total.to(DTYPE), whole.double(), "mxfp4")


def test_one_expert_can_take_every_token():
    router, *_ = parts = make_parts("qwen")
    experts, token = on_kernels(*parts), normal(1, router.weight.shape[1], dtype=DTYPE)
    many, _ = run(experts, token.repeat(300 if DEVICE == "cuda" else 5, 1))
    assert torch.equal(many, many[:1].expand_as(many))
    assert_close(many[:1], run(TorchExperts(*parts), token)[0].double(), "plain")


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 64])
def test_a_graph_routes_anew_at_each_replay(tokens):
    router, *_ = parts = make_parts("qwen")
    experts, values = on_kernels(*parts), normal(tokens, router.weight.shape[1], dtype=DTYPE)

    def three_layers():
        residual = values.clone()
        for _ in range(3):
            experts.add_to(residual, *experts.route(residual, norm))
        return residual

    norm, graph = Norm(normal(values.shape[1]), 0.1), torch.cuda.CUDAGraph()
    three_layers()
    with torch.cuda.graph(graph):
        replayed = three_layers()
    for _ in range(20):
        values.normal_()
        graph.replay()
        assert torch.equal(replayed, three_layers())
