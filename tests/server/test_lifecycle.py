"""Clients that leave, a full queue, a dead engine, signals, and mistakes at start."""

import http.client
import json
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import httpx
import openai
import pytest

from tests.server.process import COMMAND, DEADLINE_S, environment, serving, wait_for, write_config

ENDLESS = 1_000_000
"""More tokens than any test could wait for."""


@contextmanager
def observed(folder):
    """Runs two sequences and queues two. With no prefix reuse, an idle engine has every page free."""
    model = write_config(folder / "model", max_position_embeddings=ENDLESS)
    flags = ["--device", "cpu", "--max_batch_size", 2]
    for key in ("load_format=dummy", "kv_cache_config.enable_block_reuse=false", "stream_interval=4"):
        flags += ["--set", key]
    command = [sys.executable, "-m", "tests.server.observed_server"]
    with serving(folder, model, *flags, command=command) as server:
        yield server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with observed(tmp_path_factory.mktemp("lifecycle")) as server:
        yield server


def wait_for_load(server, running, waiting=0):
    def stats():
        file = server.log_file.with_name("stats.json")
        stats = json.loads(file.read_text()) if file.exists() else {}
        return (stats.get("num_running"), stats.get("num_waiting")) == (running, waiting) and stats

    return wait_for(stats)


def start_endless_request(server, **fields):
    """Sends a request and reads nothing. Closing the result hangs up."""
    connection = http.client.HTTPConnection(server.http.base_url.host, server.http.base_url.port)
    body = json.dumps({"prompt": [1, 2, 3], "max_tokens": ENDLESS} | fields)
    connection.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
    return closing(connection)


def complete(server, **fields):
    return server.client.completions.create(model=server.model, prompt=[1, 2, 3], **fields)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_pages_and_its_place_in_the_queue(server, stream):
    complete(server, max_tokens=1)
    idle = wait_for_load(server, running=0)
    with start_endless_request(server, stream=stream, n=3):
        assert wait_for_load(server, running=2, waiting=1)["num_free_pages"] < idle["num_free_pages"]
    assert wait_for_load(server, running=0)["num_free_pages"] == idle["num_free_pages"]
    assert "Traceback" not in server.log


def test_a_full_queue_refuses_before_a_stream_opens_and_then_recovers(server):
    with start_endless_request(server, n=3):
        wait_for_load(server, running=2, waiting=1)
        with pytest.raises(openai.RateLimitError, match="3 of 4 sequences"):
            complete(server, n=2, stream=True)
        assert server.http.get("/health").status_code == 200
    wait_for_load(server, running=0)
    assert len(complete(server, n=4, max_tokens=2).choices) == 4


def test_stream_interval_groups_the_tokens_after_the_first(server):
    chunks = complete(server, max_tokens=11, stream=True)
    assert [len(chunk.choices[0].token_ids) for chunk in chunks] == [1, 4, 4, 2]


def test_a_dead_engine_fails_open_requests_and_health_and_then_exits(tmp_path):
    with observed(tmp_path) as server, ThreadPoolExecutor() as pool:
        plain = pool.submit(complete, server, max_tokens=ENDLESS)
        stream = complete(server, max_tokens=ENDLESS, stream=True)
        wait_for_load(server, running=2)
        (tmp_path / "fail").touch()
        with pytest.raises(openai.InternalServerError, match="engine has died"):
            plain.result()
        assert server.http.get("/health").status_code == 503
        with pytest.raises(openai.APIError, match="engine has died"):
            list(stream)
        assert server.process.wait(DEADLINE_S) == 1
        assert "the planted fault" in server.log


def test_a_signal_lets_open_requests_finish_and_a_second_ends_them(tmp_path):
    with observed(tmp_path) as server:
        endless = complete(server, max_tokens=ENDLESS, stream=True)
        short = complete(server, max_tokens=300, stream=True)
        server.process.send_signal(signal.SIGTERM)
        assert list(short)[-1].choices[0].finish_reason == "length"
        wait_for(lambda: "Stopping" in server.log)
        server.process.send_signal(signal.SIGINT)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(endless)
        assert server.process.wait(DEADLINE_S) == 0
        assert "Traceback" not in server.log
        with pytest.raises(httpx.TransportError):
            server.http.get("/health")


def refusal(model, *flags, port=0, **variables):
    """What a start that fails says."""
    words = [*COMMAND, model, "--device", "cpu", "--port", port, *flags]
    ended = subprocess.run(
        list(map(str, words)),
        env=environment(**variables),
        capture_output=True,
        text=True,
        timeout=DEADLINE_S,
    )
    assert ended.returncode == 2 and "Traceback" not in ended.stderr, ended.stderr
    assert ended.stderr.count("fmha-serve: ") == 1
    return ended.stderr


def test_a_wrong_model_name_is_one_clear_message():
    name = "HuggingFaceTB/SmolLM2-135M-Instrcut"
    assert f"{name} is not a folder" in refusal(name, HF_HUB_OFFLINE="1")


def test_an_unsupported_architecture_is_one_clear_message(tmp_path):
    message = refusal(write_config(tmp_path, architectures=["BertForMaskedLM"], model_type="bert"))
    assert "BertForMaskedLM" in message and "LlamaForCausalLM" in message


def test_a_bad_chain_is_one_clear_message(tmp_path):
    message = refusal(write_config(tmp_path), TLLM_FMHA_LIBS="natve")
    assert "TLLM_FMHA_LIBS" in message and "Did you mean 'native'?" in message


def test_a_busy_port_is_reported_before_the_model_is_looked_at(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"Port {port} on localhost is in use" in refusal(tmp_path, port=port)
