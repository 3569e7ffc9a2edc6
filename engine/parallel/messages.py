"""What the caller's process and the ranks say to each other. Plain values with no torch in them.

A *replica* is a set of ranks that hold the same requests: all of them, unless attention is data parallel.
"""

from array import array
from typing import Any, NamedTuple

from fmha_serve.config.settings import Settings
from fmha_serve.engine.admission import Admission
from fmha_serve.engine.outputs import EngineStats, StepOutput
from fmha_serve.engine.sampling_params import SamplingParams

STOPPED = ""
"""The verdict on a deployment that was asked to stop. Any other says what went wrong."""


class Job(NamedTuple):
    """All that a rank is started with."""

    settings: Settings
    log_level: int
    fills_kernel_dir: bool = False


class Compile(NamedTuple):
    """A request's grammar. The request is added only once this has been reported as compiled."""

    request_id: int
    replica: int
    grammar: str


class Add(NamedTuple):
    request_id: int
    replica: int
    prompt: "array[int]"
    params: SamplingParams
    """With a seed if it draws, and with no grammar."""

    cache_salt: str


class Abort(NamedTuple):
    request_id: int


Command = Compile | Add | Abort


class Step(NamedTuple):
    """Every rank obeys these, takes one step and answers with `Progress`."""

    commands: list[Command]


class Inspect(NamedTuple):
    """Every rank answers with an `Inspection`."""


class Progress(NamedTuple):
    """Only one rank of each replica fills the lists."""

    outputs: list[StepOutput]
    compiled: list[int]
    stats: EngineStats
    has_work: bool


class Inspection(NamedTuple):
    routes: list[dict[str, Any]]
    gpu_bytes_used: int


class Ready(NamedTuple):
    admission: Admission
    stats: EngineStats
