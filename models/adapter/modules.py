"""A transformers model, loaded, and called with an attention function of the caller's."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import AttentionInterface, AttentionMaskInterface, AutoModelForCausalLM
from transformers.utils.logging import disable_progress_bar

from fmha_serve.core.errors import ConfigError
from fmha_serve.models.adapter.describe import transformers_config
from fmha_serve.models.checkpoint.hub import weight_files
from fmha_serve.models.checkpoint.tensor_files import UNQUANTIZED, list_tensors
from fmha_serve.models.checkpoint.weights import Checkpoint, Weights
from fmha_serve.models.families.adapted import Adapted

SERVING = "fmha_serve"
"""The attention implementation for which transformers builds no mask."""

INSPECTING = "fmha_serve_inspecting"
"""The same, but each mask has its `rule`: a function of (batch, head, query, key) indices."""

_CHECK = "Check that the checkpoint is complete, and that config.json and model_kwargs match it."


class Call(NamedTuple):
    """What a layer asks of attention. The first three are [token, head, dim]."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    mask: Any
    options: Mapping[str, Any]


Attend = Callable[[Call], torch.Tensor]
"""Is called by each layer in turn, and gives [token, head, dim]."""

# Not an argument of the forward pass, since some models do not hand those on to their layers.
_attend: ContextVar[Attend] = ContextVar("attend")


def load_modules(config: Adapted, weights: Weights) -> Any:
    """The causal language model, on the device and `INSPECTING`."""
    AttentionInterface.register(SERVING, _attention)
    AttentionInterface.register(INSPECTING, _attention)
    AttentionMaskInterface.register(INSPECTING, _mask_with_rule)
    disable_progress_bar()  # type: ignore[no-untyped-call]
    own_config = transformers_config(config.transformers_keys)
    options: dict[str, Any] = {"dtype": weights.dtype, "attn_implementation": INSPECTING}
    if isinstance(weights, Checkpoint):
        model = _read(own_config, weights, options).to(weights.device)
    else:
        with torch.random.fork_rng([weights.device] if weights.device.type == "cuda" else []), weights.device:
            torch.manual_seed(0)
            model = AutoModelForCausalLM.from_config(own_config, **options)  # type: ignore[no-untyped-call]
    for module in model.modules():
        _fix_frequencies(module)
    return model.eval().requires_grad_(False)


def body_of(model: Any) -> Any:
    """The module that the head calls for its hidden states."""
    base = model.model if model.base_model is model else model.base_model  # Llama 4 misnames its base
    return getattr(base, "decoder", base)


def detach_body(model: Any) -> Any:
    """Gives the body's forward pass, and leaves `model` to `run_head`.

    Heads scale, cap or cut their logits in the model's own `forward`, so `lm_head` would not do.
    """
    body = body_of(model)
    forward, zero = body.forward, torch.zeros(1, dtype=torch.int64, device=model.device)
    output_type = type(run_tokens(forward, zero, zero, lambda call: call.query))
    body.forward = lambda *_, inputs_embeds, **__: output_type(last_hidden_state=inputs_embeds)
    return forward


def run_head(model: Any, hidden: torch.Tensor) -> torch.Tensor:
    logits: torch.Tensor = model(inputs_embeds=hidden[None], use_cache=False).logits[0]
    return logits


def run_tokens(forward: Any, tokens: torch.Tensor, positions: torch.Tensor, attend: Attend) -> Any:
    """Each token is a sequence of its own, so that nothing but attention can mix two requests."""
    return _run(forward, attend, input_ids=tokens[:, None], position_ids=positions[:, None])


def run_sequence(forward: Any, tokens: torch.Tensor, attend: Attend) -> Any:
    """The tokens are one prompt, as transformers itself would run it."""
    return _run(forward, attend, input_ids=tokens[None])


def rule_of(mask: Any) -> Any:
    """Of a mask that was built while `INSPECTING`, or of a slice of one. None for any other."""
    return getattr(mask, "rule", None) or getattr(getattr(mask, "_base", None), "rule", None)


def _run(forward: Any, attend: Attend, **inputs: torch.Tensor) -> Any:
    before = _attend.set(attend)
    try:
        return forward(**inputs, use_cache=False)
    finally:
        _attend.reset(before)


def _read(own_config: Any, weights: Checkpoint, options: dict[str, Any]) -> Any:
    _refuse_quantized(weights.folder)
    try:
        # transformers reads the files, since it alone knows each model's renamed, tied and fused tensors.
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            weights.folder,
            config=own_config,
            trust_remote_code=False,
            use_safetensors=True,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **options,
        )
    except RuntimeError as error:  # as where one of the experts that it stacks is missing
        raise ConfigError(
            f"transformers cannot load the weights in {weights.folder}. {_CHECK}\nThe cause: {error}"
        ) from error
    model, report = loaded
    # It would fill these with random numbers.
    if faulty := sorted({*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}):
        raise ConfigError(
            f"The weights in {weights.folder} lack {faulty[0]}, or hold it in another shape "
            f"({len(faulty)} such in all). {_CHECK}"
        )
    return model


def _refuse_quantized(folder: Path) -> None:
    """Where config.json does not declare them, transformers would take the codes for the weights."""
    for path in weight_files(str(folder)):
        for name, stored in list_tensors(path).items():
            if name.endswith(".weight") and stored.dtype not in (*UNQUANTIZED, "F64"):
                raise ConfigError(
                    f"{name} in {folder} is stored as {stored.dtype}, but the transformers adapter takes no "
                    "quantized weights. Use the model's unquantized checkpoint."
                )


def _fix_frequencies(module: Any) -> None:
    """Within our context they never change, and looking whether they should would wait for the GPU."""

    def fixed(kind: Any) -> Any:
        if isinstance(kind, dict):
            return {layer_type: fixed(each) for layer_type, each in kind.items()}
        return "default" if kind in ("dynamic", "longrope") else kind

    if hasattr(module, "rope_type") and hasattr(module, "original_max_seq_len"):
        module.rope_type = fixed(module.rope_type)


def _attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """transformers gives [batch, head, token, dim], and takes [batch, token, head, dim] back."""
    batch = len(query)
    query, key, value = (each.transpose(1, 2).flatten(0, 1).contiguous() for each in (query, key, value))
    return _attend.get()(Call(query, key, value, attention_mask, options)).unflatten(0, (batch, -1)), None


def _mask_with_rule(
    *, batch_size: int, q_length: int, kv_length: int, mask_function: Any, **options: Any
) -> torch.Tensor:
    # A model that computes with its mask gets a tensor without the rule, and is found out by that.
    mask: Any = torch.zeros(batch_size, 1, q_length, kv_length, device=options.get("device"))
    mask.rule = mask_function
    return mask  # type: ignore[no-any-return]
