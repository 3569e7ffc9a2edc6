"""Jobs that make Triton compile the decoder's and the sampler's kernels, each for a thread of its own.

The compiler releases the GIL, so they overlap with the test of the attention routes. All but the grammars'
mask only save time, since the warm-up would reach their kernels.
"""

from collections.abc import Callable
from functools import partial

import torch

from fmha_serve.engine.draw import draw, report_logprobs
from fmha_serve.engine.sampling_params import SamplingParams
from fmha_serve.models.decoder import Decoder
from fmha_serve.models.self_attention import SelfAttention

ROW_COUNTS = (1, 2)
"""More rows could reach cuBLAS, which keeps a workspace for each thread, at the KV cache's cost."""


def compile_jobs(model: Decoder) -> list[Callable[[], None]]:
    return [
        *(partial(job, model, count) for job in (_run_attention_products, _run_mlp) for count in ROW_COUNTS),
        *(partial(_draw, model, dtype) for dtype in {model.embedding.dtype, torch.float32}),
        partial(_mask, model),
    ]


def _run_attention_products(model: Decoder, num_rows: int) -> None:
    config, layer = model.config, model.layers[0]
    residual = model.embedding.new_zeros(num_rows, config.hidden_size)
    if not isinstance(layer.attention, SelfAttention):
        return
    layer.attention.qkv.normed(residual, layer.attention_norm)
    layer.attention.output.add_to(
        residual, residual.new_zeros(num_rows, config.num_attention_heads * config.head_dim)
    )


def _run_mlp(model: Decoder, num_rows: int) -> None:
    residual = model.embedding.new_zeros(num_rows, model.config.hidden_size)
    layer = model.layers[0]
    layer.feed_forward.add_to(residual, residual, layer.feed_forward_norm)
    model.logits(residual)


def _draw(model: Decoder, dtype: torch.dtype) -> None:
    logits = torch.zeros(1, model.config.vocab_size, dtype=dtype, device=model.device)
    tokens = draw(logits, [SamplingParams()], [0], [0])
    if dtype == model.embedding.dtype:  # FP32 is for edited logits, which are never reported
        report_logprobs(logits, tokens, 1)


def _mask(model: Decoder) -> None:
    from fmha_serve.engine.grammar_kernel import forbid_tokens  # a CPU install has no Triton

    logits = torch.zeros(1, model.config.vocab_size, dtype=model.embedding.dtype, device=model.device)
    forbid_tokens(logits, torch.zeros(logits.shape[1] + 2, dtype=torch.int32, device=model.device), 1)
