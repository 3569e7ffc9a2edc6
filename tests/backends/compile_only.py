"""`python -m tests.backends.compile_only SM CASE...` compiles kernels for a GPU that is not there.

A case is `HEAD_DIM:KV_DTYPE`, with `mla` or `sparse` in place of the size for such a layer.
It prints each kernel's name and its shared memory.
"""

import sys
import types

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.experimental.gluon.language._semantic import GluonSemantic
from triton.runtime.jit import JITFunction

from fmha_serve.backends import probe
from fmha_serve.backends.latent.bare import bare_calls
from fmha_serve.backends.latent.native import LatentNative
from fmha_serve.backends.msa import MsaPrefill
from fmha_serve.backends.msa.probe import SparseProbe
from fmha_serve.backends.native import Native
from fmha_serve.backends.native.launches import Pass
from fmha_serve.core.batch import Batch, BatchLimits
from fmha_serve.core.case import AttentionCase, BlockSparsity, Dtype, LatentHeads, LayerKind, LayerSpec, Phase
from fmha_serve.core.device import Device
from fmha_serve.core.routes import Route
from fmha_serve.kvcache.layout import PoolLayout
from fmha_serve.kvcache.pools import allocate_pools
from fmha_serve.kvcache.write_kernel import write_kv_fused

LIMITS = BatchLimits(4, 64, 512)


class GpuOnCpu(Device):
    """A described GPU whose tensors live on the CPU."""

    torch_name = "cpu"


def compile_without_running(sm, on_compiled):
    triton.runtime.driver.set_active(
        types.SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", sm, 32),
        )
    )
    run = JITFunction.run
    JITFunction.run = lambda self, *args, warmup, **options: on_compiled(
        run(self, *args, warmup=True, **options)
    )
    torch.cuda.get_device_properties = lambda: types.SimpleNamespace(multi_processor_count=132)
    Pass._fit_to = lambda self, compiled: None
    probe.write_kv = write_kv_fused
    GluonSemantic.reduction = _over_adjacent_lanes(GluonSemantic.reduction)


def _over_adjacent_lanes(reduction):
    """Triton 3.6 assumes that adjacent bits of a lane's number step along the reduced axis.

    Given a layout with a gap among them, as a reshape can make, it silently reduces other lanes.
    """

    def checked(self, inputs, axis, *arguments):
        tile = inputs[0].type
        lanes = self.to_linear_layout(tile.layout, list(tile.shape)).value.lane_bases
        steps = "".join("1" if any(step if axis is None else [step[axis]]) else "0" for step in lanes)
        assert "0" not in steps.strip("0"), f"the lanes of a reduction are not adjacent: {lanes}"
        return reduction(self, inputs, axis, *arguments)

    return checked


def compile_mla(sm, kv_dtype):
    layer = LayerSpec(16, 1, 576, kind=LayerKind.MLA, latent=LatentHeads(512, 128, 128))
    for phase in (Phase.PREFILL, Phase.VERIFY):
        case = AttentionCase(layer, phase, 32, kv_dtype, GpuOnCpu(sm), 4)
        pages = allocate_pools({0: PoolLayout.of(Route(case, (0,), "native"))}, 1, case.device, {})
        bare_calls(LatentNative(), case, LIMITS, Batch.of(phase, 32, [4], [4], [[0]]), pages.values())


def compile_sparse(sm, kv_dtype):
    sparsity = BlockSparsity(128, 128, 16, index_dtype=Dtype.FP8)
    layer = LayerSpec(16, 1, 128, kind=LayerKind.SPARSE, sparsity=sparsity)
    case = AttentionCase(layer, Phase.PREFILL, 128, kv_dtype, GpuOnCpu(sm))
    problem = SparseProbe(Route(case, (0,), "msa_prefill"), [(40, 1)])
    MsaPrefill().build(case, LIMITS).load(problem.query, problem.layers[0], problem.new_out(), None)


OTHER_KINDS = {"mla": compile_mla, "sparse": compile_sparse}

if __name__ == "__main__":
    sm = int(sys.argv[1])
    compile_without_running(sm, lambda compiled: print(compiled.name, compiled.metadata.shared))
    for head_dim, kv_dtype in (text.split(":") for text in sys.argv[2:]):
        if head_dim in OTHER_KINDS:
            OTHER_KINDS[head_dim](sm, Dtype(kv_dtype))
            continue
        for phase, new in zip(Phase, (1, 1, 4), strict=True):
            case = AttentionCase(
                LayerSpec(16, 2, int(head_dim)), phase, 32, Dtype(kv_dtype), GpuOnCpu(sm), new
            )
            problem = probe.Probe(Route(case, (0,), "native"), [(40, new)])
            kernel = Native().build(case, LIMITS)
            kernel.load(problem.query, problem.layers[0], problem.query.clone(), None)
