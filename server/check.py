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
    parser.add_argument("--strict", action="store_true", help="also fail on a feature that `serve` refuses")


def run(args: argparse.Namespace, settings: Settings) -> None:
    device, card = _node(settings, args.sm, args.flashinfer)
    deployment = plan_deployment(settings, device, serving=args.strict, card=card)
    if args.json:
        print(json.dumps(deployment.to_json()))
    else:
        print(format_route_table(deployment))


def _node(settings: Settings, sm: int | None, flashinfer: str | None) -> tuple[Device, str | None]:
    """The device to check for, and the name of its card if it is this machine's GPU as it stands."""
    if settings.device == "cpu":
        if sm:
            raise ConfigError(f"--sm {sm} describes a GPU, but the device is set to cpu. Remove one of them.")
        return CPU, None
    if sm:
        return describe_gpu(sm, flashinfer=flashinfer != "absent"), None
    if local := _local_gpu():
        sm, card = local
        if flashinfer:
            return describe_gpu(sm, flashinfer=flashinfer == "present"), None
        return Device(sm, installed_packages()), card
    if settings.device == "cuda" or flashinfer:
        raise ConfigError("This machine has no GPU to check for. Name one, as in --sm 90.")
    return CPU, None


def _local_gpu() -> tuple[int, str] | None:
    """The first visible GPU's architecture and name. Asks the driver, since importing torch takes seconds."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    gpu, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    name = ctypes.create_string_buffer(256)
    failed = (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(gpu), 0)
        or driver.cuDeviceGetAttribute(ctypes.byref(major), CU_COMPUTE_CAPABILITY_MAJOR, gpu)
        or driver.cuDeviceGetAttribute(ctypes.byref(minor), CU_COMPUTE_CAPABILITY_MINOR, gpu)
        or driver.cuDeviceGetName(name, len(name), gpu)
    )
    return None if failed else (major.value * 10 + minor.value, name.value.decode())
