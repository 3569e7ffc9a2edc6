"""`fmha-serve` over an engine that computes nothing, and so starts at once and keeps any pace.

A step takes STAND_IN_STEP_MS, and STAND_IN_PREFILL_US for each prompt token that arrived before it, up to
8,192. It gives every running request its prompt's next token, round and round.
A file in the working folder named after one of `FAULTS` makes the start or the next step fail that way.
With one named `spin`, steps return and do nothing. One named `count_steps` grows a byte a step.
STAND_IN_CONSTANTS lowers limits that a test could not reach, as in {"connection.ARRIVAL_TIMEOUT_S": 1}.
"""

import ctypes
import json
import os
import signal
import sys
import time
import types
from collections import deque
from importlib import import_module
from itertools import cycle
from pathlib import Path

from fmha_serve.engine.admission import Admission
from fmha_serve.engine.outputs import EngineStats, FinishReason, StepOutput
from fmha_serve.server import cli

UNLUCKY_PROMPT = [13]


def hang():
    print("Hanging", flush=True)
    while True:
        ctypes.PyDLL(None).pause()  # in C, holding the interpreter's lock


FAULTS = {
    "raise": lambda: {}["the planted fault"],
    "crash": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "hang": hang,
}


class Engine:
    def __init__(self, deployment, kernels=None):
        self._plant_faults()
        self.max_seq_len = deployment.limits.max_seq_len
        self.admission = Admission(self.max_seq_len, deployment.model_config.vocab_size)
        self._batch_size = deployment.limits.max_requests
        self._step_s = float(os.environ.get("STAND_IN_STEP_MS", 1)) / 1000
        self._prefill_s = float(os.environ.get("STAND_IN_PREFILL_US", 0)) / 1e6
        self._waiting, self._running = deque(), {}
        self._num_steps = 0
        self._step_ends_s = 0

    def add(self, request_id, prompt, params, cache_salt=""):
        self._waiting.append((request_id, prompt, params.max_tokens))

    def abort(self, request_id):
        if not self._running.pop(request_id, None):
            self._waiting = deque(each for each in self._waiting if each[0] != request_id)

    def step(self):
        self._plant_faults()
        if Path("spin").exists():
            return []
        num_prefilled = 0
        while self._waiting and len(self._running) < self._batch_size and num_prefilled < 8192:
            request_id, prompt, max_tokens = self._waiting.popleft()
            self._running[request_id] = [cycle(prompt), max_tokens, list(prompt[:2])]
            num_prefilled += len(prompt)
        # Like a GPU, it works on while the host does, but on one step only.
        now_s = time.perf_counter()
        starts_s = max(self._step_ends_s, now_s)
        self._step_ends_s = starts_s + self._step_s + num_prefilled * self._prefill_s
        time.sleep(starts_s - now_s)
        self._num_steps += 1
        if Path("count_steps").exists():
            os.truncate("count_steps", self._num_steps)
        outputs = []
        for request_id, request in list(self._running.items()):
            if request[2] == UNLUCKY_PROMPT:
                outputs.append(StepOutput(request_id, (), None, FinishReason.ERROR, error="bad luck"))
                self.abort(request_id)
                continue
            request[1] -= 1
            reason = None if request[1] else FinishReason.LENGTH
            outputs.append(StepOutput(request_id, (next(request[0]),), None, reason))
            if reason:
                self.abort(request_id)
        return outputs

    @property
    def has_work(self):
        return bool(self._waiting or self._running)

    @property
    def stats(self):
        return EngineStats(len(self._waiting), len(self._running), 1, 1, 32, self._num_steps, 0, 0, 0)

    def routes(self):
        return {"routes": []}

    def _plant_faults(self):
        for name, fault in FAULTS.items():
            if os.path.exists(name):
                fault()


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job inherits it ignored.
    sys.modules["fmha_serve.engine.engine"] = types.SimpleNamespace(Engine=Engine)
    for name, value in json.loads(os.environ.get("STAND_IN_CONSTANTS", "{}")).items():
        module, _, constant = name.rpartition(".")
        setattr(import_module(f"fmha_serve.server.{module}"), constant, value)
    sys.exit(cli.main())
