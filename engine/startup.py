"""From a deployment to a warm runner. Whatever can fail quickly comes before the weights."""

import gc
import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from fmha_serve.backends.flashinfer import TrtllmGen
from fmha_serve.core.batch import BatchLimits
from fmha_serve.core.case import Phase
from fmha_serve.core.errors import SetupError
from fmha_serve.core.tensors import TORCH_DTYPES
from fmha_serve.engine.deployment import Deployment
from fmha_serve.engine.graphs import cuda_recorder
from fmha_serve.engine.runner import Runner
from fmha_serve.engine.scheduler import Step
from fmha_serve.engine.warmup import (
    attend_at_every_batch_size,
    largest_steps,
    steps_on_every_path,
)
from fmha_serve.models.calibration import calibrate
from fmha_serve.models.decoder import Decoder
from fmha_serve.models.hub import weight_files
from fmha_serve.models.weights import Checkpoint, RandomWeights
from fmha_serve.selector.attention import RoutedAttention

logger = logging.getLogger(__name__)

GIB = 2**30
CPU_CACHE_BYTES = GIB
CPU_CACHE_TOKENS = 2**16


def start(deployment: Deployment) -> tuple[RoutedAttention, Runner, BatchLimits]:
    """The limits that it gives are the deployment's, but for a context that the cache cannot hold."""
    cache, limits = deployment.cache, deployment.limits
    with _stage("Building and testing the attention routes", "lower --max_batch_size or --max_seq_len"):
        attention = RoutedAttention(cache, limits)
        attention.self_test()
    with _stage("Loading the weights", "use a smaller model"):
        model = load_model(deployment)
    runner = Runner(model, attention, cache.page_size, limits.max_requests)
    free_bytes = None
    if deployment.device.is_gpu:
        with _stage(
            "Measuring the largest step", "lower --max_num_tokens, --max_batch_size or --max_seq_len"
        ):
            cache.allocate(cache.page_size, scales=model.kv_scales)
            free_bytes = _free_bytes_at_peak(runner, largest_steps(limits, cache.page_size))
    with _stage("Allocating the KV cache and warming up", "lower --free_gpu_memory_fraction"):
        reuse = deployment.settings.kv_cache_config.enable_block_reuse
        cache.allocate(cache_tokens(deployment, free_bytes), reuse=reuse, scales=model.kv_scales)
        limits = _fit_to_cache(deployment)
        if deployment.graph_batch_sizes and attention.capturable:
            logger.info(
                "Capturing CUDA graphs for %s requests", ", ".join(map(str, deployment.graph_batch_sizes))
            )
            runner.capture_graphs(deployment.graph_batch_sizes, cuda_recorder())
        elif deployment.graph_batch_sizes:
            logger.warning("A decode route cannot run under a CUDA graph, so decoding is eager and slower.")
        _run(runner, steps_on_every_path(limits, cache.page_size))
        for route in cache.routes.routes:
            # It picks a decode cubin by the batch size, and loads each when it first picks it.
            if route.library == TrtllmGen.name and route.case.phase is Phase.DECODE:
                attend_at_every_batch_size(attention, route, limits)
    attention.reset_calls()
    return attention, runner, limits


def cache_tokens(deployment: Deployment, free_bytes: int | None) -> int:
    """The smallest of the limits that apply. `free_bytes` is None on the CPU."""
    config, per_token = deployment.settings.kv_cache_config, deployment.bytes_per_token
    caps = [config.max_tokens] if config.max_tokens else []
    if config.max_gpu_total_bytes:
        caps.append(config.max_gpu_total_bytes // per_token)
    if free_bytes is not None:
        caps.append(int(free_bytes * config.free_gpu_memory_fraction) // per_token)
    if caps:
        return min(caps)
    asked_context = (deployment.settings.max_seq_len or 0) + deployment.cache.page_size - 1
    return max(min(CPU_CACHE_BYTES // per_token, CPU_CACHE_TOKENS), asked_context)


@contextmanager
def _stage(name: str, fix: str) -> Iterator[None]:
    logger.info("%s ...", name)
    started = time.perf_counter()
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise SetupError(
            [f"{name} ran out of GPU memory.\nFix: free the GPU of other work, or {fix}."]
        ) from error
    logger.info("%s took %.1f s", name, time.perf_counter() - started)


def load_model(deployment: Deployment) -> Decoder:
    settings = deployment.settings
    dtype, device = TORCH_DTYPES[deployment.dtype], torch.device(deployment.device.torch_name)
    config, layers = deployment.model_config, deployment.cache.layers
    if settings.load_format == "dummy":
        return calibrate(Decoder(config, RandomWeights(dtype, device)), layers)
    files = weight_files(settings.model, settings.revision)
    return calibrate(Decoder(config, Checkpoint(files, dtype, device)), layers)


def _run(runner: Runner, steps: Iterable[Step]) -> None:
    for step in steps:
        for picks in runner.launch(step):
            picks.download.wait()


def _free_bytes_at_peak(runner: Runner, steps: Iterable[Step]) -> int:
    gc.collect()  # an earlier engine of this process may still hold memory and graphs
    torch.cuda.reset_peak_memory_stats()
    _run(runner, steps)
    transient = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    torch.cuda.empty_cache()
    # Asked last, so that it counts what the steps left behind: workspaces and loaded kernels.
    free, _ = torch.cuda.mem_get_info()
    logger.info("%.2f GiB are free, and the largest step takes %.2f GiB", free / GIB, transient / GIB)
    return free - transient


def _fit_to_cache(deployment: Deployment) -> BatchLimits:
    limits, cache = deployment.limits, deployment.cache
    capacity = cache.allocator.num_pages * cache.page_size
    logger.info("The KV cache holds %d tokens (%.2f GiB)", capacity, capacity * cache.bytes_per_token / GIB)
    if capacity >= limits.max_seq_len:
        return limits
    shortfall = f"The KV cache holds {capacity} tokens, fewer than max_seq_len ({limits.max_seq_len})."
    more = "kv_cache_config.max_tokens, max_gpu_total_bytes or free_gpu_memory_fraction, whichever limits it"
    if deployment.settings.max_seq_len:
        raise SetupError([f"{shortfall}\nFix: pass --max_seq_len {capacity}, or raise {more}."])
    logger.warning("%s Requests are limited to %d tokens. For more, raise %s.", shortfall, capacity, more)
    return replace(limits, max_seq_len=capacity)
