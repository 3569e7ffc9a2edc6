"""The kernels compile for every architecture, and fit its shared memory. No GPU is needed for that."""

import os
import subprocess
import sys

import pytest

SHARED_KIB = {80: 163, 86: 99, 90: 227, 100: 227, 120: 99}
CASES = {
    80: "128:nvfp4",
    86: "256:bf16 256:fp8 mla:fp8 sparse:fp8",
    90: "256:fp8 128:nvfp4 mla:fp8",
    100: "128:bf16",
    120: "128:fp8_nvfp4",
}
OTHER_KINDS = {
    86: ["attend_few_latent_rows", "score_blocks", "select_blocks", "attend_by_block"],
    90: ["attend_latents_on_hopper"],
}


@pytest.mark.parametrize("sm", CASES)
def test_the_kernels_compile_and_fit(sm, request):
    built = subprocess.run(
        [sys.executable, "-m", "tests.backends.compile_only", str(sm), *CASES[sm].split()],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=request.config.rootpath,
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    kernels = [line.split() for line in built.stdout.splitlines()]
    many_rows = ["attend_on_hopper", "expand_pages"] if sm == 90 else ["attend_many_rows"]
    assert {name for name, _ in kernels} == {
        "_write_kv",
        "attend_few_rows",
        *many_rows,
        *OTHER_KINDS.get(sm, []),
        "merge_parts",
    }
    assert [(name, size) for name, size in kernels if int(size) > SHARED_KIB[sm] * 1024] == []
