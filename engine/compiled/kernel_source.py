"""Where one engine gets its kernels, and what it does about one that is missing or late."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from fmha_serve.core.errors import SetupError
from fmha_serve.engine.compiled.kernel_folder import KernelFolder

logger = logging.getLogger(__name__)

IN_USE: ContextVar["KernelSource | None"] = ContextVar("kernel_source", default=None)
"""The hooks in Triton and FlashInfer are process-wide. While this is None, they change nothing."""


class KernelSource:
    def __init__(self, folder: KernelFolder, warm_command: str, *, may_build: bool) -> None:
        self.folder = folder
        self.may_build = may_build
        self.is_ready = False
        """Set once start-up is over, after which asking for any kernel is a fault."""

        self._warm_command = warm_command
        self._missing: list[str] = []

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Kernels that this thread needs inside the block come from this source."""
        self._missing.clear()
        token = IN_USE.set(self)
        try:
            yield
        except Exception as error:
            # FlashInfer's native code replaces our error with its own, and the self-test blames a route.
            if self._missing:
                raise self._missing_error() from error
            raise
        finally:
            IN_USE.reset(token)

    def admit(self, kernel: str, *, is_built: bool) -> None:
        """Called before a kernel is loaded or built. Raises if it would have to be built and may not be."""
        if self.is_ready:
            logger.error(
                "Fault: %s was first needed after start-up, which stalls every request. "
                "The warm-up should have reached it, so please report this.",
                kernel,
            )
        if is_built:
            return
        if not self.may_build:
            self._missing.append(kernel)
            raise self._missing_error()
        logger.info("Building %s", kernel)

    def _missing_error(self) -> SetupError:
        kernels = " and ".join(dict.fromkeys(self._missing))
        return SetupError([
            f"The kernel folder {self.folder.path} lacks {kernels}. It was warmed for another "
            "configuration, or is incomplete. With kernel_dir nothing is built or downloaded.\n"
            f"Fix: on a node with this GPU and the compilers, run\n  {self._warm_command}"
        ])  # fmt: skip
