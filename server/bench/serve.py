"""`fmha-serve bench serve`: time workloads against any OpenAI-compatible server, with streaming.

One core reads many thousand events a second, so it parses only the first and the last few of each stream.
"""

import argparse
import asyncio
import logging
import os
import time
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import aiohttp
import msgspec
import numpy as np
import uvloop

from fmha_serve.config.flags import API_KEY_VARIABLE
from fmha_serve.core.errors import ConfigError, FmhaServeError
from fmha_serve.server.bench import report as bench_report
from fmha_serve.server.bench import workload
from fmha_serve.server.bench.report import Json, Report, Timing, summarize
from fmha_serve.server.bench.workload import BenchRequest, Workload
from fmha_serve.server.listener import allow_many_connections

logger = logging.getLogger(__name__)

CONNECT_TIMEOUT_S, SILENCE_TIMEOUT_S = 30, 600
LAG_TICK_S, WORRYING_LAG_MS = 0.01, 50

_TAIL_PIECES = 8
_MAX_QUOTED_CHARACTERS = 300


class BadReply(Exception):
    """The server refused a request, failed it, or did not answer as OpenAI does."""


_FAILURES = (BadReply, aiohttp.ClientError, TimeoutError, msgspec.DecodeError)


class _Choice(msgspec.Struct):
    delta: Json | None = None
    finish_reason: str | None = None
    avg_decoded_tokens_per_iter: float | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int
    prompt_tokens_details: dict[str, Any] | None = None


class _Event(msgspec.Struct):
    """The little that is read of an event. The decoder skips the rest."""

    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("url", nargs="?", default="http://localhost:8000", metavar="URL", help="(http://localhost:8000)")
    add("--model", help="the name to ask for (the first that the server lists)")
    add("--api_key", help=f"(${API_KEY_VARIABLE})")
    add("--vocab_size", type=int, default=32000, help="random token ids are below this (32000)")
    workload.add_arguments(parser)
    bench_report.add_arguments(parser)


def run(args: argparse.Namespace) -> None:
    workloads, report = workload.workloads_from(args), Report(args)
    if any(each.trace for each in workloads):
        raise ConfigError(
            "Only `bench engine` can trace a workload: a client cannot see the server's kernels."
        )
    if not 0 < args.vocab_size <= 2**31:
        raise ConfigError(f"--vocab_size must be from 1 to {2**31}, not {args.vocab_size}.")
    allow_many_connections()
    uvloop.run(_measure_all(args, workloads, report))
    report.finish()
    if num_failed := sum(sum(row["failures"].values()) for row in report.content["workloads"]):
        raise SystemExit(f"fmha-serve: {num_failed} requests failed, and the figures leave them out.")


async def _measure_all(args: argparse.Namespace, workloads: Sequence[Workload], report: Report) -> None:
    api = f"{args.url.rstrip('/').removesuffix('/v1')}/v1"
    headers = {"Content-Type": "application/json"}
    if key := args.api_key or os.environ.get(API_KEY_VARIABLE):
        if not key.strip().isprintable():
            raise ConfigError("The API key holds a line break or a control character. Give one key.")
        headers["Authorization"] = f"Bearer {key.strip()}"
    timeout = aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT_S, sock_read=SILENCE_TIMEOUT_S)
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0), headers=headers, timeout=timeout
    ) as session:
        client = Client(session, api, args.model or await _first_model(session, api))
        for each in workloads:
            report.add(await client.measure(each, args.vocab_size), model=client.model)


async def _first_model(session: aiohttp.ClientSession, api: str) -> str:
    try:
        async with session.get(f"{api}/models", allow_redirects=False) as response:
            await _check_status(response)
            return str(msgspec.json.decode(await response.read())["data"][0]["id"])
    except (*_FAILURES, LookupError, TypeError, ValueError) as error:
        raise FmhaServeError(
            f"Cannot list the models at {api}/models: {_describe(error)}\n"
            "Check that the server is up, the URL (as in http://localhost:8000) and --api_key."
        ) from error


@dataclass(frozen=True)
class Client:
    session: aiohttp.ClientSession
    api: str
    model: str

    async def measure(self, workload: Workload, vocab_size: int) -> Json:
        runs, failures, lags_s = [], Counter[str](), list[float]()
        for number in range(workload.warmups + workload.repeats):
            requests = workload.draw(vocab_size)
            timings = await self._time_run(requests, workload.concurrency, failures, lags_s)
            runs += [timings] if number >= workload.warmups else []
        lag_ms = 1e3 * float(np.percentile(lags_s or [0.0], 99))
        row = summarize(workload, runs) | {"failures": dict(failures), "client_lag_ms": lag_ms}
        logger.info("%s took %.3f s", workload.name, row.get("total_s", 0))
        for reason, count in failures.most_common(3):
            logger.error("%d requests failed: %s", count, reason)
        asked = workload.n * sum(request.fields["max_tokens"] for request in requests)
        if workload.text is None and not failures and row["output_tokens"] != asked:
            logger.warning(
                "The server made %d tokens, and the workload asks for %d. Check its context length, and "
                "that it honours ignore_eos.",
                row["output_tokens"],
                asked,
            )
        if lag_ms > WORRYING_LAG_MS:
            logger.warning("This client ran up to %.0f ms late. Give it a core of its own.", lag_ms)
        return row

    async def _time_run(
        self,
        requests: Sequence[BenchRequest],
        concurrency: int | None,
        failures: Counter[str],
        lags_s: list[float],
    ) -> list[Timing]:
        unsent = deque((request, *self._url_and_body(request)) for request in requests)
        timings: list[Timing] = []

        async def send_in_turn() -> None:
            free_since_s = 0.0
            while unsent:
                request, url, body = unsent.popleft()
                if (early_s := started_s + request.arrival_s - time.perf_counter()) > 0:
                    await asyncio.sleep(early_s)
                due_s = min(max(request.arrival_s, free_since_s), time.perf_counter() - started_s)
                try:
                    timings.append(await self._time_request(url, body, request.group, due_s, started_s))
                except _FAILURES as error:
                    failures[_describe(error)] += 1
                free_since_s = time.perf_counter() - started_s

        watcher = asyncio.create_task(_note_lags(lags_s))
        started_s = time.perf_counter()
        async with asyncio.TaskGroup() as senders:
            for count in range(1, min(concurrency or len(requests), len(requests)) + 1):
                senders.create_task(send_in_turn())
                if count.bit_count() == 1:
                    await asyncio.sleep(0)  # or the first request would leave only once all were ready to
        watcher.cancel()
        return timings

    def _url_and_body(self, request: BenchRequest) -> tuple[str, bytes]:
        body = {"model": self.model, "stream": True, "stream_options": {"include_usage": True}}
        body |= request.fields
        if not body["ignore_eos"]:
            del body["ignore_eos"]  # which OpenAI's own API does not know
        if not isinstance(request.prompt, str):
            return f"{self.api}/completions", msgspec.json.encode(body | {"prompt": request.prompt})
        if "logprobs" in body:
            body |= {"logprobs": True, "top_logprobs": body["logprobs"]}
        body["messages"] = [{"role": "user", "content": request.prompt}]
        return f"{self.api}/chat/completions", msgspec.json.encode(body)

    async def _time_request(
        self, url: str, body: bytes, group: str, due_s: float, started_s: float
    ) -> Timing:
        first_token_s, tail = None, deque[bytes](maxlen=_TAIL_PIECES)
        async with self.session.post(url, data=body, allow_redirects=False) as response:
            await _check_status(response)
            unparsed = b""
            async for piece in response.content.iter_any():
                tail.append(piece)
                if first_token_s is None:
                    lines, _, unparsed = (unparsed + piece).rpartition(b"\n")
                    if any(map(_holds_a_token, _choices(_events(lines)))):
                        first_token_s = time.perf_counter()
            last_token_s = time.perf_counter()
        last_events = list(_events(b"".join(tail)))
        usage = next((event.usage for event in reversed(last_events) if event.usage), None)
        if first_token_s is None or usage is None:
            raise BadReply("The stream ended with no token, or with no usage.")
        gains = [gain for each in _choices(last_events) if (gain := each.avg_decoded_tokens_per_iter)]
        return Timing(
            group=group,
            due_s=due_s,
            first_token_s=first_token_s - started_s,
            last_token_s=last_token_s - started_s,
            prompt_tokens=usage.prompt_tokens,
            cached_tokens=(usage.prompt_tokens_details or {}).get("cached_tokens") or 0,
            output_tokens=usage.completion_tokens,
            tokens_per_step=fmean(gains) if gains else None,
        )


def _events(lines: bytes) -> Iterator[_Event]:
    """The first line may have lost its start."""
    for line in lines.split(b"\n"):
        if line.startswith((b"data: {", b"data:{")):
            event = msgspec.json.decode(line.removeprefix(b"data:"), type=_Event)
            if event.error:
                raise BadReply(f"The stream failed: {event.error}")
            yield event


def _choices(events: Iterable[_Event]) -> Iterator[_Choice]:
    return (choice for event in events for choice in event.choices or ())


def _holds_a_token(choice: _Choice) -> bool:
    """A chat opens with an event that only names the role, and may do so before the model has run."""
    if choice.delta is None or choice.finish_reason:
        return True
    return any(value for name, value in choice.delta.items() if name != "role")


async def _check_status(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        raise BadReply(f"HTTP {response.status}: {await response.text(errors='replace')}")


def _describe(error: Exception) -> str:
    text = str(error) if isinstance(error, BadReply) else f"{type(error).__name__}: {error}"
    return "".join(letter if letter.isprintable() else " " for letter in text[:_MAX_QUOTED_CHARACTERS])


async def _note_lags(lags_s: list[float]) -> None:
    """How late the event loop is, which is how far off the timings can be."""
    while True:
        due_s = time.perf_counter() + LAG_TICK_S
        await asyncio.sleep(LAG_TICK_S)
        lags_s.append(max(0.0, time.perf_counter() - due_s))
