"""Good, bad and cancelled requests, and then ten times the capacity at once, against a real server.

    python -m tests.server.soak [REQUESTS]

Every page must come back, memory and open files must level off, and no admitted request may be lost.
"""

import asyncio
import json
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import aiohttp

from fmha_serve.server.engine_worker import HEARTBEAT_MS
from tests.engine.chat_models import TOOLS, as_format
from tests.server.process import DEADLINE_S, serving, wait_for
from tests.server.scripted_model import write_scripted_model

PATH, CHAT_PATH = "/v1/completions", "/v1/chat/completions"
ROUNDS = 10
MAX_GROWTH_BYTES = 8 * 2**20
"""Over the second half. At 20,000 requests, a leak of a kilobyte for each would pass it."""

BAD_BODIES = [
    b'{"prompt": [1]',
    b'{"prompt": []}',
    b'{"prompt": [-1]}',
    b'{"prompt": [1], "temperature": NaN}',
    b'{"prompt": [1], "n": 5000000}',
    b'{"prompt": [1], "no_such_field": 1}',
    b"\xff\xfe",
]
OPTIONS = [
    {},
    {"temperature": 0},
    {"top_p": 0.9, "seed": 1},
    {"logprobs": 2},
    {"n": 2},
    {"presence_penalty": 1},
]


def chat_options(rng):
    """Stops and schemas differ each time, so that anything kept for each of them would pile up."""
    unique = str(rng.random())
    schema = {"type": "array", "minItems": 999, "items": {"enum": [unique, None]}}
    tools = [{"tools": TOOLS}, {"tools": TOOLS, "tool_choice": "required"}]
    return rng.choice([{"stop": unique}, {"response_format": as_format(schema)}, {"logprobs": True}, *tools])


def good_request(session, rng, **fields):
    path, body = PATH, {"max_tokens": rng.randint(1, 8), "ignore_eos": True}
    if session.can_chat and rng.random() < 0.3:
        path = CHAT_PATH
        # Few words, since the tokenizer caches 10,000 on each thread and would take long to level off.
        body |= {"messages": [{"role": "user", "content": f"é{rng.randrange(50)}"}], **chat_options(rng)}
    else:
        prompt = [7] * rng.choice([0, 40]) + rng.choices(range(256), k=rng.randint(1, 60))
        body |= {"prompt": prompt, **rng.choice(OPTIONS)}
    if rng.random() < 0.5:
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    return path, body | {"cache_salt": rng.choice(["", str(rng.random())])} | fields


async def good(session, rng, **fields):
    path, body = good_request(session, rng, **fields)
    async with session.post(path, json=body) as response:
        text = await response.text()
    if response.status == 429:
        return "refused"
    assert response.status == 200, text
    if body.get("stream"):
        *events, done = (line.removeprefix("data: ") for line in text.split("\n\n") if line)
        assert done == "[DONE]"
    else:
        events = [text]
    replies = list(map(json.loads, events))
    num_tokens = body["max_tokens"] * body.get("n", 1)
    assert replies[-1]["usage"]["completion_tokens"] == num_tokens
    if path == PATH:
        assert sum(len(choice["token_ids"]) for reply in replies for choice in reply["choices"]) == num_tokens
    return "good"


async def bad(session, rng):
    headers = {"Content-Type": "application/json"}
    async with session.post(PATH, data=rng.choice(BAD_BODIES), headers=headers) as response:
        assert response.status in (400, 429) and "error" in await response.json()
    return "bad"


async def cancelled(session, rng):
    """Hangs up within the body, straight after it, or once the reply has begun."""
    moment = rng.choice(["sending", "sent", "reading"])
    path, fields = good_request(
        session, rng, max_tokens=1000, stream=moment == "reading" or rng.random() < 0.5
    )
    body = json.dumps(fields)
    headers = {"Host": "localhost", "Content-Type": "application/json", "Content-Length": len(body)}
    head = "".join(f"{name}: {value}\r\n" for name, value in {**headers, **session.headers}.items())
    reader, writer = await asyncio.open_connection(*session.address)
    writer.write(f"POST {path} HTTP/1.1\r\n{head}\r\n{body[: -5 if moment == 'sending' else None]}".encode())
    if moment == "reading" and b" 200 " in await reader.readline():
        await reader.readuntil(b"data: ")
    await asyncio.sleep(rng.random() / 200)
    writer.close()
    await writer.wait_closed()
    return "cancelled"


class Session:
    def __init__(self, server):
        self.address = server.http.base_url.host, server.http.base_url.port
        self.can_chat = "has no tokenizer" not in server.log
        self.headers = {
            name: server.http.headers[name] for name in ["authorization"] if name in server.http.headers
        }
        self.http = aiohttp.ClientSession(
            str(server.http.base_url),
            headers=self.headers,
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(DEADLINE_S),
        )
        self.post = self.http.post


async def mix(server, rng, num_requests, concurrency):
    kinds, outcomes = rng.choices([good, bad, cancelled], [3, 1, 1], k=num_requests), Counter()

    async def send_in_turn():
        while kinds:
            outcome = await kinds.pop()(session, rng)
            outcomes[outcome] += 1

    session = Session(server)
    async with session.http:
        await asyncio.gather(*(send_in_turn() for _ in range(concurrency)))
    return outcomes


async def burst(server, rng, num_requests):
    async def health():
        async with session.http.get("/health") as response:
            return f"health {response.status}"

    session = Session(server)
    async with session.http:
        requests = [good(session, rng, max_tokens=100, n=1) for _ in range(num_requests)]
        return Counter(await asyncio.gather(*requests, health()))


def at_rest(server):
    def metrics_once_empty():
        metrics = server.wait_for_load(running=0)
        return metrics["fmha_sequences_held"] == 0 and metrics

    metrics = wait_for(metrics_once_empty)
    assert metrics["trtllm_kv_cache_utilization"] == 0, "a page was not freed"
    assert metrics["fmha_request_unfinished_total error"] == 0
    return {
        f"{owner} {name}": int(metrics[f"{prefix}process_{name}"])
        for owner, prefix in (("http", ""), ("engine", "fmha_engine_"))
        for name in ("resident_memory_bytes", "open_fds")
    }


def run(server, capacity, num_requests):
    rng, outcomes, levels = random.Random(0), Counter(), []
    for number in range(1, ROUNDS + 1):
        outcomes += asyncio.run(mix(server, rng, num_requests // ROUNDS, capacity // 2))
        if number in (ROUNDS // 2, ROUNDS):  # these are compared, once the engine has given back what is free
            at_rest(server)
            time.sleep(3 * HEARTBEAT_MS / 1000)
        levels.append(at_rest(server))
        print(outcomes.total(), levels[-1], flush=True)
    print("Soak:", dict(outcomes))
    assert outcomes["good"] > num_requests / 3 and outcomes["bad"] and outcomes["cancelled"]
    for name, level in levels[-1].items():
        # The last few connections may not have closed yet.
        allowed = capacity if name.endswith("fds") else MAX_GROWTH_BYTES
        assert level - levels[ROUNDS // 2 - 1][name] <= allowed, f"{name} does not level off"

    outcomes = asyncio.run(burst(server, rng, 10 * capacity))
    print("Burst:", dict(outcomes))
    assert outcomes["good"] >= capacity and outcomes["refused"] and outcomes["health 200"]
    at_rest(server)
    assert "Traceback" not in server.log, server.log


def main(num_requests=20_000, batch=32):
    with tempfile.TemporaryDirectory() as scratch:
        write_scripted_model(model := Path(scratch) / "model")
        flags = ["--device", "cpu", "--max_batch_size", batch]
        # Too few pages for a full batch, so that prefixes are evicted all the time.
        flags += ["--set", f"max_queue_size={batch}", "--set", "kv_cache_config.max_tokens=4096"]
        with serving(Path(scratch), model, *flags) as server:
            run(server, 2 * batch, num_requests)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:2]))
