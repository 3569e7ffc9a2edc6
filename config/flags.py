"""trtllm-serve's flags, and their precedence: defaults < YAML < flags that were typed < `--set`."""

import argparse
import os
from dataclasses import dataclass
from functools import partial

from fmha_serve.config.settings import Settings
from fmha_serve.config.tree import Tree, merged, nested
from fmha_serve.config.triage import with_current_names
from fmha_serve.config.yaml_text import parse_yaml, read_yaml_file
from fmha_serve.core.errors import ConfigError

API_KEY_VARIABLE = "FMHA_SERVE_API_KEY"


@dataclass(frozen=True)
class Flag:
    """Sets one key. What becomes of the key is for `Settings` and `keys` to say."""

    names: str
    """Its name, then its aliases."""

    help: str = argparse.SUPPRESS
    key: str | None = None
    """The dotted key, if that is not the flag's name."""

    constant: bool | None = None
    """Set for a switch, which takes no value."""

    @property
    def destination(self) -> str:
        return self.key or self.names.split()[0]


FLAGS = (
    Flag("host", "address to listen on (localhost)"),
    Flag("port", "port to listen on; 0 picks a free one (8000)"),
    Flag("served_model_name", "the model's name in the API"),
    Flag("api_key", f"key that clients must send; ${API_KEY_VARIABLE} keeps it out of the process list"),
    Flag("report_addr", "file that gets the bound host:port"),
    Flag("log_level", "error, warning, info or debug (info)"),
    Flag("device", "auto, cpu or cuda (auto)"),
    Flag("kernel_dir", "folder of built kernels, which `warm` fills and `serve` reads"),
    Flag("profile", "file of measured library orders, which `tune` writes and the other commands read"),
    Flag("revision hf_revision", "branch, tag or commit on the Hugging Face Hub"),
    Flag("tokenizer", "name or folder of the tokenizer (the model's)"),
    Flag("chat_template", "Jinja chat template, or a file that holds one (the tokenizer's)"),
    Flag("tool_parser", "how the model writes calls: auto, none, qwen3, llama3, mistral and more (auto)"),
    Flag("reasoning_parser", "how it marks its reasoning: auto, none, qwen3, deepseek-r1 and more (auto)"),
    Flag("dtype", "auto, bf16, fp16 or fp32 (auto: the checkpoint's)"),
    Flag("load_format", "auto, or dummy for random weights (auto)"),
    Flag("max_batch_size", "requests in one step (2048)"),
    Flag("max_num_tokens", "tokens in one step; longer prompts are chunked (8192)"),
    Flag("max_seq_len", "prompt and output tokens of one request (the model's context)"),
    Flag("kv_cache_dtype", "auto, bf16, fp16, fp32, fp8, nvfp4 or fp8_nvfp4 (auto)", "kv_cache_config.dtype"),
    Flag(
        "free_gpu_memory_fraction kv_cache_free_gpu_memory_fraction",
        "share of the free GPU memory that the KV cache takes (0.9)",
        "kv_cache_config.free_gpu_memory_fraction",
    ),
    Flag("tensor_parallel_size tp_size", "ranks that split each layer (1)"),
    Flag("enable_attention_dp", "those ranks split the requests, and each keeps all heads", constant=True),
    Flag("moe_expert_parallel_size ep_size", "ways in which those ranks deal out the experts"),
    Flag("moe_tensor_parallel_size", "ways in which they cut each expert"),
    Flag("pipeline_parallel_size pp_size", "stages that split the layers (1)"),
    Flag("context_parallel_size cp_size", "ranks that split each sequence's pages, by Helix (1)"),
    Flag("gpus_per_node", "the most GPUs to use on each machine (all)"),
    Flag("modeling_v2", "model targets: off, auto or require (auto)"),
    # The rest are accepted or refused as `keys` says, and left out of --help.
    Flag("moe_cluster_parallel_size cluster_size"),
    Flag("no_telemetry", key="telemetry", constant=False),
    *(Flag(name, constant=True) for name in (
        "allow_request_chat_template", "enable_chunked_prefill", "enable_locality_domains",
        "enable_sleep_mode", "enable_visual_gen", "grpc", "telemetry", "trust_remote_code",
    )),
    *(Flag(name) for name in (
        "backend", "custom_module_dirs", "custom_tokenizer", "disagg_cluster_uri", "generation_config",
        "grpc_protocol", "max_beam_width", "media_io_kwargs", "metadata_server_config_file",
        "middleware", "num_input_processor_workers", "num_media_load_workers", "num_postprocess_workers",
        "num_serve_frontends", "otlp_traces_endpoint", "post_processor_hook",
        "server_role", "video_pruning_rate", "visual_gen_args",
    )),
)  # fmt: skip


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds MODEL and the flags. A flag that is not typed sets nothing, so it cannot hide the YAML."""
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face name or a folder")
    parser.add_argument("--config", "--extra_llm_api_options", metavar="FILE", help="trtllm-serve's YAML")
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="sets a dotted key to a YAML value, over the file and the flags; can be repeated",
    )
    for flag in FLAGS:
        names = [f"--{name}" for name in flag.names.split()]
        add = partial(parser.add_argument, dest=flag.destination, default=argparse.SUPPRESS, help=flag.help)
        if flag.constant is None:
            add(*names, metavar="VALUE")
        else:
            add(*names, action="store_const", const=flag.constant)


def settings_from(args: argparse.Namespace) -> Settings:
    """The settings for a command line that was parsed after `add_arguments`."""
    typed = {flag.destination for flag in FLAGS} & set(vars(args))
    sources = [
        read_yaml_file(args.config) if args.config is not None else {},
        {"api_key": os.environ[API_KEY_VARIABLE]} if API_KEY_VARIABLE in os.environ else {},
        {"model": args.model},
        *(nested(key, getattr(args, key)) for key in sorted(typed)),
        *map(_assignment, args.set),
    ]
    # Old names go first, or a file's old name would not yield to the flag for the same key.
    return Settings.build(**merged(*map(with_current_names, sources)))


def _assignment(text: str) -> Tree:
    key, equals, value = text.partition("=")
    if not equals:
        raise ConfigError(
            f"--set {text} has no value. Write KEY=VALUE, as in --set kv_cache_config.dtype=fp8"
        )
    # An empty value would be YAML's null, and `--set api_key=$UNSET` would then turn the key check off.
    return nested(key.strip(), parse_yaml(value, f"--set {key}") if value.strip() else "")
