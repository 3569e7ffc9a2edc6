"""What the caller's process and the ranks say to each other. Plain values with no torch in them.

A *replica* is a set of ranks that hold the same requests: all of them, unless attention is data parallel.
Questions and answers cross the network as typed MessagePack, which can hold no code.
"""

from dataclasses import fields
from typing import Any, NamedTuple, Self

from msgspec import Struct, msgpack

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


class CheckedParams(SamplingParams):
    """A request's parameters as the ranks get them: with a seed, and with no grammar or other text."""

    @classmethod
    def of(cls, params: SamplingParams, seed: int) -> Self:
        values = {each.name: getattr(params, each.name) for each in fields(cls)}
        values.update(seed=seed, grammar=None, stop=(), response_format=None)
        return cls(**values)

    def __post_init__(self) -> None:
        """The caller has checked them. Each choice's long logit_bias would hold up every rank again."""


class _Message(Struct, tag=True, array_like=True):
    """Users' text is in bytes, from `text_to_bytes`, since MessagePack's strings take no lone surrogate."""


class Compile(_Message):
    """A request's grammar. The request is added only once this has been reported as compiled."""

    request_id: int
    replica: int
    grammar: bytes


class Add(_Message):
    request_id: int
    replica: int
    prompt: bytes
    """Of an `array("i")`."""

    params: CheckedParams
    cache_salt: bytes


class Abort(_Message):
    request_id: int


Command = Compile | Add | Abort


class Step(_Message):
    """Every rank obeys these, takes one step and answers with `Progress`."""

    commands: list[Command]


class Inspect(_Message):
    """Every rank answers with an `Inspection`."""


class Progress(_Message):
    """Only one rank of each replica fills the lists."""

    outputs: list[StepOutput]
    compiled: list[int]
    stats: EngineStats
    has_work: bool


class Inspection(_Message):
    routes: list[dict[str, Any]]
    gpu_bytes_used: int


class Ready(NamedTuple):
    admission: Admission
    stats: EngineStats


encode = msgpack.Encoder().encode
decode_question = msgpack.Decoder(Step | Inspect).decode
decode_answer = msgpack.Decoder(Progress | Inspection).decode


def text_to_bytes(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def text_from_bytes(data: bytes) -> str:
    return data.decode(errors="surrogatepass")
