"""Several ranks as users start them: by a flag, from a script, and with torchrun on two hosts."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest

from fmha_serve import LLM, SamplingParams
from tests.deploy.commands import filled, kubernetes_containers
from tests.models.tiny_models import save_tiny_model
from tests.server.process import DEADLINE_S, children_of, environment, has_ended, serving, wait_for

PROMPT, KEYS = [5, 6, 7, 8], {"device": "cpu", "dtype": "float32"}
FLAGS = ["--device=cpu", "--dtype=float32"]
BODY = {
    "model": "tiny",
    "prompt": PROMPT,
    "max_tokens": 8,
    "temperature": 0,
    "ignore_eos": True,
    "detokenize": False,
}
LOOPBACK = {"0100007F", "00000000000000000000000001000000"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model") / "tiny"
    save_tiny_model("llama", folder, {"max_position_embeddings": 8192})
    return folder


@pytest.fixture(scope="module")
def expected(model):
    params = SamplingParams(max_tokens=8, temperature=0, ignore_eos=True, detokenize=False)
    return list(LLM(model, **KEYS).generate(PROMPT, params).outputs[0].token_ids)


def descendants(pid):
    return [each for child in children_of(SimpleNamespace(pid=pid)) for each in (child, *descendants(child))]


def cpu_ticks(pids):
    stats = (Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split() for pid in pids)
    return sum(int(each[11]) + int(each[12]) for each in stats)


def listening_addresses(pids):
    sockets = {os.readlink(each) for pid in pids for each in Path(f"/proc/{pid}/fd").iterdir()}
    rows = [
        line.split()
        for table in Path("/proc/net").glob("tcp*")
        for line in table.read_text().splitlines()[1:]
    ]
    return {row[1].partition(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets}


def test_a_server_rests_on_loopback_and_fails_its_streams_when_a_rank_dies(tmp_path, model, expected):
    with serving(tmp_path, model, *FLAGS, "--tp_size=2", "--set=stall_timeout_s=3") as server:
        pids = descendants(server.process.pid)
        assert set() < listening_addresses(pids) <= LOOPBACK
        ticks = cpu_ticks(pids)
        time.sleep(3.5)  # beyond the stall timeout
        assert cpu_ticks(pids) - ticks < os.sysconf("SC_CLK_TCK")  # one rank that spun would take 3.5 s
        assert server.http.post("/v1/completions", json=BODY).json()["choices"][0]["token_ids"] == expected
        assert all(row["calls"] for row in server.routes())

        with server.http.stream(
            "POST", "/v1/completions", json=BODY | {"max_tokens": 8000, "stream": True}
        ) as reply:
            lines = reply.iter_lines()
            next(lines)
            os.kill(pids[-1], signal.SIGKILL)
            assert "The engine has died" in "".join(lines)
        assert server.process.wait(DEADLINE_S) == 1
        assert server.log.count("Rank 1 was ended by signal 9") == 1 and "Traceback" not in server.log
        assert all(map(has_ended, pids))


def test_a_script_needs_no_main_guard_and_leaves_nothing_behind(tmp_path, model, expected):
    (tmp_path / "script.py").write_text(
        "from fmha_serve import LLM, SamplingParams\n"
        f"llm = LLM({str(model)!r}, pipeline_parallel_size=2, **{KEYS})\n"
        "params = SamplingParams(max_tokens=8, temperature=0, ignore_eos=True, detokenize=False)\n"
        f"print(list(llm.generate({PROMPT}, params).outputs[0].token_ids))\n"
    )
    (scratch := tmp_path / "tmp").mkdir()
    env = environment(TMPDIR=str(scratch))
    # The pipes close only once every process that inherited them has ended.
    ended = subprocess.run(
        [sys.executable, tmp_path / "script.py"], env=env, capture_output=True, text=True, timeout=DEADLINE_S
    )
    assert (ended.returncode, ended.stdout) == (0, f"{expected}\n"), ended.stderr
    assert not list(scratch.glob("fmha-serve*"))


@pytest.fixture
def hosts():
    """The words that run a command in each of two new network namespaces, which reach only each other."""
    trial = "unshare --map-root-user --net ip link add name one type veth peer name two"
    if subprocess.run(trial, shell=True, capture_output=True).returncode:
        pytest.skip("this machine does not let a test make network namespaces")
    with ExitStack() as stack:

        def host(*words):
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            holder = stack.enter_context(
                subprocess.Popen([*words, "--net", "sh", "-c", "echo; cat"], **pipes)
            )
            holder.stdout.readline()
            return ["nsenter", "--user", "--net", "--preserve-credentials", "--target", str(holder.pid)]

        first = host("unshare", "--map-root-user")
        second = host(*first, "unshare")
        subprocess.run(
            [*first, *f"ip link add name eth0 type veth peer name eth0 netns {second[-1]}".split()],
            check=True,
        )
        for number, enter in enumerate((first, second), 1):
            script = (
                f"ip address add 192.0.2.{number}/24 dev eth0 && ip link set eth0 up && ip link set lo up"
            )
            subprocess.run([*enter, "sh", "-c", script], check=True)
        yield first, second


def start_nodes(stack, hosts, folder, model):
    """With the manifest's command, but for one CPU rank on each host."""
    container, nodes = kubernetes_containers("multi-node")["node"], []
    for number, enter in enumerate(hosts):
        values = {"MODEL": model, "NODE_RANK": number, "FIRST_NODE": "192.0.2.1", "GPUS": 1}
        words = [sys.executable, "-m", "torch.distributed.run", *filled(container["args"], **values)]
        words += [*FLAGS, "--tp_size=1", "--set=kernel_dir=null"]
        env = environment(GLOO_SOCKET_IFNAME="eth0")
        log = stack.enter_context((folder / f"log{number}").open("w"))
        nodes.append(stack.enter_context(subprocess.Popen([*enter, *words], env=env, stdout=log, stderr=log)))
        stack.callback(nodes[-1].terminate)
    return nodes


def test_torchrun_serves_from_two_hosts_and_stops_both(tmp_path, hosts, model, expected):
    with ExitStack() as stack:
        first, second = start_nodes(stack, hosts, tmp_path, model)

        def is_ready():
            logs = [(tmp_path / name).read_text() for name in ("log0", "log1")]
            assert first.poll() is None and second.poll() is None, logs
            return "Serving " in logs[0]

        wait_for(is_ready)
        pids = descendants(first.pid) + descendants(second.pid)
        post = [
            "curl",
            "--silent",
            "--noproxy",
            "*",
            "-H",
            "Content-Type: application/json",
            "-d",
            json.dumps(BODY),
        ]
        reply = subprocess.check_output(
            [*hosts[1], *post, "http://192.0.2.1:8000/v1/completions"], timeout=DEADLINE_S
        )
        assert json.loads(reply)["choices"][0]["token_ids"] == expected

        os.kill(pids[-1], signal.SIGKILL)
        assert first.wait(DEADLINE_S) and second.wait(DEADLINE_S)
        for name in ("log0", "log1"):
            assert "Rank 1 was ended by signal 9" in (tmp_path / name).read_text()
        assert all(map(has_ended, pids))
