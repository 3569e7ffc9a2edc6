"""A real server process on loopback, and the checkpoints that the HTTP tests give it."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).parents[2]
COMMAND = (sys.executable, "-m", "fmha_serve")
STAND_IN_COMMAND = (sys.executable, "-m", "tests.server.stand_in_server")
DEADLINE_S = 500
"""Only for a test that would otherwise hang. A cold start on a GPU compiles kernels."""

TINY_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 256,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 256,
    "dtype": "float32",
}


def write_config(folder, **differences):
    """A checkpoint with nothing but config.json, for `load_format: dummy`."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(TINY_CONFIG | differences))
    return folder


def environment(**variables):
    """A test runs this checkout whether or not it is installed, on one core and with the default chain."""
    inherited = {name: value for name, value in os.environ.items() if name != "TLLM_FMHA_LIBS"}
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return inherited | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"} | variables


def wait_for(condition):
    deadline = time.monotonic() + DEADLINE_S
    while not (value := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return value


@dataclass(frozen=True)
class Server:
    process: subprocess.Popen
    http: httpx.Client
    client: openai.OpenAI
    model: str
    log_file: Path

    @property
    def log(self):
        return self.log_file.read_text()

    def routes(self):
        return self.http.get("/v1/attention/routes").json()["routes"]

    def metrics(self):
        """By name, followed by the values of any labels that are not on every metric."""
        families = text_string_to_metric_families(self.http.get("/prometheus/metrics").text)
        return {
            " ".join(
                [name, *(labels[key] for key in sorted(labels.keys() - {"model_name", "engine_type"}))]
            ): value
            for family in families
            for name, labels, value, *_ in family.samples
        }

    def wait_for_load(self, running, waiting=0):
        def metrics_at_load():
            metrics = self.metrics()
            load = metrics["trtllm_num_requests_running"], metrics["trtllm_num_requests_waiting"]
            return load == (running, waiting) and metrics

        return wait_for(metrics_at_load)


def children_of(process):
    return [int(pid) for pid in Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()]


def has_ended(pid):
    """An orphan stays a zombie where no first process collects it, as in many containers."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z")
    except (FileNotFoundError, ProcessLookupError):
        return True


@contextmanager
def serving(folder, model, *flags, command=COMMAND, api_key=None, env=None):
    """Starts a server in `folder` on a free port, and yields once it answers."""
    address_file, log_file = folder / "address", folder / "log"
    words = [*command, model, "--port", 0, "--report_addr", address_file, *flags]
    words += ["--api_key", api_key] if api_key else []
    with log_file.open("w") as log:
        process = subprocess.Popen(
            list(map(str, words)), cwd=folder, env=env or environment(), stdout=log, stderr=log
        )

    def is_ready():
        assert process.poll() is None, log_file.read_text()
        return "Serving " in log_file.read_text()

    try:
        wait_for(is_ready)
        url = f"http://{address_file.read_text().strip()}"
        headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        with (
            httpx.Client(base_url=url, headers=headers, timeout=DEADLINE_S, trust_env=False) as http,
            openai.OpenAI(base_url=f"{url}/v1", api_key=api_key or "none", max_retries=0) as client,
        ):
            yield Server(process, http, client, client.models.list().data[0].id, log_file)
    finally:
        process.kill()
        process.wait()
