"""Jobs that make Triton compile the decoder's and the sampler's kernels, each for a thread of its own.

The compiler releases the GIL, so they overlap with the test of the attention routes. All but the grammars'
mask only save time, since the warm-up would reach their kernels.
"""

from collections.abc import Callable
from functools import partial

import torch

from fmha_serve.engine.sampling.draw import draw, report_logprobs
from fmha_serve.engine.sampling_params import SamplingParams
from fmha_serve.models.build import Model
from fmha_serve.models.decoder import Decoder, Layer
from fmha_serve.models.self_attention import SelfAttention

ROW_COUNTS = (1, 2)
"""More rows could reach cuBLAS, which keeps a workspace for each thread, at the KV cache's cost."""


def compile_jobs(model: Model, *, is_sharded: bool = False) -> list[Callable[[], None]]:
    """A sharded model's layers hold collectives, which threads would reach in another order on each rank."""
    jobs: list[Callable[[], None]] = [partial(_mask, model)]
    jobs += [partial(_draw, model, dtype) for dtype in {model.embedding.dtype, torch.float32}]
    if isinstance(model, Decoder) and not is_sharded:
        unlike = {(type(layer.attention), type(layer.feed_forward)): layer for layer in model.layers}
        for count in ROW_COUNTS:
            residual = model.embedding.new_zeros(count, model.config.hidden_size)
            jobs.append(partial(_run_head, model, residual))
            for layer in unlike.values():
                jobs += [
                    partial(job, layer, residual) for job in (_run_attention_products, _run_feed_forward)
                ]
    return jobs


def _run_attention_products(layer: Layer, residual: torch.Tensor) -> None:
    if isinstance(layer.attention, SelfAttention):
        layer.attention.qkv.normed(residual, layer.attention_norm)
    mixed = residual.new_zeros(len(residual), layer.spec.num_heads * layer.spec.output_dim)
    layer.attention.output.add_to(residual, mixed)


def _run_feed_forward(layer: Layer, residual: torch.Tensor) -> None:
    layer.feed_forward.add_to(residual, residual, layer.feed_forward_norm)


def _run_head(model: Model, residual: torch.Tensor) -> None:
    model.logits(residual)


def _draw(model: Model, dtype: torch.dtype) -> None:
    logits = torch.zeros(1, model.config.vocab_size, dtype=dtype, device=model.device)
    tokens = draw(logits, [SamplingParams()], [0], [0])
    if dtype == model.embedding.dtype:  # FP32 is for edited logits, which are never reported
        report_logprobs(logits, tokens, 1)


def _mask(model: Model) -> None:
    from fmha_serve.engine.grammar.mask_kernel import forbid_tokens  # a CPU install has no Triton

    logits = torch.zeros(1, model.config.vocab_size, dtype=model.embedding.dtype, device=model.device)
    forbid_tokens(logits, torch.zeros(logits.shape[1] + 2, dtype=torch.int32, device=model.device), 1)
