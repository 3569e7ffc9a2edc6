"""What becomes of each trtllm-serve key and flag that is not a field of `Settings`.

To make one of them take effect, delete it here and add the field.
"""

from dataclasses import dataclass
from enum import Enum, auto

OFF = ("false", "no", "off", "0")
ON = ("true", "yes", "on", "1")


class Fate(Enum):
    IGNORED = auto()
    """It only tunes something that we do not have: accepted, and named in one log line."""

    UNSERVED = auto()
    """Ignoring it would change behaviour, but not the routes: `check` warns and `serve` refuses."""

    REFUSED = auto()
    """Ignoring it would change behaviour: an error."""


@dataclass(frozen=True)
class Key:
    fate: Fate
    harmless: tuple[str, ...] = ()
    """Values, in lower case, that ask for what we do anyway. They pass in silence, as null does."""

    feature: str = ""
    """What a refused key asks for."""


def _ignored(names: str, block: str = "") -> dict[str, Key]:
    return {block + name: Key(Fate.IGNORED) for name in names.split()}


def _refused(feature: str, *harmless: str) -> Key:
    return Key(Fate.REFUSED, harmless, feature)


def _unserved(*harmless: str) -> Key:
    return Key(Fate.UNSERVED, harmless)


_DISAGGREGATION = _refused("disaggregated serving")
_PYTHON_PLUGIN = _refused("loading Python code named in the configuration")
_MULTIMODAL = _refused("image, audio or video input")

KEYS: dict[str, Key] = {
    **_ignored("""
        allreduce_strategy attn_backend batch_wait_max_tokens_ratio batch_wait_timeout_iters
        batch_wait_timeout_ms enable_autotuner enable_lm_head_tp_in_adp
        enable_locality_domains enable_min_latency enable_tokenization_cache
        guided_decoding_backend max_input_len moe_cluster_parallel_size num_input_processor_workers
        num_media_load_workers num_postprocess_workers num_serve_frontends prefill_capture_num_tokens
        prefill_cuda_graph_backend print_iter_log torch_compile_config grpc_protocol
    """),
    **_ignored("""
        avg_seq_len block_reuse_config disk_cache_size enable_partial_reuse host_cache_size
        use_kv_cache_manager_v2
    """, "kv_cache_config."),
    **_ignored("""
        advanced_sampling_mode draft_len_schedule is_keep_all is_public_pool is_use_oldest relaxed_delta
        relaxed_topk use_mtp_vanilla
    """, "speculative_config."),
    **_ignored("fuse_qkv_index_projection", "sparse_attention_config."),
    **_ignored("backend load_balancer max_num_tokens use_low_precision_moe_combine", "moe_config."),
    **_ignored("batching_wait_iters enable_balance timeout_iters", "attention_dp_config."),
    **_ignored("capacity_scheduler_policy context_chunking_policy", "scheduler_config."),
    **_ignored("use_nccl_for_alltoall", "cp_config."),
    "enable_iter_perf_stats": Key(Fate.IGNORED, ON),
    "return_perf_metrics": Key(Fate.IGNORED, ON),
    "enable_chunked_prefill": Key(Fate.IGNORED, ON),
    "cuda_graph_config.enable_padding": Key(Fate.IGNORED, ON),
    "telemetry": Key(Fate.IGNORED, OFF),
    "trust_remote_code": Key(Fate.IGNORED, OFF),  # a checkpoint's code never runs

    "sparse_attention_config.sparse_disable_index_value": _unserved(*ON),
    "sparse_attention_config.sparse_score_type": _unserved("max"),

    "allow_request_chat_template": _refused("a chat template sent in a request", *OFF),
    "backend": _refused("a backend other than pytorch", "pytorch"),
    "cache_transceiver_config.backend": _DISAGGREGATION,
    "cache_transceiver_config.max_tokens_in_buffer": _DISAGGREGATION,
    "custom_module_dirs": _PYTHON_PLUGIN,
    "custom_tokenizer": _PYTHON_PLUGIN,
    "disagg_cluster_uri": _DISAGGREGATION,
    "enable_sleep_mode": _refused("sleep mode", *OFF),
    "enable_visual_gen": _refused("image or video generation", *OFF),
    "generation_config": _refused("taking sampling defaults from generation_config.json", "trtllm"),
    "grpc": _refused("gRPC", *OFF),
    "kv_cache_config.event_buffer_max_size": _refused("publishing KV cache events", "0"),
    "lora_config": _refused("LoRA"),
    "max_beam_width": _refused("beam search", "1"),
    "media_io_kwargs": _MULTIMODAL,
    "metadata_server_config_file": _DISAGGREGATION,
    "middleware": _PYTHON_PLUGIN,
    "otlp_traces_endpoint": _refused("exporting traces"),
    "post_processor_hook": _PYTHON_PLUGIN,
    "server_role": _DISAGGREGATION,
    "speculative_config.use_dynamic_tree": _refused("tree-shaped speculation", *OFF),
    "speculative_config.use_relaxed_acceptance_for_thinking": _refused("relaxed acceptance of drafts", *OFF),
    "video_pruning_rate": _MULTIMODAL,
    "visual_gen_args": _refused("image or video generation"),
}  # fmt: skip

OLD_NAMES = {
    "kv_cache_free_gpu_memory_fraction": "kv_cache_config.free_gpu_memory_fraction",
    "speculative_config.num_nextn_predict_layers": "speculative_config.max_draft_len",
    "speculative_config.speculative_model_dir": "speculative_config.speculative_model",
}
