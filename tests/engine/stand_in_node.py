"""A process that acts as a GPU node with no GPU. All is really compiled, linked and loaded; nothing is run.

`python -m tests.engine.stand_in_node warm|generate MODEL [flags]` takes the flags of `fmha-serve`.
`STAND_IN_BEFORE_READY` and `STAND_IN_AFTER_READY` name functions of this module to call then.
"""

import ctypes
import hashlib
import os
import signal
import sys
from pathlib import Path

import torch
import triton
from triton.backends.nvidia.driver import CudaLauncher, CudaUtils

from fmha_serve.backends import probe
from fmha_serve.core.device import installed_packages
from fmha_serve.engine import deployment, engine, startup
from fmha_serve.engine.compiled import kernel_setup
from fmha_serve.engine.runner import Runner
from fmha_serve.kvcache.write_kernel import write_kv_fused
from fmha_serve.models import decoder, triton_ops
from fmha_serve.models.checkpoint.weights import RandomWeights
from fmha_serve.models.feed_forward_spec import SWIGLU
from fmha_serve.models.products import linear
from fmha_serve.selector import attention
from fmha_serve.server import cli
from tests.backends.compile_only import GpuOnCpu, compile_without_running
from tests.engine.driving import drain, greedy, random_prompts

SM = int(os.environ.get("STAND_IN_SM", "90"))
CUBIN_NAME, CUBIN = "release/fmha/one.cubin", b"machine code"


def act_as_a_gpu():
    ctypes.CDLL(f"{os.environ['TRITON_LIBCUDA_PATH']}/libcuda.so.1")
    sys.setdlopenflags(os.RTLD_LAZY)  # that library has no functions
    loaded = set()

    def load(compiled):
        if not loaded:
            triton.runtime.driver.active.utils = CudaUtils()
        if compiled not in loaded:
            CudaLauncher(compiled.src, compiled.metadata)
            loaded.add(compiled)

    compile_without_running(SM, load)
    deployment.detect_device = lambda: GpuOnCpu(SM, installed_packages())
    linear.ops_for = decoder.ops_for = lambda device: triton_ops
    decoder.Decoder.logits = lambda self, hidden: torch.zeros(len(hidden), 256)
    attention.write_kv = write_kv_fused
    probe.Probe.error = lambda self, out: 0.0
    startup._free_bytes_at_peak = lambda runner, steps, peers: startup._run(runner, steps) or 2**28


def calling(variable, function):
    def call(*args):
        for name in os.environ.get(variable, "").split():
            globals()[name]()
        return function(*args)

    return call


def generate(words):
    _, settings = cli._read_settings(cli.Parser("generate"), words)
    RandomWeights.kv_scales = lambda self, name: (0.5, 3.0)  # `warm` had none
    ready = engine.Engine(deployment.plan_deployment(settings))
    Runner.forward = calling("STAND_IN_AFTER_READY", Runner.forward)
    lengths = map(int, os.environ.get("STAND_IN_PROMPTS", "1 16 150").split())
    for index, prompt in enumerate(random_prompts(*lengths)):
        ready.add(index, prompt, greedy(3))
    print("Generated", sum(len(result.tokens) for result in drain(ready).values()))


def new_triton_kernel():
    triton_ops.activate(torch.zeros(1, 34), SWIGLU)


def die_while_publishing():
    write = Path.write_bytes

    def write_half(path, data):
        if path.suffix != ".cubin":
            return write(path, data)
        write(path, data[: len(data) // 2])
        os.kill(os.getpid(), signal.SIGKILL)

    Path.write_bytes = write_half


def flashinfer_module():
    kernel_setup.hook_flashinfer()
    from flashinfer.jit.core import gen_jit_spec

    spec = gen_jit_spec("answer", [os.environ["STAND_IN_SOURCE"]])
    assert spec.build_and_load().answer() == 42
    (library,) = spec.get_library_paths()
    assert str(library) in Path("/proc/self/maps").read_text()


def cubin():
    kernel_setup.hook_flashinfer()
    from flashinfer.jit import cubin_loader

    try:
        assert cubin_loader.get_artifact(CUBIN_NAME, hashlib.sha256(CUBIN).hexdigest()) == CUBIN
    except RuntimeError:
        raise RuntimeError("Failed to load cubin") from None  # as FlashInfer's native code does


if __name__ == "__main__":
    os.environ["STAND_IN_PID"] = str(os.getpid())
    act_as_a_gpu()
    engine.start = calling("STAND_IN_BEFORE_READY", engine.start)
    cli.COMMANDS["generate"] = generate
    sys.exit(cli.main())
