"""Kernels that one model family alone has. They are `torch.library` ops in a namespace of its own.

They are declared here as plain data, so `check` can ask about them, and no other model ever imports them.
*Missing* kernels are not for this device. *Broken* ones are, and fail: that is never a reason to fall back.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import wraps
from importlib import import_module
from typing import Any, ParamSpec, TypeVar, cast

from fmha_serve.core.device import Device
from fmha_serve.core.errors import FmhaServeError, SetupError

P = ParamSpec("P")
R = TypeVar("R")

_RAN: ContextVar[set[str] | None] = ContextVar("ops_that_ran", default=None)


class NativeLoadError(SetupError):
    """A family's kernels do not import or compile, or lack an op that they declare."""


@dataclass(frozen=True)
class FamilyKernels:
    namespace: str
    module: str
    """Importing it defines the ops."""

    ops: tuple[str, ...]
    sms: Collection[int] = range(80, 1000)

    @property
    def qualified_ops(self) -> list[str]:
        return [f"{self.namespace}::{op}" for op in self.ops]

    def missing_on(self, device: Device) -> Iterator[str]:
        if device.sm not in self.sms:
            sms = [f"{self.sms.start} and later"] if isinstance(self.sms, range) else self.sms
            yield f"has kernels for {' and '.join(f'SM{sm}' for sm in sms)}, not {device}"
        elif "triton" not in device.packages:
            yield "needs triton, which is not installed"

    def load(self) -> None:
        """Raises `NativeLoadError`. A kernel that does not compile raises it when it is first called."""
        import torch

        try:
            import_module(self.module)
        except Exception as error:
            raise self._broken(f"{self.module} does not import: {type(error).__name__}: {error}") from error
        if lacking := [op for op in self.ops if not hasattr(getattr(torch.ops, self.namespace), op)]:
            raise self._broken(f"{self.module} does not define {', '.join(lacking)}")

    def op(
        self, mutates: tuple[str, ...] = (), fake: Callable[..., Any] = lambda *_: None
    ) -> Callable[[Callable[P, R]], Callable[P, R]]:
        """Turns an annotated launcher into the op of its name. `fake` gives results of the right shapes.

        This is not `torch.library.custom_op`, whose first call imports the compiler stack, for seconds.
        """
        import torch

        def define(launcher: Callable[P, R]) -> Callable[P, R]:
            name = f"{self.namespace}::{launcher.__name__}"

            @wraps(launcher)
            def launch(*args: P.args, **kwargs: P.kwargs) -> R:
                try:
                    result = launcher(*args, **kwargs)
                except (FmhaServeError, torch.OutOfMemoryError):
                    raise
                except Exception as error:  # each stage of Triton's compiler has errors of its own
                    why = f"{name} does not compile or launch: {type(error).__name__}: {error}"
                    raise self._broken(why) from error
                if (ran := _RAN.get()) is not None:
                    ran.add(name)
                return result

            torch.library.define(name, torch.library.infer_schema(launcher, mutates_args=mutates))
            torch.library.impl(name, "default", launch)
            torch.library.register_fake(name, fake)
            op = getattr(getattr(torch.ops, self.namespace), launcher.__name__)
            return cast(Callable[P, R], op.default)

        return define

    def _broken(self, why: str) -> NativeLoadError:
        return NativeLoadError([
            f"NativeLoadError: the kernels of {self.namespace} are broken. {why}\n"
            "Fix: reinstall fmha-serve, with versions of torch and triton that it supports."
        ])  # fmt: skip


@contextmanager
def ops_that_run() -> Iterator[set[str]]:
    """Collects the names of the ops that are called in this context."""
    ran: set[str] = set()
    token = _RAN.set(ran)
    try:
        yield ran
    finally:
        _RAN.reset(token)
