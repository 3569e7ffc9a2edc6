"""Clients that leave, a full queue, metrics, keys and limits, on one server with a real engine."""

import http.client
import json
import socket
from contextlib import closing
from pathlib import Path

import httpx
import openai
import pytest

from fmha_serve.server.cli import main
from fmha_serve.server.connection import MAX_HEAD_BYTES
from tests.server import soak
from tests.server.process import DEADLINE_S, children_of, serving, write_config

ENDLESS = 1_000_000
"""More tokens than any test could wait for."""

KEY, OTHER_KEY = "first-marker-key", "second-marker-key"
BATCH, CAPACITY = 2, 4


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("operations")
    model = write_config(folder / "model", max_position_embeddings=ENDLESS)
    flags = ["--device", "cpu", "--max_batch_size", BATCH, "--load_format", "dummy", "--log_level", "debug"]
    for key in (f"max_queue_size={CAPACITY - BATCH}", "stream_interval=4", "max_stats_len=20"):
        flags += ["--set", key]
    with serving(folder, model, *flags, "--set", f"api_keys=[{OTHER_KEY}]", api_key=KEY) as server:
        yield server


def connect(server):
    return http.client.HTTPConnection(server.http.base_url.host, server.http.base_url.port, DEADLINE_S)


def start_endless_request(server, **fields):
    """Sends a request and reads nothing. Closing the result hangs up."""
    connection = connect(server)
    body = json.dumps({"prompt": [1, 2, 3], "max_tokens": ENDLESS} | fields)
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {KEY}"}
    connection.request("POST", "/v1/completions", body, headers)
    return closing(connection)


def complete(server, key=KEY, prompt=(1, 2, 3), **fields):
    client = server.client.with_options(api_key=key)
    return client.completions.create(model=server.model, prompt=list(prompt), **fields)


def test_only_the_engine_loads_torch_and_it_holds_no_port(server):
    [engine] = children_of(server.process)
    assert "libtorch" in Path(f"/proc/{engine}/maps").read_text()
    assert "libtorch" not in Path(f"/proc/{server.process.pid}/maps").read_text()
    tcp_sockets = {f"socket:[{line.split()[9]}]" for line in Path("/proc/net/tcp").read_text().splitlines()}
    assert not tcp_sockets & {str(file.readlink()) for file in Path(f"/proc/{engine}/fd").iterdir()}


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_pages_and_its_place_in_the_queue(server, stream):
    before = server.wait_for_load(running=0)
    with start_endless_request(server, stream=stream, n=3):
        assert server.wait_for_load(running=2, waiting=1)["trtllm_kv_cache_utilization"] > 0
    after = server.wait_for_load(running=0)
    assert after["trtllm_kv_cache_utilization"] == after["fmha_sequences_held"] == 0
    assert after["fmha_request_unfinished_total abort"] == before["fmha_request_unfinished_total abort"] + 3


def test_a_full_queue_refuses_before_a_stream_opens_and_then_recovers(server):
    with start_endless_request(server, n=3):
        before = server.wait_for_load(running=2, waiting=1)
        with pytest.raises(openai.RateLimitError, match="3 of 4 sequences") as refusal:
            complete(server, n=2, stream=True)
        assert refusal.value.response.headers["Retry-After"] == "1"
        assert [server.http.get(path).status_code for path in ("/health", "/health_generate")] == [200, 200]
    after = server.wait_for_load(running=0)
    assert after["fmha_request_refused_total"] == before["fmha_request_refused_total"] + 1
    assert len(complete(server, n=CAPACITY, max_tokens=2).choices) == CAPACITY


def test_work_that_can_never_fit_is_not_told_to_retry(server):
    longest = server.client.models.list().data[0].max_model_len
    assert longest < ENDLESS  # since the cache is smaller than the model's context
    with pytest.raises(openai.BadRequestError, match=f"context length is {longest}"):
        complete(server, prompt=[1] * longest)
    with pytest.raises(openai.BadRequestError, match="holds at most 4"):
        complete(server, n=CAPACITY + 1)


def test_stream_interval_groups_the_tokens_after_the_first(server):
    sizes = [len(chunk.choices[0].token_ids) for chunk in complete(server, max_tokens=40, stream=True)]
    assert sum(sizes) == 40 and all(size >= 4 for size in sizes[1:-1])


def test_prometheus_metrics_count_what_was_served(server):
    before = server.wait_for_load(running=0)
    for _ in range(2):
        complete(server, prompt=range(100, 170), max_tokens=5)
    gain = {name: value - before[name] for name, value in server.wait_for_load(running=0).items()}
    assert gain["trtllm_request_success_total length"] == 2
    assert gain["trtllm_prompt_tokens_total"] == 140
    assert gain["fmha_cached_prompt_tokens_total"] == 64
    assert gain["trtllm_generation_tokens_total"] == 10
    assert gain["fmha_attention_calls_total fp32 sdpa prefill target"] == 2 * 2  # layers times requests
    assert gain["fmha_attention_calls_total fp32 sdpa decode target"] == 2 * 2 * 4
    names = ["request_queue_time", "time_to_first_token", "e2e_request_latency", "time_per_output_token"]
    assert [gain[f"trtllm_{name}_seconds_count"] for name in names] == [2] * 4
    queued, first, whole, per_token = (gain[f"trtllm_{name}_seconds_sum"] for name in names)
    assert 0 < queued < first and whole == pytest.approx(first + 4 * per_token)


def test_metrics_gives_each_step_once_and_keeps_only_the_latest(server):
    server.wait_for_load(running=0)
    server.http.get("/metrics")
    complete(server, prompt=range(10, 50), max_tokens=30)
    steps = server.http.get("/metrics").json()
    assert [step["iter"] - steps[0]["iter"] for step in steps] == list(range(20))
    cache = steps[0]["kvCacheStats"]
    assert (steps[0]["numActiveRequests"], cache["usedNumBlocks"], cache["tokensPerBlock"]) == (1, 2, 32)
    assert cache["freeNumBlocks"] == cache["maxNumBlocks"] - 2
    assert steps[-1]["kvCacheStats"]["allocNewBlocks"] == cache["allocNewBlocks"] + 1
    assert server.http.get("/metrics").json() == []


def test_different_keys_share_no_cached_prefix(server):
    def cached_tokens(key):
        reply = complete(server, key, prompt=range(200, 240), max_tokens=1)
        return reply.usage.prompt_tokens_details.cached_tokens

    assert list(map(cached_tokens, [KEY, OTHER_KEY, KEY, OTHER_KEY])) == [0, 0, 32, 32]


def test_every_route_but_the_two_for_health_needs_a_key(server):
    paths = server.http.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path in paths for method in paths[path]] + [("get", "/openapi.json")]
    assert {"/metrics", "/prometheus/metrics", "/v1/completions"} < paths.keys()
    with httpx.Client(base_url=server.http.base_url, trust_env=False) as stranger:
        for value in (None, "Bearer", "Bearer wrong", f"Bearer {KEY}x", f"Basic {KEY}", KEY, b"Bearer \xff"):
            headers = {"Authorization": value} if value else {}
            admitted = {
                path
                for method, path in routes
                if stranger.request(method, path, headers=headers).status_code != 401
            }
            assert admitted == {"/health", "/health_generate"}


@pytest.mark.parametrize("start", [b"GET /", b"GET /health HTTP/1.1\r\nX-Long: "], ids=["url", "header"])
def test_a_head_with_no_end_is_refused(server, start):
    with socket.create_connection(
        (server.http.base_url.host, server.http.base_url.port), DEADLINE_S
    ) as client:
        client.sendall(start + b"a" * MAX_HEAD_BYTES)
        assert b"400 Bad Request" in client.recv(1024)
    assert server.http.get("/health", headers={"X-Long": "a" * (MAX_HEAD_BYTES // 2)}).status_code == 200


@pytest.mark.parametrize("tokens", ["Upgrade, HTTP2-Settings", "close, upgrade"])
@pytest.mark.parametrize("sending", ["with the head", "after the head", "in chunks"])
def test_a_request_that_offers_another_protocol_keeps_its_body(server, tokens, sending):
    body = b'{"prompt": [1, 2, 3], "max_tokens": 2}'
    framing = f"Content-Length: {len(body)}"
    if sending == "in chunks":
        body, framing = b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body), "Transfer-Encoding: chunked"
    lines = ["POST /v1/completions HTTP/1.1", f"Connection: {tokens}", "Upgrade: h2c", framing]
    lines += ["Host: localhost", "Content-Type: application/json", f"Authorization: Bearer {KEY}"]
    with closing(connect(server)) as client:
        for _ in range(1 if "close" in tokens else 2):
            if sending == "after the head":
                client.send("\r\n".join([*lines, "Expect: 100-continue", "", ""]).encode())
                assert b"100 Continue" in client.sock.recv(1024)
                client.send(body)
            else:
                client.send("\r\n".join([*lines, "", ""]).encode() + body)
            reply = http.client.HTTPResponse(client.sock)
            reply.begin()
            assert json.load(reply)["usage"]["total_tokens"] == 5


def test_connect_is_refused(server):
    with closing(connect(server)) as client:
        client.request("CONNECT", "/health", headers={"Connection": "upgrade", "Upgrade": "h2c"})
        assert client.getresponse().status == 400


def test_bench_serve_counts_by_usage_and_reports_groups_apart(server, tmp_path, capsys):
    command = ["bench", "serve", f"{server.http.base_url}/v1/", "--api_key", KEY, "--vocab_size", "256"]
    workloads = ["--workload", "4x32+8/9,logprobs=2,share=0.25", "--workload", "3x4/6,n=2,rate=100"]
    files = ["--json", str(tmp_path / "out.json"), "--plot", str(tmp_path / "out.svg")]
    assert main([*command, *workloads, "--concurrency", "1", *files]) == 0
    mixed, pairs = json.loads((tmp_path / "out.json").read_text())["workloads"]
    assert (mixed["prompt_tokens"], mixed["cached_tokens"], mixed["output_tokens"]) == (160, 96, 36)
    assert {name: group["requests"] for name, group in mixed["groups"].items()} == {"logprobs": 1, "plain": 3}
    assert (pairs["output_tokens"], pairs["acceptance_length"], pairs["failures"]) == (36, 1, {})
    assert mixed["workload"] in capsys.readouterr().out
    assert mixed["workload"] in (tmp_path / "out.svg").read_text()

    with pytest.raises(SystemExit, match="2 requests failed"):
        main([*command, "--workload", "2x4/4,n=5"])
    assert main([*command, "--api_key", "wrong"]) == 2
    assert "HTTP 401" in capsys.readouterr().err


def test_a_short_soak_and_a_burst_leave_nothing_behind(server):
    soak.run(server, capacity=CAPACITY, num_requests=400)


def test_a_wrong_method_is_told_the_right_one(server):
    reply = server.http.get("/v1/completions")
    assert (reply.status_code, reply.headers["allow"]) == (405, "POST")


def test_the_log_holds_no_key_and_no_traceback(server):
    assert "marker" not in server.log and "Traceback" not in server.log
