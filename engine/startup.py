"""From a deployment to a warm runner. Whatever can fail quickly comes first."""

import gc
import logging
import time
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import copy_context
from typing import cast

import torch

from fmha_serve.backends.flashinfer import TrtllmGen
from fmha_serve.core.batch import BatchLimits
from fmha_serve.core.case import LayerKind, Phase, Role
from fmha_serve.core.errors import SetupError
from fmha_serve.engine.cache_size import GIB, cache_size, fit_limits
from fmha_serve.engine.compiled.precompile import compile_jobs
from fmha_serve.engine.deployment import Deployment
from fmha_serve.engine.grammar.guides import Grammars
from fmha_serve.engine.graphs import cuda_recorder
from fmha_serve.engine.loading import Scales, cached_layers, load_drafter, weights_of
from fmha_serve.engine.parallel.peers import Peers
from fmha_serve.engine.parallel.pipeline import Pipeline
from fmha_serve.engine.runner import Runner, StepRunner
from fmha_serve.engine.scheduler import Step
from fmha_serve.engine.transfer import TokenTable
from fmha_serve.engine.warmup import WarmUp, attend_at_every_batch_size
from fmha_serve.models.build import Model, build_model, builds_alone, fit_to_cache, is_capturable
from fmha_serve.models.decoder import Decoder
from fmha_serve.selector.attention import RoutedAttention

logger = logging.getLogger(__name__)

_SMALLER_MODEL = "use a smaller model"
_LESS_CACHE = "lower --free_gpu_memory_fraction"


def start(
    deployment: Deployment, grammars: Grammars, peers: Peers | None = None
) -> tuple[list[RoutedAttention], StepRunner, BatchLimits]:
    """Gives the target's attention and then any draft model's.

    The limits that it gives are the deployment's, but for what the cache cannot hold.
    """
    limits, page_size, mapping = deployment.limits, deployment.cache.page_size, deployment.mapping
    attentions, target = _build_routes_and_load(deployment)
    table = TokenTable(target.config.vocab_size, limits.max_requests, deployment.draft_len, target.device)
    drafter, draft_scales = None, Scales()
    if deployment.draft_len and mapping.is_last_stage:
        with _stage("Setting up the drafter", _SMALLER_MODEL):
            drafter, draft_scales = load_drafter(deployment, target, attentions[-1], table)
    runner, pipeline = Runner(target, attentions[0], table, limits, page_size, drafter, peers), None
    if peers and mapping.pp > 1:
        pipeline = Pipeline(runner, cast(Decoder, target), peers, limits.max_tokens, deployment.draft_len)
    stepper: StepRunner = pipeline or runner
    scales = target.kv_scales | draft_scales
    free_bytes = None
    if deployment.device.is_gpu:
        with _stage(
            "Measuring the largest step", "lower --max_num_tokens, --max_batch_size or --max_seq_len"
        ):
            free_bytes = _measure(deployment, stepper, attentions, scales, peers)
    with _stage("Allocating the KV cache and warming up", _LESS_CACHE):
        pool_sizes = cache_size(deployment, free_bytes)
        pool_sizes = peers.least(pool_sizes) if peers else pool_sizes
        _allocate(deployment, pool_sizes, scales)
        limits = fit_limits(deployment, pool_sizes)
        _warm_up(deployment, stepper, attentions, limits)
        grammars.wait_for_tokenizer()
    if pipeline and not (deployment.draft_len or deployment.settings.disable_overlap_scheduler):
        pipeline.split_steps()  # only now, so that the warm-up has reached every size
    if deployment.graph_batch_sizes:
        if is_capturable(target) and (drafter is None or drafter.capturable):
            _capture_graphs(deployment, runner, limits)
        else:
            logger.warning(
                "The model's forward pass waits for the GPU, so it cannot run under a CUDA graph: "
                "decoding is eager and slower."
            )
    for attention in attentions:
        attention.reset_calls()
    return attentions, stepper, limits


def _build_routes_and_load(deployment: Deployment) -> tuple[list[RoutedAttention], Model]:
    """The weights are read and their kernels compiled while the attention kernels are compiled and tested."""
    with _stage("Setting up the attention routes", "lower --max_batch_size or --max_seq_len"):
        attentions = [RoutedAttention(deployment.cache, deployment.limits, Role.TARGET, deployment.ranks)]
        if cached_layers(deployment, Role.DRAFT):
            cache = deployment.draft_cache or deployment.cache
            attentions.append(RoutedAttention(cache, deployment.limits, Role.DRAFT, deployment.ranks))
    # A download stays on this thread, where Ctrl-C can stop it.
    with (
        _stage("Loading the weights and testing the routes", _SMALLER_MODEL),
        weights_of(deployment, Role.TARGET) as weights,
        ThreadPoolExecutor(1, "weights") as pool,
    ):

        def read_and_compile() -> Model:
            model = build_model(deployment.model_config, weights)
            jobs = (
                compile_jobs(model, is_sharded=deployment.ranks is not None)
                if deployment.device.is_gpu
                else []
            )
            with ThreadPoolExecutor(thread_name_prefix="compile") as compilers:
                for compiled in [compilers.submit(copy_context().run, job) for job in jobs]:
                    compiled.result()
            return model

        reading = pool.submit(copy_context().run, read_and_compile)  # the context holds the kernel source
        if builds_alone(deployment.model_config):
            reading.result()
        for attention in attentions:
            attention.self_test()
        return attentions, fit_to_cache(reading.result(), cached_layers(deployment, Role.TARGET))


def _allocate(deployment: Deployment, pool_sizes: Sequence[int], scales: Scales) -> None:
    """A draft's own cache has as many pages as the target's, and goes by the target's page numbers."""
    reuse = deployment.settings.kv_cache_config.enable_block_reuse
    for cache in deployment.caches:
        cache.allocate_pages(pool_sizes, reuse=reuse, scales=scales)


def _measure(
    deployment: Deployment,
    runner: StepRunner,
    attentions: Sequence[RoutedAttention],
    scales: Scales,
    peers: Peers | None,
) -> int:
    """The memory that is free in the largest step. Over a long context, every layer would take minutes."""
    _allocate(deployment, deployment.cache.paging.pages_for(1), scales)
    with ExitStack() as stack:
        for attention in attentions:
            stack.enter_context(attention.last_layers_only())
        return _free_bytes_at_peak(runner, _steps_for(deployment, deployment.limits).largest_steps(), peers)


def _steps_for(deployment: Deployment, limits: BatchLimits) -> WarmUp:
    paging = deployment.cache.paging
    return WarmUp(limits, paging.page_size, deployment.draft_len, len(paging.groups))


def _warm_up(
    deployment: Deployment, runner: StepRunner, attentions: Sequence[RoutedAttention], limits: BatchLimits
) -> None:
    """It runs before the capture, since a step that a graph pads would not reach its own size's kernels."""
    warm_up = _steps_for(deployment, limits)
    _run(runner, warm_up.steps_on_every_path())
    if deployment.device.is_gpu:
        _run(runner, warm_up.steps_of_every_size())
    for route in (route for cache in deployment.caches for route in cache.routes.routes):
        # It picks a decode cubin by the batch size, and loads each when it first picks it.
        layer, phase = route.case.layer, route.case.phase
        if route.library == TrtllmGen.name and layer.kind is LayerKind.GQA and phase is not Phase.PREFILL:
            attention = attentions[0 if layer.role is Role.TARGET else -1]
            attend_at_every_batch_size(attention, route, limits)


def _capture_graphs(deployment: Deployment, runner: Runner, limits: BatchLimits) -> None:
    sizes, counts = deployment.graph_batch_sizes, deployment.graph_token_counts
    sizes = sizes[: bisect_left(sizes, limits.max_requests) + 1]
    prompts = f", and for steps of up to {counts[-1]} tokens with a prompt" if counts else ""
    with _stage(f"Capturing CUDA graphs for up to {sizes[-1]} requests{prompts}", _LESS_CACHE):
        torch.cuda.empty_cache()  # a capture cannot take back what the warm-up left cached
        runner.capture_graphs(sizes, counts, cuda_recorder())
        torch.cuda.empty_cache()  # what the capture's stream holds is of no use to any other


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


def _run(runner: StepRunner, steps: Iterable[Step]) -> None:
    for step in steps:
        list(runner.sample(runner.forward(step)).wait())


def _free_bytes_at_peak(runner: StepRunner, steps: Iterable[Step], peers: Peers | None) -> int:
    gc.collect()  # an earlier engine of this process may still hold memory and graphs
    torch.cuda.reset_peak_memory_stats()
    _run(runner, steps)
    transient = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    torch.cuda.empty_cache()
    if peers:
        peers.wait_for_all()
    # Asked last, so that it counts what the steps left behind: workspaces and loaded kernels.
    free = torch.cuda.mem_get_info()[0] // (peers.card_sharers if peers else 1)
    logger.info("%.2f GiB are free, and the largest step takes %.2f GiB", free / GIB, transient / GIB)
    return free - transient
