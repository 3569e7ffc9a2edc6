"""`fmha-serve check`: the server's own set-up, for any GPU, from config.json alone. It imports no torch."""

import argparse
import ctypes
import json

from fmha_serve.config.settings import Settings
from fmha_serve.core.device import CPU, KNOWN_SMS, Device, describe_gpu, installed_packages
from fmha_serve.core.errors import ConfigError
from fmha_serve.engine.deployment import plan_deployment
from fmha_serve.server.route_table import format_route_table

CU_COMPUTE_CAPABILITY_MAJOR, CU_COMPUTE_CAPABILITY_MINOR = 75, 76


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the flags that `check` has beyond those of `serve`."""
    parser.add_argument("--sm", type=int, choices=KNOWN_SMS, help="the GPU to check for (this machine's)")
    parser.add_argument(
        "--flashinfer",
        choices=("present", "absent"),
        help="whether the node has FlashInfer (present with --sm, else as on this machine)",
    )
    parser.add_argument("--json", action="store_true", help="print the routes as JSON")


def run(args: argparse.Namespace, settings: Settings) -> None:
    deployment = plan_deployment(settings, _device(settings, args.sm, args.flashinfer), serving=False)
    if args.json:
        print(json.dumps(deployment.routes.to_json()))
    else:
        print(format_route_table(deployment))


def _device(settings: Settings, sm: int | None, flashinfer: str | None) -> Device:
    if settings.device == "cpu":
        if sm:
            raise ConfigError(f"--sm {sm} describes a GPU, but the device is set to cpu. Remove one of them.")
        return CPU
    if sm:
        return describe_gpu(sm, flashinfer=flashinfer != "absent")
    if local := _local_sm():
        if flashinfer:
            return describe_gpu(local, flashinfer=flashinfer == "present")
        return Device(local, installed_packages())
    if settings.device == "cuda" or flashinfer:
        raise ConfigError("This machine has no GPU to check for. Name one, as in --sm 90.")
    return CPU


def _local_sm() -> int | None:
    """The first visible GPU's architecture. Asks the driver, since importing torch takes seconds."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    gpu, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    failed = (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(gpu), 0)
        or driver.cuDeviceGetAttribute(ctypes.byref(major), CU_COMPUTE_CAPABILITY_MAJOR, gpu)
        or driver.cuDeviceGetAttribute(ctypes.byref(minor), CU_COMPUTE_CAPABILITY_MINOR, gpu)
    )
    return None if failed else major.value * 10 + minor.value
