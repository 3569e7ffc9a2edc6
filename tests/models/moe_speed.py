"""`python -m tests.models.moe_speed MODEL... [--tokens N...]` times each model's last MoE layer.

It needs a GPU, and only config.json: the weights are random, in the checkpoint's formats. The whole layer is
timed: norm, routing, experts, shared experts and the sum. Calls take turns among tokens that choose
differently, in layers that together are far larger than L2.
"""

import argparse
from functools import partial

import torch

from fmha_serve.models.checkpoint.weights import RandomWeights
from fmha_serve.models.families.registry import read_model_config
from fmha_serve.models.feed_forward import load_feed_forward
from fmha_serve.models.parts import load_norm
from fmha_serve.models.products.packed_products import MOST_LONE_TOKENS
from fmha_serve.selector.measure import time_us

DTYPE, DEVICE = torch.bfloat16, torch.device("cuda")
ROTATED_BYTES = 1 << 30
BYTES = {"plain": 2, "fp8": 1, "mxfp8": 1 + 1 / 32, "mxfp4": 1 / 2 + 1 / 32, "nvfp4": 1 / 2 + 1 / 16}
"""Of a weight, as published."""


class Layers:
    def __init__(self, model):
        config = read_model_config(model)
        number = config.num_hidden_layers - 1
        self.spec = spec = config.feed_forward(number)
        self.hidden, name = config.hidden_size, f"model.layers.{number}"
        experts = "gate_up_proj" if spec.is_fused else f"0.{spec.projections.gate}"
        self.format, shared_format = (
            config.quantization.format_of(f"{name}.{spec.name}.{each}").value
            for each in (f"experts.{experts}", "shared_experts.gate_proj")
        )
        self.expert_bytes = 3 * self.hidden * spec.width * BYTES[self.format]
        self.other_bytes = 3 * self.hidden * spec.shared_width * BYTES[shared_format]
        self.other_bytes += spec.num_experts * self.hidden * (4 if spec.routing.in_fp32 else 2)
        weights = RandomWeights(DTYPE, DEVICE, config.quantization)
        copies = int(-(-ROTATED_BYTES // (spec.num_experts * self.expert_bytes)))
        self.layers = [load_feed_forward(config, weights, name, number) for _ in range(copies)]
        self.norm = load_norm(config, weights, f"{name}.post_attention_layernorm")

    def queue_lengths(self, layer, values):
        copies = 1 if len(values) > MOST_LONE_TOKENS else MOST_LONE_TOKENS + 1  # so that they queue
        _, choice = layer._experts.route(values.repeat(copies, 1), self.norm)
        return choice.queues.counts // copies

    def row(self, tokens):
        spec, turns = self.spec, 12 if tokens <= 64 else 2
        inputs = torch.randn(turns, tokens, self.hidden, dtype=DTYPE, device=DEVICE)
        pairs, residual = list(zip(self.layers * turns, inputs, strict=False)), torch.zeros_like(inputs[0])
        lengths = [self.queue_lengths(*pair) for pair in pairs]
        touched = sum(each.count_nonzero().item() for each in lengths) / turns
        read_bytes = touched * self.expert_bytes + self.other_bytes
        flops = 6 * tokens * self.hidden * (spec.routing.top_k * spec.width + spec.shared_width)
        calls = [partial(layer.add_to, residual, values, self.norm) for layer, values in pairs]
        calls[0]()
        us = time_us(calls)
        peer = f"{self.grouped_mm_tflops(lengths[0]):.0f}" if tokens > 64 else ""
        rates = f"{read_bytes / us / 1e6:.2f} | {flops / us / 1e6:.0f}"
        return f"{tokens} | {us:.1f} | {read_bytes / 1e6:.0f} | {rates} | {peer}"

    def grouped_mm_tflops(self, lengths):
        """Of torch's two BF16 products alone, over rows that are already sorted. Up to 4 GiB of experts."""
        width = self.spec.width
        ends = lengths[: (4 << 30) // (6 * self.hidden * width)].cumsum(0, dtype=torch.int32)
        calls, rows = [], int(ends[-1])
        for outputs, inputs in [(2 * width, self.hidden), (self.hidden, width)]:
            values = torch.randn(rows, inputs, dtype=DTYPE, device=DEVICE)
            weight = values.new_empty(len(ends), outputs, inputs).normal_(std=inputs**-0.5)
            calls.append(partial(torch._grouped_mm, values, weight.mT, ends))
            calls[-1]()
        return 6 * rows * self.hidden * width / (2 * time_us(calls)) / 1e6


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 64, 2048, 8192])
    arguments = parser.parse_args()
    print(torch.cuda.get_device_name())
    print("| Model | Format | Tokens | µs | MB read | TB/s | TFLOP/s | `_grouped_mm`, TFLOP/s |")
    for model in arguments.models:
        layers = Layers(model)
        for tokens in arguments.tokens:
            print(f"| {model.rpartition('/')[2]} | {layers.format} | {layers.row(tokens)} |", flush=True)
        del layers
