"""A device as plain data, so that any GPU can be described on a laptop."""

from dataclasses import dataclass
from importlib.util import find_spec

KNOWN_SMS = (80, 86, 89, 90, 100, 103, 107, 120)


@dataclass(frozen=True)
class Device:
    sm: int | None
    """Compute capability as major * 10 + minor, or None for the CPU."""

    packages: frozenset[str] = frozenset()
    """The kernel packages that are installed, by import name."""

    @property
    def is_gpu(self) -> bool:
        return self.sm is not None

    @property
    def torch_name(self) -> str:
        return "cuda" if self.is_gpu else "cpu"

    def __str__(self) -> str:
        return f"SM{self.sm}" if self.is_gpu else "CPU"


CPU = Device(sm=None)


def describe_gpu(sm: int, *, flashinfer: bool = True) -> Device:
    """A GPU node that need not be this machine. Triton comes with every CUDA build of torch."""
    return Device(sm, frozenset({"triton", "flashinfer"} if flashinfer else {"triton"}))


def installed_packages() -> frozenset[str]:
    return frozenset(name for name in ("triton", "flashinfer") if find_spec(name))


def detect_device() -> Device:
    """This machine's current GPU as torch sees it, or the CPU if it has none."""
    import torch

    if not torch.cuda.is_available():
        return CPU
    major, minor = torch.cuda.get_device_capability()
    return Device(major * 10 + minor, installed_packages())
