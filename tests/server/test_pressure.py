"""Clients that are slow or send too much, and an HTTP process that falls behind a fast stand-in engine."""

import json
import signal
import socket
import time
from contextlib import contextmanager
from itertools import cycle, islice

import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fmha_serve.server import link
from fmha_serve.server.guards import MAX_BODY_VALUES
from tests.server.process import (
    DEADLINE_S,
    STAND_IN_COMMAND,
    environment,
    serving,
    wait_for,
    write_config,
)
from tests.server.stand_in_server import UNLUCKY_PROMPT

ENDLESS = 10_000_000
UNSENT_BYTES, HELD_BYTES, HELD_TOKENS = 2**20, 160 * 2**20, 1000
PATH = "/v1/completions"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pressure")
    constants = {
        "engine_worker.MAX_UNSENT_BYTES": UNSENT_BYTES,
        "connection.ARRIVAL_TIMEOUT_S": 2,
        "guards.MAX_HELD_BYTES": HELD_BYTES,
        "listener.UNREAD_TIMEOUT_S": 2,
        "dispatcher.MAX_HELD_PROMPT_TOKENS": HELD_TOKENS,
    }
    env = environment(STAND_IN_STEP_MS="0", STAND_IN_CONSTANTS=json.dumps(constants))
    model = write_config(folder / "model", max_position_embeddings=ENDLESS)
    with serving(folder, model, "--device", "cpu", command=STAND_IN_COMMAND, env=env) as server:
        yield server
        assert "Traceback" not in server.log


def complete(server, prompt=(1, 2, 3), **fields):
    return server.client.completions.create(model=server.model, prompt=list(prompt), **fields)


@contextmanager
def sending(server, data):
    with socket.create_connection(
        (server.http.base_url.host, server.http.base_url.port), DEADLINE_S
    ) as client:
        client.sendall(data)
        yield client


def request_bytes(**fields):
    body = json.dumps({"prompt": [1, 2, 3]} | fields)
    headers = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    return f"POST {PATH} HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode()


def wait_until_empty(server):
    wait_for(lambda: server.wait_for_load(running=0)["fmha_sequences_held"] == 0)


@given(st.lists(st.lists(st.integers())), st.integers(1, 50))
def test_messages_survive_any_cutting_of_the_stream(messages, size):
    data, unframer = b"".join(map(link.frame, messages)), link.Unframer()
    assert [
        each for at in range(0, len(data), size) for each in unframer.feed(data[at : at + size])
    ] == messages


def test_the_engine_runs_ahead_of_a_paused_http_process_but_only_so_far(server):
    counter, hold = map(server.log_file.with_name, ["count_steps", "spin"])
    n, length = 50, 4000

    def steps_once_still():
        before = counter.stat().st_size
        time.sleep(0.3)
        return counter.stat().st_size == before and before

    counter.touch()
    hold.touch()
    start = int(server.metrics()["fmha_steps_total"])
    stream = complete(server, max_tokens=length, n=n, stream=True)
    server.process.send_signal(signal.SIGSTOP)
    try:
        hold.unlink()
        # A token takes under 40 bytes on the link. The socket's own buffer holds far fewer steps than this.
        wait_for(lambda: counter.stat().st_size - start > UNSENT_BYTES / 40 / n)
        assert wait_for(steps_once_still) - start < length
    finally:
        server.process.send_signal(signal.SIGCONT)
    chunks = [chunk.choices[0] for chunk in stream]
    for index in range(n):
        tokens = [token for chunk in chunks if chunk.index == index for token in chunk.token_ids]
        assert tokens == list(islice(cycle([1, 2, 3]), length))
    assert len(chunks) < n * length / 2  # What had piled up came in few events.
    counter.unlink()


def test_a_request_that_the_engine_fails_fails_alone(server):
    stream = complete(server, max_tokens=2000, stream=True)
    with pytest.raises(openai.InternalServerError, match="bad luck"):
        complete(server, UNLUCKY_PROMPT)
    with pytest.raises(openai.APIError, match="bad luck"):
        list(complete(server, UNLUCKY_PROMPT, stream=True))
    assert sum(len(chunk.choices[0].token_ids) for chunk in stream) == 2000
    assert server.http.get("/health").status_code == 200


def test_a_client_that_never_reads_loses_its_place(server):
    with sending(server, request_bytes(max_tokens=ENDLESS, n=8, stream=True)):
        server.wait_for_load(running=8)
        wait_until_empty(server)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_with_a_second_request_pipelined_loses_its_place(server, stream):
    with sending(server, request_bytes(max_tokens=ENDLESS, stream=stream) + request_bytes()):
        server.wait_for_load(running=1)
    wait_until_empty(server)


def test_a_pipelined_request_is_left_for_another_connection(server):
    with sending(server, request_bytes(max_tokens=2) + request_bytes(max_tokens=3)) as client:
        reply = client.makefile("rb").read()
    assert reply.count(b"HTTP/1.1 ") == 1 and b"connection: close" in reply and b'"token_ids":[1,2]' in reply


def test_a_request_that_never_arrives_in_full_loses_its_connection(server):
    whole = request_bytes()
    with (
        sending(server, b"") as mute,
        sending(server, whole[:20]) as head,
        sending(server, whole[:-1]) as body,
        sending(server, request_bytes(max_tokens=ENDLESS)) as waiting,
    ):
        server.wait_for_load(running=1)
        waiting.sendall(b"\r\n")  # as some clients do after a body
        with sending(server, b"") as later:
            assert later.recv(1) == b""
        assert mute.recv(1) == head.recv(1) == body.recv(1) == b""
        assert server.metrics()["fmha_sequences_held"] == 1  # The limit is not on the reply.
    wait_until_empty(server)


@pytest.mark.parametrize(
    "fields",
    [{"logprobs": 0, "max_tokens": ENDLESS}, {"logprobs": 20, "max_tokens": 4000, "n": 128, "stream": True}],
)
def test_logprobs_that_would_fill_the_memory_are_refused(server, fields):
    with pytest.raises(openai.BadRequestError, match="lower max_tokens"):
        complete(server, **fields)


@pytest.mark.parametrize("value", [b"[],", b"{},", b"1,", b'"",'])
def test_a_body_of_too_many_values_is_not_parsed(server, value):
    body = b'{"prompt": [' + value * MAX_BODY_VALUES + b"1]}"
    reply = server.http.post(PATH, content=body, headers={"Content-Type": "application/json"})
    assert reply.status_code == 413 and "commas" in reply.json()["message"]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"user": "," * (MAX_BODY_VALUES * 3 // 4)}, "too many large requests"),
        ({"prompt": [1] * (HELD_TOKENS // 4), "n": 3}, "750 of 1000 prompt tokens"),
    ],
    ids=["bodies", "prompts"],
)
def test_large_requests_are_limited_together(server, fields, words):
    with sending(server, request_bytes(max_tokens=ENDLESS, **fields)):
        server.wait_for_load(running=fields.get("n", 1))
        with pytest.raises(openai.RateLimitError, match=words):
            complete(server, **fields)
        assert complete(server).choices
    wait_until_empty(server)
    assert complete(server, **fields).choices
