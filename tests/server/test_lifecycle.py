"""A dead or stalled engine, signals, and mistakes at start. The engine is a stand-in that fails on demand."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from tests.server.process import (
    COMMAND,
    DEADLINE_S,
    STAND_IN_COMMAND,
    children_of,
    environment,
    has_ended,
    serving,
    wait_for,
    write_config,
)
from tests.server.test_pressure import request_bytes, sending

ENDLESS = 1_000_000
"""More tokens than any test could wait for."""


def standing_in(folder, *flags, env=None):
    model = write_config(folder / "model", max_position_embeddings=ENDLESS)
    return serving(folder, model, "--device", "cpu", *flags, command=STAND_IN_COMMAND, env=env)


def complete(server, **fields):
    return server.client.completions.create(model=server.model, prompt=[1, 2, 3], **fields)


@pytest.mark.parametrize(
    ("fault", "logged"),
    [
        ("raise", "the planted fault"),
        ("crash", "ended by signal 9"),
        ("hang", "no progress for 2 s"),
        ("spin", "no progress for 2 s"),
    ],
)
def test_a_dead_or_stalled_engine_fails_open_requests_and_health_and_then_exits(tmp_path, fault, logged):
    # The failed server waits for the signal below, however slowly this test runs.
    env = environment(STAND_IN_CONSTANTS=json.dumps({"service.LINGER_S": 2 * DEADLINE_S}))
    with standing_in(tmp_path, "--set", "stall_timeout_s=2", env=env) as server, ThreadPoolExecutor() as pool:
        [engine] = children_of(server.process)
        plain = pool.submit(complete, server, max_tokens=ENDLESS)
        stream = complete(server, max_tokens=ENDLESS, stream=True)
        server.wait_for_load(running=2)
        (tmp_path / fault).touch()
        with pytest.raises(openai.InternalServerError, match="engine has died"):
            plain.result()
        assert [server.http.get(path).status_code for path in ("/health", "/health_generate")] == [503, 503]
        with pytest.raises(openai.APIError, match="engine has died"):
            list(stream)
        server.process.terminate()  # which cuts its wait short, and must not hide the failure
        assert server.process.wait(DEADLINE_S) == 1
        assert logged in server.log and has_ended(engine)


def test_only_silence_is_a_stall(tmp_path):
    with standing_in(tmp_path, "--set", "stall_timeout_s=1", "--max_batch_size", 1) as server:
        time.sleep(1.5)
        assert server.http.get("/health_generate").status_code == 200
        with complete(server, max_tokens=ENDLESS, stream=True):
            time.sleep(1.5)
            assert server.http.get("/health_generate").status_code == 200  # though its own request must wait
        server.wait_for_load(running=0)
        os.kill(*children_of(server.process), signal.SIGSTOP)
        assert server.process.wait(DEADLINE_S) == 1
        assert "no progress for 1 s" in server.log


def test_a_signal_lets_open_requests_finish_and_a_second_ends_them(tmp_path):
    with standing_in(tmp_path) as server:
        [engine] = children_of(server.process)
        endless = complete(server, max_tokens=ENDLESS, stream=True)
        short = complete(server, max_tokens=300, stream=True)
        for pid in (engine, server.process.pid):  # as a service manager does
            os.kill(pid, signal.SIGTERM)
        assert list(short)[-1].choices[0].finish_reason == "length"
        wait_for(lambda: "Stopping" in server.log)
        server.process.send_signal(signal.SIGINT)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(endless)
        assert server.process.wait(DEADLINE_S) == 0
        assert "Traceback" not in server.log and has_ended(engine)
        with pytest.raises(httpx.TransportError):
            server.http.get("/health")


def test_a_second_signal_hangs_up_on_clients_that_are_slow_to_send_or_to_read(tmp_path):
    request = request_bytes(max_tokens=ENDLESS, n=128, stream=True)
    with (
        standing_in(tmp_path) as server,
        sending(server, request[:-1]) as unfinished,
        sending(server, request),
    ):
        server.wait_for_load(running=128)
        complete(server, max_tokens=500)  # Meanwhile the unread stream fills its socket.
        server.process.terminate()
        wait_for(lambda: "Stopping" in server.log)
        server.process.terminate()
        assert server.process.wait(DEADLINE_S) == 0
        assert unfinished.recv(1024) == b"" and "ERROR" not in server.log


def test_a_hung_engine_ends_with_a_killed_server_and_the_port_is_free_at_once(tmp_path):
    with standing_in(tmp_path) as server:
        [engine], port = children_of(server.process), server.http.base_url.port
        stream = complete(server, max_tokens=ENDLESS, stream=True)
        (tmp_path / "hang").touch()
        wait_for(lambda: "Hanging" in server.log)
        server.process.kill()
        wait_for(lambda: has_ended(engine))
        stream.close()
    (tmp_path / "hang").unlink()
    with standing_in(tmp_path, "--port", port, "--set", "drain_timeout_s=0") as server:
        assert server.http.base_url.port == port
        stream = complete(server, max_tokens=ENDLESS, stream=True)
        server.process.terminate()
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert server.process.wait(DEADLINE_S) == 0


@pytest.mark.parametrize(
    ("fault", "number", "status", "logged"),
    [
        ("hang", signal.SIGTERM, 0, ""),
        ("hang", signal.SIGINT, 130, ""),
        ("crash", None, 1, "runs out of memory) while it was starting"),
    ],
)
def test_a_start_that_is_cut_short_leaves_nothing_behind(tmp_path, fault, number, status, logged):
    (tmp_path / fault).touch()
    words, log = (
        [*STAND_IN_COMMAND, write_config(tmp_path), "--device", "cpu", "--port", "0"],
        tmp_path / "log",
    )
    with (
        log.open("w") as output,
        subprocess.Popen(words, cwd=tmp_path, env=environment(), stdout=output, stderr=output) as process,
    ):
        children = []
        if number:
            wait_for(lambda: "Hanging" in log.read_text())
            children = children_of(process)
            process.send_signal(number)
        assert process.wait(DEADLINE_S) == status
    assert logged in log.read_text() and "Traceback" not in log.read_text()
    assert all(map(has_ended, children))


def test_a_start_that_hangs_is_ended_and_the_log_says_where(tmp_path):
    (tmp_path / "hang").touch()
    flags = [write_config(tmp_path), "--device=cpu", "--port=0", "--set=startup_timeout_s=8"]
    ended = subprocess.run(
        [*STAND_IN_COMMAND, *flags], cwd=tmp_path, env=environment(), capture_output=True, timeout=DEADLINE_S
    )
    assert ended.returncode == 1
    assert b"took over 8 s, and was ended while the engine was loading" in ended.stderr
    assert b" in hang\n" in ended.stderr


SIGNALLED_IN_A_FINALIZER = """
import runpy, signal, sys
from fmha_serve.server import serve

class Garbage:
    def __del__(self):
        signal.raise_signal(number)

number, serve.allow_many_connections = int(sys.argv.pop()), Garbage
runpy.run_module("tests.server.stand_in_server", run_name="__main__")
"""


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 0), (signal.SIGINT, 130)])
def test_a_start_ends_on_a_signal_that_comes_where_python_drops_exceptions(tmp_path, number, status):
    """As in the callbacks of every import. Were the signal lost, the engine's crash would give 1."""
    (tmp_path / "crash").touch()
    flags = [write_config(tmp_path), "--device", "cpu", "--port", "0", str(number.value)]
    words = [sys.executable, "-c", SIGNALLED_IN_A_FINALIZER, *flags]
    ended = subprocess.run(words, cwd=tmp_path, env=environment(), capture_output=True, timeout=DEADLINE_S)
    assert (ended.returncode, ended.stderr) == (status, b"")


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
    assert "BertForMaskedLM" in message and "its attention is not causal" in message


def test_a_layout_that_does_not_fit_is_one_clear_message(tmp_path):
    assert "tensor_parallel_size is 3" in refusal(write_config(tmp_path), "--tp_size", 3)


def test_a_bad_chain_is_one_clear_message(tmp_path):
    message = refusal(write_config(tmp_path), TLLM_FMHA_LIBS="natve")
    assert "TLLM_FMHA_LIBS" in message and "Did you mean 'native'?" in message


def test_a_busy_port_is_reported_before_the_model_is_looked_at(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"Port {port} on localhost is in use" in refusal(tmp_path, port=port)
