"""`python -m tests.deploy.failover [--router_python PYTHON]`: two replicas behind SGLang's gateway.

It runs the command lines of deploy/ on loopback and the CPU, with no containers. Under load it kills
one replica, brings it back, and drains the other. It fails if a client sees an error.
"""

import argparse
import re
import secrets
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import openai

from tests.deploy.commands import ON_THIS_CPU, compose_services, filled, router_entrypoint
from tests.server.process import serving, wait_for

KEYS = {"FMHA_SERVE_API_KEY": secrets.token_hex(), "ROUTER_ADMIN_KEY": secrets.token_hex()}
NUM_CLIENTS = 4
REQUESTS_PER_STAGE = 24


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return taken.getsockname()[1]


def replica(args, folder, port):
    _, model, *flags = filled(compose_services()["replica-0"]["command"], MODEL=args.model)
    flags += [*ON_THIS_CPU, f"--port={port}", "--set=kv_cache_config.max_tokens=16384"]
    return serving(Path(tempfile.mkdtemp(dir=folder)), model, *flags, api_key=KEYS["FMHA_SERVE_API_KEY"])


@contextmanager
def router(args, folder, replica_ports):
    """Yields a client with the admin key."""
    port, words = free_port(), filled(compose_services()["router"]["command"], **KEYS)
    for number, replica_port in enumerate(replica_ports):
        words[words.index(f"http://replica-{number}:8000")] = f"http://127.0.0.1:{replica_port}"
    words += ["--host=127.0.0.1", f"--port={port}", "--prometheus-host=127.0.0.1"]
    words += [f"--prometheus-port={free_port()}"]
    with (folder / "router.log").open("w") as log:
        process = subprocess.Popen(
            [args.router_python, *router_entrypoint()[1:], *words], stdout=log, stderr=log
        )
    headers = {"Authorization": f"Bearer {KEYS['ROUTER_ADMIN_KEY']}"}
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=headers, trust_env=False) as admin:

            def is_ready():
                assert process.poll() is None, (folder / "router.log").read_text()
                return num_healthy(admin) == len(replica_ports)

            wait_for(is_ready)
            yield admin
    finally:
        process.kill()
        process.wait()


def num_healthy(admin):
    try:
        return sum(worker["is_healthy"] for worker in admin.get("/workers").json()["workers"])
    except httpx.ConnectError:
        return 0


def ask(client, model, topic, **fields):
    """Requests on one topic share a prefix of several pages."""
    content = f"{topic} is the topic. " * 12 + f"Question {secrets.randbelow(1000)}."
    messages = [{"role": "user", "content": content}]
    return client.chat.completions.create(model=model, messages=messages, max_tokens=4, **fields)


def num_served(server):
    text = server.http.get("/prometheus/metrics").text
    return int(sum(map(float, re.findall(r"^trtllm_request_success_total\S* (\S+)", text, re.MULTILINE))))


def check_routing(client, model):
    assert [card.id for card in client.models.list()] == [model]
    body = {"model": model, "prompt": "One, two,", "max_tokens": 2}
    assert client.post("/completions", body=body, cast_to=object)["choices"]
    assert list(ask(client, model, "Streaming", stream=True))[-1].choices[0].finish_reason
    topics = [secrets.token_hex(2) for _ in range(9)]  # odd, so that taking turns would miss
    usages = [ask(client, model, topic).usage for topic in topics * 2][len(topics) :]
    hits = sum(2 * usage.prompt_tokens_details.cached_tokens > usage.prompt_tokens for usage in usages)
    print(f"{hits} of {len(topics)} repeated prefixes reached the replica that had them cached")
    assert hits == len(topics)

    refusals = 0
    for _ in range(30):
        try:
            ask(client, "no such model", topics[0])
        except openai.NotFoundError:
            refusals += 1
    assert refusals == 30
    ask(client, model, topics[0])
    print(f"{refusals} bad requests in a row took no replica out of service")


class Traffic:
    """Clients that never retry."""

    def __init__(self, client, model):
        self.stop, self._outcomes = threading.Event(), []
        self._client, self._model = client, model

    def send(self):
        while not self.stop.is_set():
            started, outcome = time.monotonic(), "ok"
            try:
                ask(self._client, self._model, secrets.token_hex(2))
            except openai.APIError as error:
                outcome = repr(error)
            self._outcomes.append((outcome, time.monotonic() - started))

    def watch(self, stage):
        wanted = len(self._outcomes) + REQUESTS_PER_STAGE
        wait_for(lambda: len(self._outcomes) >= wanted)
        self.report(stage)

    def report(self, stage):
        seen = [self._outcomes.pop() for _ in range(len(self._outcomes))]
        counts = Counter(outcome for outcome, _ in seen)
        print(f"{stage}: {dict(counts)}, the slowest in {max(took for _, took in seen):.1f} s", flush=True)
        assert set(counts) == {"ok"}


def drill(args, folder, stack):
    ports = [free_port(), free_port()]
    first, second = (stack.enter_context(replica(args, folder, port)) for port in ports)
    admin = stack.enter_context(router(args, folder, ports))
    assert admin.get("/liveness").status_code == admin.get("/readiness").status_code == 200
    client = openai.OpenAI(
        base_url=str(admin.base_url.join("/v1")), api_key=KEYS["FMHA_SERVE_API_KEY"], max_retries=0
    )
    check_routing(client, first.model)

    traffic, clients = Traffic(client, first.model), stack.enter_context(ThreadPoolExecutor(NUM_CLIENTS))
    stack.callback(traffic.stop.set)
    senders = [clients.submit(traffic.send) for _ in range(NUM_CLIENTS)]
    traffic.watch("Both up")
    print(f"The replicas have served {num_served(first)} and {num_served(second)}")
    assert num_served(first) and num_served(second)

    first.process.kill()
    wait_for(lambda: num_healthy(admin) == 1)
    traffic.watch("One killed")

    first = stack.enter_context(replica(args, folder, ports[0]))
    wait_for(lambda: num_served(first))
    traffic.watch("Restarted")

    second.process.terminate()
    assert second.process.wait() == 0
    traffic.watch("The other drained")
    traffic.stop.set()
    for sender in senders:
        sender.result()
    traffic.report("The last requests")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--router_python", default=sys.executable, help="a Python that has sglang-router")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as running:
        drill(parser.parse_args(), Path(scratch), running)
