"""`python -m tests.server.fuzz [EXAMPLES] [SEED]` runs schemathesis against a server of its own."""

import json
import sys
import tempfile
from collections import Counter
from pathlib import Path

import hypothesis
import schemathesis
from hypothesis import strategies as st

from tests.engine.chat_models import TOOLS
from tests.server.process import serving
from tests.server.scripted_model import write_scripted_model

MESSAGES = [{"role": "user", "content": "Hi"}]
VALID_BODIES = {
    "/v1/completions": {"prompt": "a", "max_tokens": 4},
    "/v1/chat/completions": {"messages": MESSAGES, "max_tokens": 4, "tools": TOOLS[1:]},
}


def fuzz(server, num_examples, seed=0):
    """Fails on a 5xx or a server that stops answering. Gives the counts of each route's statuses."""
    schema = schemathesis.openapi.from_dict(server.http.get("/openapi.json").json())
    statuses = Counter()

    def send(method, path, body):
        response = server.http.request(
            method, path, content=body, headers={"Content-Type": "application/json"}
        )
        statuses[path, response.status_code] += 1
        assert response.status_code < 500 and '"code":5' not in response.text, (body, response.text)
        assert response.status_code == 200 or response.json()["error"]["message"]

    for result in schema.get_all_operations():
        operation = result.ok()
        if operation.path in VALID_BODIES:
            _fuzz_body(operation, send, num_examples, seed)
        else:
            send(operation.method, operation.path, None)
    assert server.http.get("/health_generate").status_code == 200 and "Traceback" not in server.log
    return statuses


def _fuzz_body(operation, send, num_examples, seed):
    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=num_examples,
        deadline=None,
        database=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(
        st.one_of([operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode]),
        st.randoms(use_true_random=True),
    )
    def check(case, rng):
        send("POST", operation.path, json.dumps(case.body, default=repr))
        # A whole generated body is nearly always refused. Two of its fields in a valid one go further.
        if isinstance(case.body, dict):
            fields = rng.sample(list(case.body.items()), len(case.body))
            for start in range(0, len(fields), 2):
                body = VALID_BODIES[operation.path] | dict(fields[start : start + 2])
                send("POST", operation.path, json.dumps(body, default=repr))

    check()


if __name__ == "__main__":
    num_examples, seed = map(int, [*sys.argv[1:], *["1000", "0"][len(sys.argv) - 1 :]])
    with tempfile.TemporaryDirectory() as name:
        write_scripted_model(Path(name, "scripted"))
        with serving(Path(name), Path(name, "scripted"), "--device", "cpu") as server:
            for (path, status), count in sorted(fuzz(server, num_examples, seed).items()):
                print(f"{count:7} {status} {path}")
