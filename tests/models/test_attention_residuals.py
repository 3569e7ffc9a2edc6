"""The mix of attention residuals, as torch and as a kernel, against its definition."""

import types

import pytest
import torch
import torch.nn.functional as F

from fmha_serve.models import attention_residuals
from fmha_serve.models.fused import kimi_k3
from fmha_serve.models.products.linear import Norm

ON_GPU = torch.cuda.is_available()
EPS = 1e-6
SLICE = 16384
K3_WIDTH = 7168


def problem(candidates, tokens, width, has_addend, device, dtype):
    random = torch.Generator(device).manual_seed(candidates)

    def normal(mean, std, *shape):
        return torch.empty(shape, device=device, dtype=dtype).normal_(mean, std, generator=random)

    return types.SimpleNamespace(
        snapshots=normal(0, 0.05, candidates - 1, tokens, width),
        residual=normal(0, 0.05, tokens, width),
        addend=normal(0, 0.05, tokens, width) if has_addend else None,
        projection=normal(0, 0.02 * (K3_WIDTH / width) ** 0.5, width).float(),
        score_gain=normal(1, 0.02, width).float(),
        gain=normal(1, 0.02, width),
    )


def arguments(given):
    scorer = Norm(given.projection * given.score_gain, EPS)
    return given.snapshots, given.residual, given.addend, scorer, Norm(given.gain, EPS)


def expected(given, rows):
    last = given.residual[rows]
    if given.addend is not None:
        last = (last.float() + given.addend[rows].float()).to(last.dtype)
    candidates = torch.stack([*given.snapshots[:, rows], last]).float()
    sizes = (candidates.square().mean(-1) + EPS).sqrt()
    shares = ((candidates * given.score_gain * given.projection).sum(-1) / sizes).softmax(0)
    mixed = (shares[:, :, None] * candidates).sum(0).to(last.dtype).float()
    return last, given.gain * mixed / (mixed.square().mean(-1, keepdim=True) + EPS).sqrt()


def assert_right(given, updated, out):
    assert (updated is given.residual) == (given.addend is None)
    for start in range(0, len(out), SLICE):
        wanted = []
        for first in range(start, min(start + SLICE, len(out)), 512):  # to bound the reference's memory
            last, want = expected(given, slice(first, first + 512))
            assert torch.equal(updated[first : first + 512], last)
            wanted.append(want.flatten())
        want, got = torch.cat(wanted), out[start : start + SLICE].float().flatten()
        assert F.cosine_similarity(got, want, dim=0) > 0.9999
        assert (got - want).norm() / want.norm() < 5e-3


@pytest.mark.parametrize("has_addend", [False, True])
@pytest.mark.parametrize("candidates", [2, 9])
def test_torch_mixes_as_defined(candidates, has_addend):
    given = problem(candidates, 5, 96, has_addend, "cpu", torch.bfloat16)
    assert_right(given, *attention_residuals.mix_and_norm(*arguments(given)))


@pytest.mark.parametrize(
    ("candidates", "has_addend", "is_persistent"),
    [(2, False, True), (4, True, False), (6, False, True), (9, True, True)],
)
def test_the_kernel_mixes_as_defined_at_a_small_width(monkeypatch, candidates, has_addend, is_persistent):
    if not ON_GPU:
        card = types.SimpleNamespace(multi_processor_count=2)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda: card)
    given = problem(candidates, 5, 336, has_addend, "cuda" if ON_GPU else "cpu", torch.float16)
    assert_right(given, *kimi_k3.mix_and_norm(*arguments(given), is_persistent=is_persistent))


@pytest.mark.gpu
@pytest.mark.parametrize("has_addend", [False, True])
@pytest.mark.parametrize(
    ("candidates", "tokens"),
    [
        *((candidates, tokens) for candidates in range(2, 10) for tokens in (1, 213)),
        # The last snapshot's start passes 2^31 between the middle two.
        *((9, tokens) for tokens in (16384, 42799, 42800, 49152)),
        *((candidates, 65536) for candidates in (7, 8, 9)),
    ],
)
def test_the_kernel_mixes_as_defined_at_the_width_of_k3(candidates, tokens, has_addend):
    torch.cuda.empty_cache()
    given = problem(candidates, tokens, K3_WIDTH, has_addend, "cuda", torch.bfloat16)
    assert_right(given, *kimi_k3.mix_and_norm(*arguments(given)))


@pytest.mark.gpu
def test_both_topologies_give_the_same_bits():
    given = arguments(problem(9, 700, K3_WIDTH, True, "cuda", torch.bfloat16))
    persistent, per_token = (kimi_k3.mix_and_norm(*given, is_persistent=each) for each in (True, False))
    assert torch.equal(persistent[1], per_token[1])
