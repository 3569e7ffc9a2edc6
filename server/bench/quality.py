"""`fmha-serve bench quality`: what each KV dtype costs in accuracy, on the user's model and text."""

import argparse
import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from fmha_serve.config import flags
from fmha_serve.config.settings import Settings
from fmha_serve.core.case import Dtype
from fmha_serve.core.errors import ConfigError, SetupError
from fmha_serve.engine.deployment import Deployment, plan_deployment
from fmha_serve.engine.text import load_codec
from fmha_serve.models.families.registry import read_model_config
from fmha_serve.server.bench.files import check_json_writable, write_json

logger = logging.getLogger(__name__)

DEFAULT_WINDOW = 2048
CHARACTERS_READ_PER_TOKEN = 16
"""Prose has about four. The rest of a large file is never read."""

_COLUMNS = {
    "kv_dtype": ("KV dtype", ""),
    "bytes_per_token": ("bytes/token", ","),
    "kl_divergence": ("mean KL", ".4f"),
    "top1_agreement": ("top-1 agreement", ".1%"),
    "perplexity": ("perplexity", ".3f"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_arguments(parser)
    add = parser.add_argument_group("benchmark").add_argument
    add("--text", type=Path, metavar="FILE", required=True, help="UTF-8 text, like what the model will see")
    add("--tokens", type=int, default=8192, help="how much of the text to use, from its start (default 8192)")
    add("--window", type=int, help=f"tokens in each prompt (default {DEFAULT_WINDOW}, or the whole context)")
    add("--json", type=Path, metavar="FILE", help="also write the results here, after each dtype")


def run(args: argparse.Namespace) -> None:
    if args.tokens < 2 or (args.window is not None and args.window < 2):
        raise ConfigError("--tokens and --window must be at least 2: one token to read, and one to predict.")
    settings = flags.settings_from(args)
    text = _read_text(args.text, args.tokens)
    model = read_model_config(settings.model, settings.revision, settings.model_kwargs)
    context = settings.max_seq_len or model.context_length
    window = args.window or min(DEFAULT_WINDOW, context)
    if window > context:
        raise ConfigError(f"--window is {window}, but the context is {context} tokens. Lower it.")
    deployments = _plan(settings.model_copy(update={"max_seq_len": window, "max_batch_size": 1}))
    windows = _cut_into_windows(settings, text, args.tokens, window)
    if not windows:
        raise ConfigError(f"--text {args.text} has fewer than two tokens. Give a few thousand.")
    if max(map(max, windows)) >= model.vocab_size:
        raise ConfigError(
            f"The tokenizer has more tokens than the model's {model.vocab_size}. Check --tokenizer."
        )
    report: dict[str, Any] = {
        "model": settings.model,
        "device": str(deployments[0].device),
        "window": window,
        "predicted_tokens": sum(len(each) - 1 for each in windows),
        "results": [],
    }
    check_json_writable(args.json)
    from fmha_serve.engine.quality import QualityMeter

    meter = QualityMeter(windows)
    for deployment in deployments:
        # What the layers got, which on some GPUs is not what they asked for.
        name = "+".join(dict.fromkeys(layer.kv_dtype for layer in deployment.cache.layers))
        logger.info("Measuring %s ...", name)
        row = {"kv_dtype": name, "bytes_per_token": deployment.bytes_per_token}
        report["results"].append(row | asdict(meter.measure(deployment)))
        write_json(report, args.json)
    _print(report)


def _read_text(path: Path, num_tokens: int) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            return file.read(num_tokens * CHARACTERS_READ_PER_TOKEN)
    except OSError as error:
        raise ConfigError(f"Cannot read --text {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise ConfigError(f"--text {path} is not UTF-8 ({error.reason}). Save it as UTF-8.") from error


def _cut_into_windows(settings: Settings, text: str, num_tokens: int, window: int) -> list[list[int]]:
    """Each starts as a prompt does, with the tokenizer's beginning-of-sequence token if it adds one."""
    codec = load_codec(settings)
    if codec is None:
        raise ConfigError(f"{settings.model} has no tokenizer to read the text with. Pass --tokenizer.")
    opening = codec.encode("", add_special_tokens=True, max_seq_len=window)[:1]
    tokens = codec.encode(text, add_special_tokens=False, max_seq_len=len(text))[:num_tokens]
    step = window - len(opening)
    windows = (opening + tokens[start : start + step] for start in range(0, len(tokens), step))
    return [each for each in windows if len(each) > 1]


def _plan(settings: Settings) -> list[Deployment]:
    """The unquantized reference. Then the cache that the settings name, or else each quantized one."""
    cache = settings.kv_cache_config

    def plan_with(dtype: Dtype) -> Deployment:
        uniform = cache.model_copy(update={"dtype": dtype, "layer_dtypes": {}})
        return plan_deployment(settings.model_copy(update={"kv_cache_config": uniform}))

    as_given = plan_deployment(settings)
    deployments = [plan_with(as_given.dtype)]
    if cache.dtype or cache.layer_dtypes:
        return [*deployments, as_given]
    for dtype in (Dtype.FP8, Dtype.FP8_NVFP4, Dtype.NVFP4):
        try:
            deployments.append(plan_with(dtype))
        except SetupError as error:
            logger.warning("Leaving out %s, which cannot be served here.\n%s", dtype, error)
    return deployments


def _print(report: dict[str, Any]) -> None:
    table = Table(box=None)
    for heading, spec in _COLUMNS.values():
        table.add_column(heading, justify="right" if spec else "left")
    for row in report["results"]:
        table.add_row(*(format(row[name], spec) for name, (_, spec) in _COLUMNS.items()))
    print(f"{report['predicted_tokens']:,} tokens in windows of {report['window']:,}, on {report['device']}")
    Console().print(table)
