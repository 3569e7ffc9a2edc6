"""`fmha-serve warm`: the server's own start-up, on random weights, keeping every kernel that it loads."""

from dataclasses import replace

from fmha_serve.config.settings import Settings
from fmha_serve.core.errors import ConfigError
from fmha_serve.engine.compiled.kernel_setup import open_kernels
from fmha_serve.engine.deployment import Deployment, plan_deployment
from fmha_serve.engine.parallel.engine import ParallelEngine
from fmha_serve.engine.parallel.torchrun import torchrun_place


def warm(settings: Settings) -> None:
    if settings.kernel_dir is None:
        raise ConfigError("`fmha-serve warm` needs --kernel_dir, the folder to fill.")
    if torchrun_place():
        raise ConfigError(
            "`fmha-serve warm` starts all ranks on one machine by itself. Run it without torchrun."
        )
    deployment = _without_weights(plan_deployment(settings))
    kernels = open_kernels(deployment, filling=True)
    if deployment.mapping.world_size > 1:
        ParallelEngine(deployment, fills_kernel_dir=True).close()
    else:
        from fmha_serve.engine.engine import Engine  # takes seconds, which errors should not wait for

        Engine(deployment, kernels)
    print(f"{settings.kernel_dir} holds this configuration's kernels for {deployment.device}.")


def _without_weights(deployment: Deployment) -> Deployment:
    """With pages for one request. No kernel depends on the weights, the KV scales or the pool's size."""
    settings = deployment.settings
    one_request = deployment.limits.max_seq_len + deployment.cache.page_size - 1
    cache = settings.kv_cache_config.model_copy(update={"max_tokens": one_request})
    settings = settings.model_copy(update={"load_format": "dummy", "kv_cache_config": cache})
    return replace(deployment, settings=settings)
