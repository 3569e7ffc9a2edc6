"""`python -m tests.backends.helix_costs` times one rank's part of a decode in one of K3's MLA layers.

It takes one GPU, so the exchange is left out: the rank merges what it would have sent.
"""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

from fmha_serve.backends.latent.helix import across_ranks
from fmha_serve.backends.latent.native import LatentNative
from fmha_serve.backends.latent.probe import LatentProbe
from fmha_serve.core.batch import BatchLimits
from fmha_serve.core.case import AttentionCase, Dtype, LatentHeads, LayerKind, LayerSpec, Phase
from fmha_serve.core.device import detect_device
from fmha_serve.core.routes import Route
from fmha_serve.selector.measure import time_us

LAYER = LayerSpec(96, 1, 576, kind=LayerKind.MLA, latent=LatentHeads(512, 128, 128))
CONTEXTS, RANKS = (2**20, 2**17, 2**13), (1, 4, 16)
NUM_LAYERS = 6


def prepared_calls():
    """By context and number of ranks, a call for each layer. They have run once."""
    case, calls = AttentionCase(LAYER, Phase.DECODE, 128, Dtype.FP8, detect_device()), {}
    for context in CONTEXTS:
        probe = LatentProbe(
            Route(case, (), "native"), [(context - 1, 1)], num_layers=NUM_LAYERS, graphed=True
        )
        for ranks in RANKS:
            kernel = LatentNative().build(replace(case, context_ranks=ranks), BatchLimits(1, 1, context))
            if ranks > 1:
                alone = SimpleNamespace(size=ranks, index=0, exchange=lambda parts: parts)
                kernel = across_ranks(kernel, case.phase, alone)
            out = probe.new_out()
            calls[context, ranks] = [
                partial(kernel.run, probe.query, it, out) for it in probe.layers.values()
            ]
            for _ in range(2):  # the first run teaches the kernel how to plan
                kernel.plan(probe.batch)
                calls[context, ranks][0]()
    return calls


def report(calls):
    for (context, ranks), layers in calls.items():
        print(f"{context:>9,} tokens, cp {ranks:>2}: {time_us(layers):7.1f} us", flush=True)


if __name__ == "__main__":
    report(prepared_calls())
