"""Chooses a deployment's kernel folder, and checks that it was built for this node."""

import hashlib
import json
import logging
import os
import shlex
import sysconfig
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from fmha_serve import __version__
from fmha_serve.backends.registry import library_for
from fmha_serve.config.settings import Settings
from fmha_serve.core.device import Device
from fmha_serve.core.errors import ConfigError, SetupError
from fmha_serve.engine.compiled.flashinfer_cache import hook_flashinfer
from fmha_serve.engine.compiled.kernel_folder import KernelFolder, can_write, scratch_folder
from fmha_serve.engine.compiled.kernel_source import KernelSource
from fmha_serve.engine.deployment import Deployment
from fmha_serve.selector.chain import VARIABLE

logger = logging.getLogger(__name__)

PLATFORM_ENTRY, PLATFORM_FILE = "platform", "platform.json"
DISTRIBUTIONS = ("torch", "triton", "flashinfer-python", "apache-tvm-ffi", "nvidia-cutlass-dsl")
KEYS_THAT_CHOOSE_KERNELS = {
    "revision", "dtype", "model_kwargs", "max_batch_size", "max_num_tokens", "max_seq_len",
    "kv_cache_config", "cuda_graph_config", "tensor_parallel_size", "enable_attention_dp",
    "pipeline_parallel_size", "context_parallel_size", "moe_expert_parallel_size", "moe_tensor_parallel_size",
    "modeling_v2", "speculative_config", "sparse_attention_config", "profile",
}  # fmt: skip


def open_kernels(deployment: Deployment, *, filling: bool = False) -> KernelSource | None:
    """`kernel_dir`, which is only read unless `filling`; else the user's cache. The CPU has no kernels."""
    settings, device = deployment.settings, deployment.device
    if not device.is_gpu:
        if settings.kernel_dir:
            raise ConfigError(
                "kernel_dir holds GPU kernels, and this deployment runs on the CPU. "
                "Leave it out, or run on a node where torch sees a GPU."
            )
        return None
    platform = _platform(device)
    if settings.kernel_dir:
        folder = KernelFolder(Path(os.path.expanduser(settings.kernel_dir)).absolute())
        if filling:
            folder.publish(PLATFORM_ENTRY, {PLATFORM_FILE: json.dumps(platform, indent=2).encode()})
        _check_platform(folder, platform, settings)
    else:
        folder = _user_cache(platform)

    from fmha_serve.engine.compiled.triton_cache import hook_triton  # a CPU install has no Triton

    hook_triton()
    command = warm_command(settings, folder.path)
    source = KernelSource(folder, command, may_build=filling or not settings.kernel_dir)
    if any(
        library_for(route.library, route.case).package == "flashinfer" for route in deployment.routes.routes
    ):
        with source.in_use():  # an import may start Triton's driver, which has a helper to load
            hook_flashinfer()
    return source


def warm_command(settings: Settings, folder: Path | str) -> str:
    """A line to paste, which builds the kernels of these settings."""
    words = ["fmha-serve", "warm", settings.model, "--kernel_dir", str(folder)]
    given = settings.model_dump(mode="json", include=KEYS_THAT_CHOOSE_KERNELS, exclude_unset=True)
    for key, value in given.items():
        words += ["--set", f"{key}={json.dumps(value)}"]
    chain = f"{VARIABLE}={shlex.quote(os.environ[VARIABLE])} " if VARIABLE in os.environ else ""
    return chain + shlex.join(words)


def _platform(device: Device) -> dict[str, str]:
    """What a built kernel depends on, besides the configuration."""
    platform = {"GPU": str(device), "Python": sysconfig.get_config_var("SOABI"), "fmha-serve": __version__}
    for name in DISTRIBUTIONS:
        try:
            platform[name] = version(name)
        except PackageNotFoundError:
            platform[name] = "absent"
    return platform


def _check_platform(folder: KernelFolder, platform: dict[str, str], settings: Settings) -> None:
    files = folder.find(PLATFORM_ENTRY)
    if files is None:
        raise SetupError([
            f"{folder.path} is not a kernel folder that `fmha-serve warm` has filled.\n"
            f"Fix: correct kernel_dir, or run\n  {warm_command(settings, folder.path)}"
        ])  # fmt: skip
    theirs = json.loads(files[PLATFORM_FILE].read_bytes())
    differences = [
        f"  {name}: {theirs.get(name)} in the folder, {ours} here\n"
        for name, ours in platform.items()
        if theirs.get(name) != ours
    ]
    if differences:
        raise SetupError([
            f"The kernel folder {folder.path} was warmed for another kind of node:\n{''.join(differences)}"
            f"Fix: fill a new folder on a node like this one:\n  {warm_command(settings, 'NEW_FOLDER')}"
        ])  # fmt: skip


def _user_cache(platform: dict[str, str]) -> KernelFolder:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")).absolute()
    path = caches / "fmha-serve" / hashlib.sha256(json.dumps(platform).encode()).hexdigest()[:16]
    if not can_write(path):
        logger.warning(
            "Cannot write to %s, so every start builds its kernels again. Set XDG_CACHE_HOME to a "
            "writable folder, or pass --kernel_dir with one that `fmha-serve warm` filled.",
            path,
        )
        path = scratch_folder()
    return KernelFolder(path)
