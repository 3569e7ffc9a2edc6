"""Holds the loaded modules to what the routes were planned for, by running them on a few tokens."""

import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.attention import sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from fmha_serve.backends.sdpa.kernel import BACKENDS
from fmha_serve.core.case import LayerSpec
from fmha_serve.core.errors import FmhaServeError, SetupError
from fmha_serve.models.adapter.modules import (
    SERVING,
    Call,
    body_of,
    detach_body,
    load_modules,
    rule_of,
    run_head,
    run_sequence,
    run_tokens,
)
from fmha_serve.models.calibration import sample_tokens
from fmha_serve.models.checkpoint.weights import Weights
from fmha_serve.models.families.adapted import Adapted, refusal

NUM_TOKENS = 11

_BOOKKEEPING = ("position_ids", "cache_position", "s_aux")
"""The tensors among a call's options that are harmless, or that are served."""


class Recorder:
    """Plain causal attention over all tokens, which keeps each call."""

    def __init__(self) -> None:
        self.calls: list[Call] = []

    def __call__(self, call: Call) -> torch.Tensor:
        self.calls.append(call)
        query, key, value = (each.transpose(0, 1)[None] for each in (call.query, call.key, call.value))
        with sdpa_kernel(BACKENDS):
            mixed = scaled_dot_product_attention(
                query, key, value, is_causal=True, scale=logit_scale(call), enable_gqa=True
            )
        return mixed[0].transpose(0, 1).contiguous()


def logit_scale(call: Call) -> float:
    return float(call.options.get("scaling") or call.query.shape[2] ** -0.5)


def load_inspected(config: Adapted, weights: Weights) -> Any:
    """The model, `SERVING`. Raises a `SetupError` unless serving will give its own results."""
    try:
        model = load_modules(config, weights)
        obstacle = next(_obstacles(model, config), None)
    except (torch.OutOfMemoryError, FmhaServeError):
        raise
    except Exception as error:  # the modules are a program, and may fail in any way
        obstacle = f"it does not load and run with another attention ({type(error).__name__}: {error})"
    if obstacle:
        raise SetupError([refusal(f"The model is a {config.architecture}, which", [obstacle])])
    return model


def _obstacles(model: Any, config: Adapted) -> Iterator[str]:
    """Each step takes for granted that those before it found nothing."""
    tokens = sample_tokens(config.vocab_size, model.device)[: min(NUM_TOKENS, config.context_length)]
    together, apart = Recorder(), Recorder()
    expected = run_sequence(model, tokens, together).logits[0].float()
    if len(together.calls) != len(config.specs):
        yield f"its {len(config.specs)} layers make {len(together.calls)} attention calls"
    for number, (call, spec) in enumerate(zip(together.calls, config.specs, strict=True)):
        yield from (f"layer {number} {fault}" for fault in _faults(call, spec, config.context_length))
    if expected.shape[1] != config.vocab_size:
        yield f"it gives {expected.shape[1]} logits for a vocabulary of {config.vocab_size}"

    model.set_attn_implementation(SERVING)
    positions = torch.arange(len(tokens), device=model.device)
    body = detach_body(model)  # as it will be served
    found = run_head(model, run_tokens(body, tokens, positions, apart).last_hidden_state[:, 0]).float()
    body_of(model).forward = body
    if any(call.mask is not None for call in apart.calls):
        yield "it builds its own attention mask"
    tolerance = max(1e-4, 2 * torch.finfo(model.dtype).eps)
    if not expected.isfinite().all():
        yield f"its logits are not finite in {model.dtype} (--dtype chooses another type)"
    if not (found - expected).norm() <= tolerance * expected.norm():
        yield "its tokens meet outside attention, or it does not take their positions from position_ids"


def _faults(call: Call, spec: LayerSpec, context: int) -> Iterator[str]:
    shapes = [tuple(each.shape[1:]) for each in (call.query, call.key, call.value)]
    planned = [(heads, spec.head_dim) for heads in (spec.num_heads, spec.num_kv_heads, spec.num_kv_heads)]
    if shapes != planned:
        yield f"has queries, keys and values of {shapes}, where its config.json suggests {planned}"
    for name, value in call.options.items():
        if isinstance(value, torch.Tensor) and name not in _BOOKKEEPING:
            yield f"passes {name} to its attention"
    if (cap := call.options.get("softcap")) != spec.soft_cap:
        yield f"caps its logits at {cap}, where its config.json suggests {spec.soft_cap}"
    if (call.options.get("s_aux") is not None) != spec.has_sinks:
        yield "differs from the others in having sinks"
    if not (rule := rule_of(call.mask)):
        yield "adds a bias to its attention logits, or builds its own mask"
    elif not _is_causal(rule, spec.window or context, context):
        yield f"does not attend to the last {spec.window or context} tokens, as its config.json suggests"


def _is_causal(rule: Any, window: int, context: int) -> bool:
    keys, first = torch.arange(context), torch.tensor(0)
    queries = torch.tensor([0, context // 3, context - 1])[:, None]
    return bool((rule(first, first, queries, keys) == ((keys <= queries) & (keys > queries - window))).all())


def waits_for_device(model: Any) -> bool:
    """Whether a pass copies between the host and the GPU, which a CUDA graph cannot hold."""
    zeros = torch.zeros(2, dtype=torch.int64, device=model.device)
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        run_tokens(model, zeros, zeros, lambda call: call.query)
    except RuntimeError as error:
        if "synchronizing" not in str(error):
            raise
        return True
    finally:
        torch.cuda.set_sync_debug_mode(mode)
    return False
