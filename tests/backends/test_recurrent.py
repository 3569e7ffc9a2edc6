"""Both libraries for recurrent layers, against delta attention over whole sequences in FP64."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from fmha_serve.backends.recurrent.probe import RecurrentProbe
from fmha_serve.backends.recurrent.query import DeltaQuery, DeltaWeights
from fmha_serve.backends.registry import library_for
from fmha_serve.core.batch import NULL_PAGE, STATE_PAGE_SIZE, Batch, BatchLimits, PaddedStep
from fmha_serve.core.case import AttentionCase, Dtype, LayerKind, LayerSpec, Phase
from fmha_serve.core.device import detect_device
from fmha_serve.core.routes import Route
from fmha_serve.core.tensors import TORCH_DTYPES
from fmha_serve.kvcache.layout import PoolLayout
from fmha_serve.kvcache.pools import allocate_pools
from tests.backends.platforms import gpu_on_cpu

ON_GPU = torch.cuda.is_available()
DEVICE = detect_device() if ON_GPU else gpu_on_cpu(90)
DTYPE = Dtype.BF16 if ON_GPU else Dtype.FP16  # the interpreter has no BF16 arithmetic
LIMITS = BatchLimits(max_requests=8, max_tokens=8192, max_seq_len=1 << 16)
MAX_ERROR = 0.003 if ON_GPU else 0.001  # rounding the output to BF16 alone gives 0.0017
LIBRARIES = ["native", "sdpa"]


class Layer:
    """A layer's kernels, with pages that hold NaN until a request has written them."""

    def __init__(self, library, heads=1, dim=32, taps=4, floor=None, bias=-4.0, dtype=DTYPE):
        spec = LayerSpec(heads, heads, dim, dtype, LayerKind.RECURRENT, conv_taps=taps)
        self.cases = {phase: AttentionCase(spec, phase, 32, dtype, DEVICE) for phase in Phase}
        self.kernels = {
            phase: library_for(library, case).build(case, LIMITS)
            for phase, case in self.cases.items()
            if phase is not Phase.VERIFY
        }
        layout = PoolLayout.of(Route(self.cases[Phase.DECODE], (0,), library))
        self.pages = allocate_pools({0: layout}, 5, DEVICE, {})[0]
        self.parts = self.pages.keys.data.fill_(torch.nan), self.pages.values.data.fill_(torch.nan)
        self.random = torch.Generator(DEVICE.torch_name).manual_seed(1)
        self.heads, self.dim, self.dtype = heads, dim, TORCH_DTYPES[dtype]
        conv, rate = self.normal(taps, 3, heads, dim) / 2, self.normal(heads).exp()
        gain = 1 + self.normal(dim) / 4
        self.weights = DeltaWeights(conv, bias + 2 * self.normal(heads, dim), rate, floor, gain, 1e-5)

    def normal(self, *shape):
        return torch.randn(shape, generator=self.random, device=self.random.device)

    def sequence(self, length):
        """[token, q | k | v | forget | gate | strength, head, dim]."""
        return self.normal(length, 6, self.heads, self.dim).to(self.dtype)

    def query(self, rows):
        return DeltaQuery(
            rows[:, :3], rows[:, 3], rows[:, 5].flatten(1)[:, : self.heads], rows[:, 4], self.weights
        )

    def run(self, phase, rows):
        out = torch.full_like(rows[:, 0], torch.nan, memory_format=torch.contiguous_format)
        self.kernels[phase].run(self.query(rows), self.pages, out)
        return out

    def step(self, phase, pieces):
        """A piece is (page, sequence, start, end). Gives the outputs of each."""
        self.kernels[phase].plan(batch_of(phase, pieces))
        out = self.run(phase, torch.cat([rows[start:end] for _, rows, start, end in pieces]))
        return out.split([end - start for *_, start, end in pieces])

    def expected(self, rows):
        query, weights, length = self.query(rows.double()), self.weights, len(rows)
        taps = weights.conv.double().flatten(1).T[:, None]
        padded = F.pad(query.inputs.flatten(1).T, (taps.shape[2] - 1, 0))
        q, k, v = (
            F.silu(F.conv1d(padded, taps, groups=len(taps))).T.reshape(length, 3, self.heads, -1).unbind(1)
        )
        q, k = (side / (side.square().sum(-1, keepdim=True) + 1e-6).sqrt() for side in (q, k))
        z, rate = query.forget + weights.decay_bias, weights.decay_rate[:, None]
        decay = (
            weights.decay_floor * (rate * z).sigmoid() if weights.decay_floor else -rate * F.softplus(z)
        ).exp()
        state, outputs = q.new_zeros(self.heads, self.dim, self.dim), []
        for t in range(length):
            state = decay[t][:, :, None] * state
            error = v[t] - torch.einsum("hkv,hk->hv", state, k[t])
            state = state + torch.einsum("h,hk,hv->hkv", query.strength[t].sigmoid(), k[t], error)
            outputs.append(torch.einsum("hkv,hk->hv", state, q[t]) / self.dim**0.5)
        out = torch.stack(outputs)
        return (
            out
            / (out.square().mean(-1, keepdim=True) + 1e-5).sqrt()
            * weights.norm_gain
            * query.gate.sigmoid()
        )


def batch_of(phase, pieces, pad_to=None):
    new, ends = [end - start for *_, start, end in pieces], [end for *_, end in pieces]
    return Batch.of(phase, STATE_PAGE_SIZE, new, ends, [[page] for page, *_ in pieces], pad_to)


def assert_close(got, want, limit=MAX_ERROR):
    assert (got - want).norm() / want.norm() < limit


def on_gpu(**sizes):
    return pytest.param(sizes, marks=pytest.mark.gpu)


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize(
    "sizes",
    [
        {"heads": 2, "dim": 64},
        {"floor": -5.0, "bias": 0.0, "taps": 2},
        {"bias": 30.0},  # a channel decays by far more within a chunk than FP32 can hold
        on_gpu(heads=32, dim=128),
        on_gpu(heads=96, dim=128, floor=-5.0),
        on_gpu(heads=6, dim=128, dtype=Dtype.FP16),
    ],
    ids=str,
)
def test_a_state_carries_requests_through_chunks_of_any_length_and_into_decode(library, sizes):
    layer = Layer(library, **sizes)
    long, short = layer.sequence(55), layer.sequence(7)
    steps = [
        layer.step(Phase.PREFILL, [(3, short, 0, 1), (1, long, 0, 37)]),
        layer.step(Phase.PREFILL, [(3, short, 1, 3), (1, long, 37, 53)]),
        layer.step(Phase.DECODE, [(3, short, 3, 4), (1, long, 53, 54)]),
        layer.step(Phase.PREFILL, [(3, short, 4, 7), (1, long, 54, 55)]),
    ]
    for rows, outputs in zip((short, long), zip(*steps, strict=True), strict=True):
        assert_close(torch.cat(outputs), layer.expected(rows))
    assert all(part[[NULL_PAGE, 2, 4]].isnan().all() for part in layer.parts)


@pytest.mark.parametrize("library", LIBRARIES)
def test_keys_that_repeat_and_never_decay_stay_accurate(library):
    """They make the triangular system of a chunk as far from diagonal as it can be.

    An output is then a sum of 16 writes that nearly cancel, so their roundings weigh sqrt(16) times as much.
    """
    layer = Layer(library, bias=-20.0)
    rows = layer.sequence(40)
    rows[:, :2], rows[:, 5] = rows[0, :2] + rows[:, :2] / 16, 8
    assert_close(layer.step(Phase.PREFILL, [(1, rows, 0, 40)])[0], layer.expected(rows), 0.004)


@pytest.mark.parametrize("size", [1e-2, 1e5])
def test_values_may_be_small_or_beyond_the_range_of_fp16(size):
    layer = Layer("native")
    layer.weights.conv[:, 2] *= size
    rows = layer.sequence(20)
    assert_close(layer.step(Phase.PREFILL, [(1, rows, 0, 20)])[0], layer.expected(rows))


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize(("phase", "length"), [(Phase.PREFILL, 5), (Phase.DECODE, 1)])
def test_padding_and_a_request_of_nan_harm_no_other(library, phase, length):
    layer = Layer(library)
    rows = layer.sequence(length)
    broken = torch.full_like(rows, torch.nan)
    pieces = [
        (1, broken, 0, length),
        (2, rows, 0, length),
        (3, broken, 0, length),
        (NULL_PAGE, rows, 0, length),
    ]
    assert_close(layer.step(phase, pieces)[1], layer.expected(rows))
    assert all(part[2].isfinite().all() and part[NULL_PAGE].isnan().all() for part in layer.parts)


def test_a_padded_step_serves_each_phase_from_its_own_rows(monkeypatch):
    monkeypatch.setattr("fmha_serve.backends.recurrent.native.PADDED_PROGRAMS", 1)  # so that it takes turns
    layer = Layer("native")
    sequences = [layer.sequence(length) for length in (1, 1, 3, 18)]
    pieces = [(page, rows, 0, len(rows)) for page, rows in enumerate(sequences, 1)]
    rows = torch.cat([*sequences, layer.sequence(9)])
    outputs = []
    for phase, own, tokens in (
        (Phase.DECODE, pieces[:2], slice(0, 2)),
        (Phase.PREFILL, pieces[2:], slice(2, 23)),
    ):
        padded = PaddedStep(len(rows), tokens.start)
        layer.kernels[phase].plan(replace(batch_of(phase, own), graphed=True, padded_step=padded))
        out = layer.run(phase, rows)
        outputs.append(out[tokens])
        assert out.isfinite().sum() == out[tokens].numel()
    assert_close(torch.cat(outputs), torch.cat([layer.expected(each) for each in sequences]))


@pytest.mark.gpu
def test_a_replayed_decode_equals_an_eager_one_after_the_batch_changes():
    eager, graphed = (Layer("native", heads=4, dim=128) for _ in range(2))
    sequences = [eager.sequence(5) for _ in range(3)]
    kernel, rows, graph = graphed.kernels[Phase.DECODE], eager.sequence(4), torch.cuda.CUDAGraph()
    kernel.plan(batch_of(Phase.DECODE, [], pad_to=4))
    graphed.run(Phase.DECODE, rows)
    with torch.cuda.graph(graph):
        out = graphed.run(Phase.DECODE, rows)
    for token, pages in enumerate([(1, 2, 3), (3, 1, 2), (2, 3), (3,)]):
        pieces = [(page, sequences[page - 1], token, token + 1) for page in pages]
        rows[: len(pages)] = torch.stack([sequences[page - 1][token] for page in pages])
        kernel.plan(batch_of(Phase.DECODE, pieces, pad_to=4))
        graph.replay()
        assert torch.equal(out[: len(pages)], torch.cat(eager.step(Phase.DECODE, pieces)))


@pytest.mark.gpu
def test_a_long_prompt_keeps_its_accuracy():
    layer = Layer("native", heads=2, dim=128, floor=-5.0, bias=-6.0)
    rows = layer.sequence(4099)
    assert_close(layer.step(Phase.PREFILL, [(1, rows, 0, len(rows))])[0][-99:], layer.expected(rows)[-99:])


def test_the_probe_notices_a_state_that_was_not_stored():
    layer = Layer("sdpa", heads=2)
    probe = RecurrentProbe(Route(layer.cases[Phase.PREFILL], (0,), "sdpa"), [(0, 20), (9, 3)])
    before = probe.layers[0].keys.data.clone()
    layer.kernels[Phase.PREFILL].plan(probe.batch)
    out = probe.run(layer.kernels[Phase.PREFILL])
    assert probe.error(out) < MAX_ERROR
    probe.layers[0].keys.data.copy_(before)
    assert probe.error(out) > 0.1


def test_the_kernels_compile_for_the_gpu_with_the_least_shared_memory(request):
    script = """if True:
        from tests.backends.compile_only import compile_without_running
        compile_without_running(86, lambda compiled: print(compiled.metadata.shared))
        from tests.backends import test_recurrent as tests
        tests.DEVICE = tests.gpu_on_cpu(86)
        layer = tests.Layer("native", heads=16, dim=128, dtype=tests.Dtype.BF16)
        for phase in layer.kernels:
            layer.step(phase, [(1, layer.sequence(1), 0, 1)])
    """
    environment = os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    sizes = subprocess.check_output(
        [sys.executable, "-c", script], env=environment, cwd=request.config.rootpath
    )
    assert len(sizes.split()) == 3 and max(map(int, sizes.split())) <= 99 * 1024
