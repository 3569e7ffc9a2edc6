"""Where the conformance suite runs each library: on this machine's GPU, or on what stands in for one."""

import types
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from fmha_serve.backends.native.launches import Pass
from fmha_serve.backends.registry import libraries, library_for
from fmha_serve.core.case import AttentionCase, Dtype
from fmha_serve.core.device import CPU, Device, describe_gpu, detect_device
from fmha_serve.selector.rules import required_instead, rule_refusals
from tests.backends import trtllm_gen_double
from tests.backends.compile_only import GpuOnCpu


def gpu_on_cpu(sm):
    return GpuOnCpu(sm, describe_gpu(sm).packages)


@dataclass(frozen=True)
class Platform:
    library: str
    device: Device
    prepare: Callable = lambda monkeypatch: None
    shrink: int = 1
    """Long requests are this many times shorter, where the full length would take minutes."""

    dtype: Dtype | None = None
    """Stands in for BF16, where that is not available."""

    turn: int | None = None
    """Which half of a large grid of cases it takes. None is all of it."""

    def __str__(self):
        return f"{self.library}@{self.device}"

    def adapt(self, layer, kv_dtype):
        swap = {Dtype.BF16: self.dtype or Dtype.BF16}
        return replace(layer, dtype=swap.get(layer.dtype, layer.dtype)), swap.get(kv_dtype, kv_dtype)

    def accepts(self, layer, kv_dtype, page_size, phase, query_len=1):
        layer, kv_dtype = self.adapt(layer, kv_dtype)
        case = AttentionCase(layer, phase, page_size, kv_dtype, self.device, query_len)
        refusals = [*library_for(self.library, case).refusals(case), *rule_refusals(self.library, case)]
        return not refusals and not required_instead(self.library, case)


def interpret_kernels(monkeypatch):
    # Few enough programs to be quick, and enough that keys are split.
    card = types.SimpleNamespace(multi_processor_count=4)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda: card)
    monkeypatch.setattr(Pass, "_fit_to", lambda self, compiled: None)


def platforms():
    device = detect_device()
    if device.is_gpu:
        return [Platform(name, device) for name in libraries()]
    # The interpreter has no BF16 arithmetic. SM80 reaches the portable kernel and its FP8 decoding.
    interpreted = [
        Platform("native", gpu_on_cpu(sm), interpret_kernels, 48, Dtype.FP16, turn)
        for turn, sm in enumerate((90, 80))
    ]
    doubled = [
        Platform("flashinfer_trtllm_gen", gpu_on_cpu(sm), trtllm_gen_double.install, 48) for sm in (100, 107)
    ]
    return [Platform("sdpa", CPU, shrink=8), *interpreted, *doubled]
