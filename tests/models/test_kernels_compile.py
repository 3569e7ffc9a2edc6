"""The kernels of experts and attention residuals compile for the GPU with the least shared memory.

The interpreter ignores layouts, so this is where a wrong one shows without a GPU.
"""

import os
import subprocess
import sys

import pytest
import torch

pytest.importorskip("triton")

SHARED_BYTES = 99 << 10


def compile_kernels():
    from tests.backends.compile_only import compile_without_running

    compile_without_running(86, lambda compiled: print(compiled.name, compiled.metadata.shared))
    from fmha_serve.models.kernels import residual_mix
    from tests.models import test_attention_residuals as residuals
    from tests.models import test_experts as experts

    router, *_ = parts = experts.make_parts("small-groups")  # which leave some lanes of a warp spare
    for tokens in (1, 200):
        experts.run(experts.on_kernels(*parts), router.weight.new_zeros(tokens, router.weight.shape[1]))
    given = residuals.problem(9, 1, residuals.K3_WIDTH, True, "cpu", torch.bfloat16)
    residual_mix.mix_and_norm(*residuals.arguments(given), is_persistent=True)


def test_the_kernels_compile_and_fit(request):
    built = subprocess.check_output(
        [sys.executable, "-m", "tests.models.test_kernels_compile"],
        env=os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""},
        cwd=request.config.rootpath,
        text=True,
    )
    kernels = [line.split() for line in built.splitlines()]
    assert {"choose_experts", "lone_product", "tiled_product", "_mix_and_norm"} <= dict(kernels).keys()
    assert [(name, size) for name, size in kernels if int(size) > SHARED_BYTES] == []


if __name__ == "__main__":
    compile_kernels()
