"""`bench serve` against a server that streams unlike ours. test_operations.py runs it against ours."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from fmha_serve.server.cli import main

TEXT = Path(__file__).with_name("harbour.txt")
THINKING_S = 0.1

OPENING = {"choices": [{"delta": {"role": "assistant", "content": ""}}]}
WORDS = {"choices": [{"delta": {"content": "several tokens"}}]}
ENDINGS = {
    "good": {"choices": [], "usage": {"prompt_tokens": 11, "completion_tokens": 70}},
    "no usage": WORDS,
    "half a usage": {"usage": {"total_tokens": 81}},
    "odd choices": {"choices": ["text"]},
    "failed": {"error": {"message": "out of luck"}},
}


class Foreign(BaseHTTPRequestHandler):
    """Names the role before it has a token, ends lines with CRLF, and cuts events in two."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((self.path, body))
        self.send_response(200)
        self.end_headers()
        for event in (OPENING, *[WORDS] * 12, ENDINGS[body["model"]]):
            data = f": ping\r\n\r\ndata: {json.dumps(event)}\r\n\r\n".encode()
            for piece in (data[:25], data[25:]):
                self.wfile.write(piece)
                time.sleep(0.001)
            time.sleep(THINKING_S * (event is OPENING))
        self.wfile.write(b"data: [DONE]\r\n\r\n")


@pytest.fixture
def foreign():
    with ThreadingHTTPServer(("127.0.0.1", 0), Foreign) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def bench(foreign, *words):
    return main(["bench", "serve", f"http://127.0.0.1:{foreign.server_port}", *map(str, words)])


def test_a_chat_is_timed_from_its_first_content_and_counted_by_usage(foreign, tmp_path):
    workload = f"2x20/9,text={TEXT},logprobs=3,schema=records"
    assert bench(foreign, "--model", "good", "--workload", workload, "--json", tmp_path / "out.json") == 0
    [row] = json.loads((tmp_path / "out.json").read_text())["workloads"]
    assert (row["prompt_tokens"], row["output_tokens"], row["acceptance_length"]) == (22, 140, None)
    assert row["first_token_ms"]["p50"] >= 1000 * THINKING_S
    for path, body in foreign.requests:
        assert (path, body["logprobs"], body["top_logprobs"]) == ("/v1/chat/completions", True, 3)
        assert body["messages"][0]["content"][-80:] in TEXT.read_text()
        assert body["response_format"]["type"] == "json_schema" and "ignore_eos" not in body


@pytest.mark.parametrize(
    ("model", "logged"),
    [
        ("no usage", "no usage"),
        ("half a usage", "prompt_tokens"),
        ("odd choices", "choices"),
        ("failed", "out of luck"),
    ],
)
def test_a_stream_that_ends_badly_is_a_failure(foreign, model, logged, caplog):
    with pytest.raises(SystemExit, match="2 requests failed"):
        bench(foreign, "--model", model, "--workload", "2x4/4")
    assert logged in caplog.text


@pytest.mark.parametrize(("length", "warns"), [(70, False), (99, True)])
def test_a_server_that_stops_early_is_pointed_out(foreign, length, warns, caplog):
    assert bench(foreign, "--model", "good", "--workload", f"2x4/{length}") == 0
    assert ("made 140 tokens" in caplog.text) == warns


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "Cannot list the models"),
        (["--api_key", "a\nb"], "line break"),
        (["--vocab_size", 2**70], "from 1"),
    ],
)
def test_a_start_that_fails_is_one_message_and_keeps_earlier_results(
    foreign, words, message, tmp_path, capsys
):
    (tmp_path / "out.json").write_text("earlier")
    assert bench(foreign, *words, "--json", tmp_path / "out.json") == 2
    assert message in capsys.readouterr().err and (tmp_path / "out.json").read_text() == "earlier"
