"""What `native` promises for MLA layers beyond `test_latent`, and its kernels for other cards than SM90."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from fmha_serve.backends.latent import native_tiling
from fmha_serve.backends.latent.native import LatentNative
from fmha_serve.backends.latent.probe import LatentProbe
from fmha_serve.backends.native.launches import Pass
from fmha_serve.core.case import AttentionCase, Dtype, LatentHeads
from fmha_serve.core.routes import Route
from tests.backends.deployed import MAX_RELATIVE_L2
from tests.backends.platforms import Platform, gpu_on_cpu, interpret_kernels
from tests.backends.test_latent import BF16, DEVICE, FP8, LIMITS, PREFILL, VERIFY, Layer, long, mla


@pytest.fixture
def native(monkeypatch):
    """Gives a platform and a case that run an architecture's kernels, on this GPU or interpreted."""

    def case_for(sm, spec, phase, kv_dtype, page_size, new=1):
        platform = Platform("native", gpu_on_cpu(sm), interpret_kernels, dtype=Dtype.FP16)
        if DEVICE.is_gpu:
            if sm == 90 != DEVICE.sm:
                pytest.skip("needs SM90")
            platform = Platform("native", DEVICE)
            for module, name in (("native_absorbed", "absorbed_tiling"), ("native_dense", "dense_tiling")):
                choose = getattr(native_tiling, name)
                monkeypatch.setattr(
                    f"fmha_serve.backends.latent.{module}.{name}",
                    lambda case, choose=choose: choose(replace(case, device=gpu_on_cpu(sm))),
                )
        platform.prepare(monkeypatch)
        spec, kv_dtype = platform.adapt(spec, kv_dtype)
        return platform, AttentionCase(spec, phase, page_size, kv_dtype, platform.device, new)

    return case_for


@pytest.mark.parametrize(("sm", "kv_dtype"), [(90, BF16), (90, FP8), (80, BF16), (80, FP8)])
def test_nan_beyond_a_request_and_in_another_changes_nothing(native, sm, kv_dtype):
    layer = Layer(*native(sm, mla(6), VERIFY, kv_dtype, 16, new=3))
    batch = layer.batch([(9, 3), (long(700), 3), (0, 3)])
    kernel, query = layer.library.build(layer.case, LIMITS), layer.queries(batch.num_tokens)
    (clean, _), (poisoned, _) = layer.results(batch.num_tokens), layer.results(batch.num_tokens)
    kernel.plan(batch)
    kernel.run(query, layer.pages, clean)
    layer.check(layer.expected(batch, query), clean)

    rows = layer.pages.keys.data.view(torch.uint8).flatten(0, 2)
    held = replace(batch, query_lens=batch.kv_lens).slots[batch.kv_lens[0] :]
    rows[np.setdiff1d(np.arange(len(rows)), held)] = 0xFF
    query.heads[:3] = torch.nan
    kernel.run(query, layer.pages, poisoned)
    assert torch.equal(poisoned[3:], clean[3:])


def test_the_portable_prefill_kernel_takes_keys_in_parts(native):
    layer = Layer(*native(80, mla(2), PREFILL, BF16, 32))
    layer.step(layer.batch([(long(900), long(300)), (0, 2)]))


def test_a_prompt_of_one_token_needs_no_kernel_of_its_own(native, monkeypatch):
    layer, strides = Layer(*native(90, mla(2), PREFILL, BF16, 32)), set()

    def note_strides(self, launch, tensors, numbers):
        strides.add(tuple(part.ROW_STRIDE.value for part in (*tensors[1], tensors[2])))

    monkeypatch.setattr(Pass, "launch", note_strides)
    kernel = layer.library.build(layer.case, LIMITS)
    for length in (5, 1):
        kernel.plan(layer.batch([(0, length)]))
        kernel.run(layer.queries(length), layer.pages, layer.results(length)[0])
    assert len(strides) == 1


@pytest.mark.gpu
@pytest.mark.parametrize(("sm", "kv_dtype"), [(90, Dtype.FP16), (90, FP8), (80, Dtype.FP16), (80, FP8)])
@pytest.mark.parametrize("latent_dim", [128, 256])
def test_smaller_latents_in_fp16(native, sm, kv_dtype, latent_dim):
    spec = replace(
        mla(12, dtype=Dtype.FP16), head_dim=latent_dim + 64, latent=LatentHeads(latent_dim, 64, 128)
    )
    _, case = native(sm, spec, VERIFY, kv_dtype, 32, new=2)
    problem = LatentProbe(Route(case, (0,), "native"), [(1500, 2), (31, 2)])
    kernel = LatentNative().build(case, LIMITS)
    kernel.plan(problem.batch)
    assert problem.error(problem.run(kernel)) <= MAX_RELATIVE_L2
