"""`python -m tests.models.target_costs FOLDER` times what each target changes, against the general path.

FOLDER holds the published configs, each in a folder with its model's name. For K3 the unit is one mix of nine
candidates. For the others it is a layer's attention half, from its norm to its output projection, with random
weights and without attention itself.
"""

import sys
from functools import partial
from pkgutil import resolve_name
from types import SimpleNamespace
from unittest.mock import patch

import torch

from fmha_serve.core.case import Dtype
from fmha_serve.core.device import detect_device
from fmha_serve.kvcache.layout import PoolLayout
from fmha_serve.kvcache.pools import allocate_pools
from fmha_serve.kvcache.write import Destination
from fmha_serve.models import attention_residuals, decoder
from fmha_serve.models.checkpoint.weights import RandomWeights
from fmha_serve.models.families.registry import read_model_config
from fmha_serve.models.families.targets import fused_mixer
from fmha_serve.models.fused import kimi_k3
from fmha_serve.models.parts import load_norm
from fmha_serve.models.products import linear
from fmha_serve.models.rope import Rotary
from fmha_serve.selector.measure import time_us
from tests.models.test_attention_residuals import K3_WIDTH, arguments, problem

TOKENS = (1, 4, 64, 2048)
PAGE, LAYER = 128, 3
ONE_OF_8 = {"num_attention_heads": 16, "num_key_value_heads": 16}
HALVES = {
    "gpt-oss-120b": ("gpt-oss-120b", {}, Dtype.BF16, False),
    "DeepSeek-R1, 16 heads, BF16 weights": ("DeepSeek-R1", ONE_OF_8, Dtype.FP8, False),
    "DeepSeek-R1, 16 heads, FP8 weights": ("DeepSeek-R1", ONE_OF_8, Dtype.FP8, True),
    "MiniMax-M3": ("MiniMax-M3", {}, Dtype.NVFP4, False),
}
"""The model, its overrides, its KV dtype, and whether its weights are quantized as it declares."""


def attention_half(folder, case, is_target):
    """Gives the call for each number of tokens."""
    model, overrides, kv_dtype, is_quantized = HALVES[case]
    config = read_model_config(f"{folder}/{model}", None, overrides).model_copy(
        update={"is_target": is_target}
    )
    spec, node = config.layers()[LAYER], detect_device()
    device = torch.device(node.torch_name)
    weights = RandomWeights(torch.bfloat16, device, config.quantization if is_quantized else None)
    kind = resolve_name(f"fmha_serve.models.{fused_mixer(config, spec.kind) or decoder._MIXERS[spec.kind]}")
    # A target for Blackwell meets the products that it has there, and not those that are written for SM90.
    product = linear.plain_linear if node.sm in config.target.kernels[0].sms else linear.PlainLinear
    with patch.object(linear, "plain_linear", product):
        mixer = kind(config, weights, f"model.layers.{LAYER}.self_attn", 0, spec)
    norm = load_norm(config, weights, f"model.layers.{LAYER}.input_layernorm")
    layout = PoolLayout.for_layer(spec, PAGE, kv_dtype)
    pages = allocate_pools({0: layout}, max(TOKENS) // PAGE, node, {})[0]

    def call_for(tokens):
        residual = torch.randn(tokens, config.hidden_size, device=device).bfloat16()
        slots = torch.arange(tokens, device=device)
        turns = Rotary(config.rope, config.rotary_dim, device).turns(slots)
        read = residual.new_zeros(tokens, spec.num_heads, spec.output_dim)
        attention = SimpleNamespace(
            destination=lambda layer: Destination(pages, slots),
            read=lambda *_: read,
            read_into=lambda *_: read,
        )
        return lambda: mixer.output.add_to(residual, mixer(residual, norm, turns, attention))

    return list(map(call_for, TOKENS))


def prepared(folder):
    """By case: the general path's calls and the target's, each of which has run once."""
    cases = {case: [attention_half(folder, case, each) for each in (False, True)] for case in HALVES}
    mixes = [arguments(problem(9, tokens, K3_WIDTH, False, "cuda", torch.bfloat16)) for tokens in TOKENS]
    cases["Kimi K3"] = [
        [partial(path.mix_and_norm, *given) for given in mixes] for path in (attention_residuals, kimi_k3)
    ]
    for general, target in cases.values():
        for call in (*general, *target):
            call()
    return cases


def report(cases):
    for case, paths in cases.items():
        for tokens, general, target in zip(TOKENS, *paths, strict=True):
            print(
                f"{case}, {tokens} tokens: {time_us([general]):.1f} -> {time_us([target]):.1f} us", flush=True
            )


if __name__ == "__main__":
    report(prepared(sys.argv[1]))
