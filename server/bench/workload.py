"""What `bench engine` and `bench serve` send: a workload, written on one line, and its requests."""

import argparse
import json
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fmha_serve.core.errors import ConfigError, did_you_mean
from fmha_serve.engine.sampling_params import SamplingParams

GRAMMAR = "REQUESTSx[SHARED+]INPUT/OUTPUT[,OPTION=VALUE...]"
CHARACTERS_PER_TOKEN = 4
COPY_INSTRUCTION = "Repeat the following text word for word."
MAX_PROMPT_TOKENS = 2**28

# It cannot be completed, so every request has its full length and every token a mask.
RECORDS_SCHEMA = {
    "type": "array",
    "minItems": 4096,
    "items": {
        "type": "object",
        "properties": {
            "name": {"type": "string", "maxLength": 80},
            "age": {"type": "integer", "minimum": 0, "maximum": 120},
            "role": {"enum": ["admin", "editor", "viewer"]},
            "active": {"type": "boolean"},
        },
        "required": ["name", "age", "role", "active"],
        "additionalProperties": False,
    },
}

_COUNT = r"\d{1,9}k?"
_SHAPE = re.compile(rf"({_COUNT})x(?:({_COUNT})\+)?({_COUNT})(?:-({_COUNT}))?/({_COUNT})(?:-({_COUNT}))?")


def _number(kind: type, low: float, high: float = math.inf) -> Callable[[str], Any]:
    def read(text: str) -> Any:
        if not low <= kind(text) <= high:
            raise ValueError(f"it must be {f'from {low} to {high}' if high < math.inf else f'{low} or more'}")
        return kind(text)

    return read


def _read_text(path: str) -> str:
    if not (text := Path(path).read_text(encoding="utf-8-sig")).strip():
        raise ValueError("the file is empty")
    return text


def _read_schema(name: str) -> Any:
    return RECORDS_SCHEMA if name == "records" else json.loads(_read_text(name))


class Option(NamedTuple):
    read: Callable[[str], Any]
    help: str


OPTIONS = {
    "concurrency": Option(_number(int, 1), "most requests open at once (all)"),
    "rate": Option(_number(float, 0.001), "Poisson arrivals, in requests a second (all at once)"),
    "temperature": Option(float, "0 is greedy (0)"),
    "top_p": Option(float, "(1)"),
    "n": Option(int, "choices for each request (1)"),
    "logprobs": Option(int, "ask for logprobs, with this many alternatives"),
    "schema": Option(
        _read_schema, "ask for JSON that fits: a schema's file, or `records` for a built-in one"
    ),
    "share": Option(_number(float, 0, 1), "of the requests that ask for logprobs and the schema (1)"),
    "text": Option(_read_text, "a file: chat requests to repeat passages of it, in place of random tokens"),
    "warmups": Option(_number(int, 0), "untimed runs (0; 5 for one request)"),
    "repeats": Option(_number(int, 1), "timed runs (1; 20 for one request)"),
    "trace": Option(
        _number(int, 0, 1), "1 profiles the run, and says where the time goes (bench engine only)"
    ),
}


@dataclass(frozen=True)
class BenchRequest:
    prompt: list[int] | str
    """Token ids to continue, or a user's message to reply to."""

    fields: Mapping[str, Any]
    """Those that `SamplingParams` and OpenAI's completions have in common."""

    group: str
    arrival_s: float


@dataclass(frozen=True)
class Workload:
    name: str
    requests: int
    shared_len: int
    input_lens: tuple[int, int]
    """The least and the most. Each request draws its own, evenly."""

    output_lens: tuple[int, int]
    warmups: int = 0
    repeats: int = 1
    concurrency: int | None = None
    rate: float | None = None
    temperature: float = 0.0
    top_p: float = 1.0
    n: int = 1
    logprobs: int | None = None
    schema: Any = None
    share: float = 1.0
    text: str | None = None
    trace: int = 0

    @property
    def longest(self) -> int:
        return self.shared_len + self.input_lens[1] + self.output_lens[1]

    def draw(self, vocab_size: int) -> list[BenchRequest]:
        """Lengths, arrivals and groups are the same in every run, and in both benchmarks. The prompts
        are new each time, so that no run finds the pages of an earlier one."""
        fixed, fresh = np.random.default_rng(0), np.random.default_rng()
        input_lens, output_lens = (
            fixed.integers(*lens, size=self.requests, endpoint=True).tolist()
            for lens in (self.input_lens, self.output_lens)
        )
        gaps_s = fixed.exponential(1 / (self.rate or math.inf), self.requests)
        arrivals_s = (np.cumsum(gaps_s) - gaps_s[0]).tolist()
        shared = fresh.integers(vocab_size, size=self.shared_len).tolist()
        extras = "+".join(name for name in ("logprobs", "schema") if getattr(self, name) is not None)
        requests = []
        for index, (input_len, output_len) in enumerate(zip(input_lens, output_lens, strict=True)):
            asks = bool(extras) and int((index + 1) * self.share) > int(index * self.share)
            prompt: list[int] | str
            if self.text is None:
                prompt = shared + fresh.integers(vocab_size, size=input_len).tolist()
            else:
                prompt = f"{COPY_INSTRUCTION}\n\n{_passage(self.text, input_len, fresh)}"
            fields: dict[str, Any] = {"temperature": self.temperature, "top_p": self.top_p, "n": self.n}
            # What a model writes after the end of a real reply would be no fair sample of its work.
            fields |= {"max_tokens": output_len, "ignore_eos": self.text is None}
            if asks and self.logprobs is not None:
                fields["logprobs"] = self.logprobs
            if asks and self.schema is not None:
                schema = {"name": "benchmark", "schema": self.schema}
                fields["response_format"] = {"type": "json_schema", "json_schema": schema}
            requests.append(BenchRequest(prompt, fields, extras if asks else "plain", arrivals_s[index]))
        return requests


def _passage(text: str, num_tokens: int, rng: np.random.Generator) -> str:
    length = num_tokens * CHARACTERS_PER_TOKEN
    start = text.rfind(" ", 0, int(rng.integers(len(text) - length, endpoint=True))) + 1
    return text[start : start + length]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "workloads", "Each flag after --workload is also an OPTION, and sets its default for all workloads."
    ).add_argument
    add(
        "--workload",
        action="append",
        metavar=GRAMMAR,
        help="such as 256x1k/256 (the default) or 500x128-2k/16-512,rate=20,n=2; repeat it for several",
    )
    for name, option in OPTIONS.items():
        add(f"--{name}", metavar="VALUE", help=option.help)


def workloads_from(args: argparse.Namespace) -> list[Workload]:
    defaults = {name: getattr(args, name) for name in OPTIONS if getattr(args, name) is not None}
    return [parse_workload(line, defaults) for line in args.workload or ["256x1k/256"]]


def parse_workload(line: str, defaults: Mapping[str, str]) -> Workload:
    shape, *assignments = line.split(",")
    if not (match := _SHAPE.fullmatch(shape)):
        raise ConfigError(f"{line!r} is not a workload. Write {GRAMMAR}, as in 256x1k/256,concurrency=64")
    requests, shared_len, low_in, high_in, low_out, high_out = (
        int(part.rstrip("k")) * (1024 if "k" in part else 1) for part in match.groups("0")
    )
    input_lens, output_lens = (low_in, high_in or low_in), (low_out, high_out or low_out)
    if min(requests, low_in, low_out) < 1 or low_in > input_lens[1] or low_out > output_lens[1]:
        raise ConfigError(
            f"The workload {line} needs at least one request, input token and output token, and ranges "
            "that go from low to high."
        )
    if requests * (shared_len + input_lens[1]) > MAX_PROMPT_TOKENS:
        raise ConfigError(f"The workload {line} has over {MAX_PROMPT_TOKENS:,} prompt tokens. Send fewer.")

    given = {**defaults, **dict(assignment.partition("=")[::2] for assignment in assignments)}
    options: dict[str, Any] = {"warmups": 5, "repeats": 20} if requests == 1 else {}
    options |= {name: _read_option(name, value, line) for name, value in given.items()}
    name = ",".join([shape, *map("=".join, given.items())])
    workload = Workload(name, requests, shared_len, input_lens, output_lens, **options)
    SamplingParams(
        temperature=workload.temperature, top_p=workload.top_p, n=workload.n, logprobs=workload.logprobs
    )
    if workload.text is not None and (
        shared_len or len(workload.text) < input_lens[1] * CHARACTERS_PER_TOKEN
    ):
        raise ConfigError(
            f"The workload {line} takes its prompts from a text, so it cannot have a shared part, and the "
            f"file needs {input_lens[1] * CHARACTERS_PER_TOKEN:,} characters. It has {len(workload.text):,}."
        )
    return workload


def _read_option(name: str, value: str, line: str) -> Any:
    if name not in OPTIONS:
        raise ConfigError(f"The workload {line} has an unknown option {name!r}.{did_you_mean(name, OPTIONS)}")
    try:
        return OPTIONS[name].read(value)
    except (OSError, ValueError) as error:
        raise ConfigError(f"The workload {line} cannot use {name}={value}: {error}.") from error
