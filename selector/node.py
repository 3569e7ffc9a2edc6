"""What timings depend on besides the case: the card and the versions of the libraries."""

from contextlib import suppress
from importlib.metadata import PackageNotFoundError, entry_points, version

from fmha_serve.backends.registry import ENTRY_POINT_GROUP
from fmha_serve.config.values import Block
from fmha_serve.core.device import Device

KERNEL_DISTRIBUTIONS = {"triton": "triton", "flashinfer": "flashinfer-python"}
"""By their names in `Device.packages`."""

ABSENT = "absent"


class Node(Block):
    card: str
    architecture: str
    versions: dict[str, str]
    """By distribution. One that is not installed has no entry."""

    @classmethod
    def here(cls, device: Device, card: str) -> "Node":
        kernels = (name for package, name in KERNEL_DISTRIBUTIONS.items() if package in device.packages)
        versions = {}
        for distribution in ("fmha-serve", "torch", *kernels):
            with suppress(PackageNotFoundError):
                versions[distribution] = version(distribution)
        extras = (entry.dist for entry in entry_points(group=ENTRY_POINT_GROUP))
        versions |= {extra.name: extra.version for extra in extras if extra}
        return cls(card=card, architecture=str(device), versions=versions)

    def assumed_for(self, device: Device) -> "Node":
        """A node that is only described, taken to be like this one in all that `device` leaves open."""
        versions = dict(self.versions)
        for package, distribution in KERNEL_DISTRIBUTIONS.items():
            if package in device.packages:
                versions.setdefault(distribution, "installed")
            else:
                versions.pop(distribution, None)
        return Node(card=self.card, architecture=str(device), versions=versions)

    def differences(self, other: "Node") -> list[str]:
        """Each as in `torch 2.11.0, not 2.13.0`, with this node's value first."""
        ours, theirs = (
            {"card": node.card, "architecture": node.architecture, **node.versions} for node in (self, other)
        )
        return [
            f"{name} {ours.get(name, ABSENT)}, not {theirs.get(name, ABSENT)}"
            for name in ours | theirs
            if ours.get(name) != theirs.get(name)
        ]

    def __str__(self) -> str:
        return f"{self.card} with {', '.join(map(' '.join, self.versions.items()))}"


def detect_card(device: Device) -> str:
    """The name of the device that `detect_device` found. Imports torch only for a GPU."""
    if not device.is_gpu:
        return str(device)
    import torch

    return torch.cuda.get_device_name()
