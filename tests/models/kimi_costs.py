"""`python -m tests.models.kimi_costs [--peer]` times Kimi's kernels on a GPU.

With `--peer` it also times flash-linear-attention (`pip install fla-core`). That does less: its delta rule
takes contiguous inputs that are already convolved, and leaves out the output's norm and gate.
"""

import sys
from dataclasses import replace
from functools import partial

import torch

from fmha_serve.backends.recurrent import NativeRecurrent
from fmha_serve.backends.recurrent.probe import RecurrentProbe
from fmha_serve.core.batch import BatchLimits
from fmha_serve.core.case import AttentionCase, Dtype, LayerKind, LayerSpec, Phase
from fmha_serve.core.device import detect_device
from fmha_serve.core.routes import Route
from fmha_serve.models.fused.kimi_k3 import mix_and_norm
from fmha_serve.selector.measure import MIN_ROTATED_BYTES, probe_time_us, time_us
from tests.models.test_attention_residuals import K3_WIDTH, arguments, problem

DIM = 128
MIXES = [
    (9, 1, True),
    (9, 128, True),
    (9, 16384, True),
    (9, 16384, False),
    (5, 16384, False),
    (2, 16384, False),
]
"""Candidates, tokens, and whether there is an addend."""

MODELS = {"K3": (96, -5.0), "Kimi Linear": (32, None)}
"""Heads, and the floor of the log decay."""

STEPS = [(1, 1), (16, 1), (128, 1), (1, 8192), (8, 1024)]
"""Requests, and the new tokens of each."""


def time_mix(candidates, tokens, has_addend):
    moved = (candidates + 1 + 2 * has_addend) * tokens * K3_WIDTH * 2
    count = -(-MIN_ROTATED_BYTES // moved)
    sets = [
        arguments(problem(candidates, tokens, K3_WIDTH, has_addend, "cuda", torch.bfloat16))
        for _ in range(count)
    ]
    mix_and_norm(*sets[0])
    persistent, per_token = (
        time_us([partial(mix_and_norm, *given, is_persistent=each) for given in sets])
        for each in (True, False)
    )
    print(
        f"Residuals, {candidates} candidates, {tokens} tokens, addend {has_addend}: {persistent:.1f} us, "
        f"{moved / persistent / 1e6:.2f} TB/s; per_token {per_token:.1f} us",
        flush=True,
    )


def time_kda(model, requests, tokens, with_peer):
    heads, floor = MODELS[model]
    layer = LayerSpec(heads, heads, DIM, kind=LayerKind.RECURRENT, conv_taps=4)
    case = AttentionCase(
        layer, Phase.DECODE if tokens == 1 else Phase.PREFILL, 32, Dtype.BF16, detect_device()
    )
    state_bytes = requests * heads * DIM * DIM * 4
    layers = -(-MIN_ROTATED_BYTES // state_bytes) if tokens == 1 else 1
    probe = RecurrentProbe(Route(case, (0,), "native"), [(64, tokens)] * requests, num_layers=layers)
    probe.query = replace(probe.query, weights=replace(probe.query.weights, decay_floor=floor))
    kernel = NativeRecurrent().build(case, BatchLimits(requests, requests * tokens, 64 + tokens))
    kernel.plan(probe.batch)
    probe.run(kernel)
    took = probe_time_us(probe, kernel)
    line = f"KDA, {model}, {requests} x {tokens} tokens: {took:.1f} us"
    if tokens == 1:
        line += f", {2 * state_bytes / took / 1e6:.2f} TB/s"
    print(line + (f"; fla {peer_time_us(probe, requests):.1f} us" if with_peer else ""), flush=True)


def peer_time_us(probe, requests):
    from fla.ops.kda import chunk_kda
    from fla.ops.kda.fused_recurrent import fused_recurrent_kda_fwd

    query, weights = probe.query, probe.query.weights
    tensors = [
        each.unflatten(0, (requests, -1)).contiguous()
        for each in (*query.inputs.unbind(1), query.forget, query.strength)
    ]
    rule = fused_recurrent_kda_fwd
    if probe.batch.phase is Phase.PREFILL:
        rule = partial(chunk_kda, safe_gate=weights.decay_floor is not None)
    run = partial(
        rule,
        *tensors,
        A_log=weights.decay_rate.log(),
        dt_bias=weights.decay_bias.flatten(),
        lower_bound=weights.decay_floor,
        output_final_state=True,
        state_v_first=True,
        use_qk_l2norm_in_kernel=True,
        use_gate_in_kernel=True,
        use_beta_sigmoid_in_kernel=True,
    )
    calls = [partial(run, initial_state=pages.keys.data[1:]) for pages in probe.layers.values()]
    calls[0]()
    return time_us(calls)


@torch.inference_mode()
def main(with_peer):
    for mix in MIXES:
        time_mix(*mix)
    for model in MODELS:
        for step in STEPS:
            time_kda(model, *step, with_peer)


if __name__ == "__main__":
    main("--peer" in sys.argv)
