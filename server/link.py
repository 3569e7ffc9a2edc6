"""What the HTTP process and the engine process say to each other, and how it is framed.

The link is a socket pair. It has no address, so no other process can connect, and that makes pickle safe.
"""

import pickle
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from fmha_serve.engine.admission import Admission
from fmha_serve.engine.outputs import EngineStats
from fmha_serve.engine.sampling_params import SamplingParams

READ_BYTES = 2**18

_LENGTH = struct.Struct("<Q")


class Add(NamedTuple):
    request_id: int
    prompt: Sequence[int]
    params: SamplingParams
    cache_salt: str


class Abort(NamedTuple):
    request_id: int


class Inspect(NamedTuple):
    """Asks for an `Inspection`."""


Command = Add | Abort | Inspect


class Planned(NamedTuple):
    """The settings are good, and the model is loading."""


class Refused(NamedTuple):
    """The start failed for a reason that a person can fix."""

    message: str


class Inspection(NamedTuple):
    """What costs too much to send with every step."""

    routes: dict[str, Any]
    gpu_bytes_used: int


class Ready(NamedTuple):
    admission: Admission
    is_gpu: bool
    stats: EngineStats
    inspection: Inspection


class Progress(NamedTuple):
    """Follows each step, and comes every so often from an idle engine. Silence means a stall."""

    outputs: list[tuple[Any, ...]]
    """Each is a `StepOutput` as a plain tuple, which pickles several times faster."""

    stats: EngineStats
    step_s: float


Report = Planned | Refused | Ready | Progress | Inspection


def frame(message: Sequence[Command] | Report) -> bytes:
    payload = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(payload)) + payload


class Unframer:
    """Takes the bytes of a stream in pieces of any size."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Any]:
        """The messages that `data` completes."""
        buffer, messages = self._buffer, []
        buffer += data
        while len(buffer) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(buffer)[0]
            if len(buffer) < end:
                break
            messages.append(pickle.loads(buffer[_LENGTH.size : end]))
            del buffer[:end]
        return messages
