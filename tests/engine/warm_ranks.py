"""Real rank processes whose keeper is forked from one parent that has imported torch, to save seconds each.

A *plant* is a function of this module that runs in the keeper, before it forks the ranks.
"""

import multiprocessing
import os
import subprocess
import time
from contextlib import closing, contextmanager
from importlib import import_module
from pathlib import Path
from unittest import mock

import torch.distributed as dist

from fmha_serve.config.settings import Settings
from fmha_serve.core.errors import SetupError
from fmha_serve.engine import deployment, headroom, startup
from fmha_serve.engine.parallel import keeper, microbatches, processes, rank
from fmha_serve.engine.parallel.engine import ParallelEngine
from tests.engine.driving import pretend_graphs

ROOT = Path(__file__).parents[2]
FORKSERVER = multiprocessing.get_context("forkserver")


class Keeper:
    def __init__(self, links, plants):
        FORKSERVER.set_forkserver_preload([__name__])
        self._process = FORKSERVER.Process(target=keep, args=(links, plants))
        with mock.patch.dict(os.environ, OMP_NUM_THREADS="1", PYTHONPATH=str(ROOT)):
            self._process.start()
        self.pid, self.kill = self._process.pid, self._process.kill

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self._process.is_alive():
            raise subprocess.TimeoutExpired("keeper", timeout)


def keep(links, plants):
    microbatches.MIN_PROMPT_TOKENS, keeper.ECHO_WAIT_S = 4, 0.3
    for plant in plants:
        plant()
    keeper.keep(*links)


@contextmanager
def parallel_engine(model, *plants, cache=None, **keys):
    """It has the `keeper` for tests to look at."""
    keys = {"device": "cpu", "dtype": "float32", "max_batch_size": 16, "stall_timeout_s": 120} | keys
    cache = {"tokens_per_block": 16, "max_tokens": 2048} | (cache or {})
    plan = deployment.plan_deployment(Settings.build(model=str(model), kv_cache_config=cache, **keys))
    started = []

    def start_keeper(*links):
        started.append(Keeper(links, plants))
        return started[0]

    with mock.patch.object(processes, "start_keeper", start_keeper):
        engine = ParallelEngine(plan)
    engine.keeper = started[0]
    with closing(engine):
        yield engine


def before(owner, name, action):
    original = getattr(owner, name)

    def call(*args, **keys):
        action(*args)
        return original(*args, **keys)

    setattr(owner, name, call)


def padded_as_by_graphs():
    def capture(_, engine, mapping):
        pretend_graphs(engine._runner if mapping.pp > 1 else engine, (1, 2, 4, 8), (8, 16))

    before(rank._Rank, "__init__", capture)


def preempting():
    headroom.LOOKAHEAD_TOKENS = headroom.LOOKAHEAD_SHARE = 0


def less_memory_on_rank_1():
    cache_size = startup.cache_size
    startup.cache_size = lambda *args: [7 if dist.get_rank() == 1 else pages for pages in cache_size(*args)]


def grammars_failing_at_x():
    """In mid-output, as when one passes a limit."""

    def spoil(picks):
        for guide, _ in picks:
            if guide.matcher.compute_ff_bytes().startswith(b"x"):
                guide.matcher.consume_token(0)

    before(import_module("fmha_serve.engine.engine"), "advance_guides", spoil)


def refusing_pickles():
    """Every collective of torch's for objects ends in this function."""
    assert dist.distributed_c10d._tensor_to_object
    dist.distributed_c10d._tensor_to_object = None


def another_chain_on_rank_1():
    before(rank, "_start", lambda _, place: place.rank == 1 and os.environ.update(TLLM_FMHA_LIBS="sdpa"))


def another_norm_on_rank_1():
    def change(_, place):
        if place.rank == 1:
            read = deployment.read_model_config
            deployment.read_model_config = lambda *args: read(*args).model_copy(update={"rms_norm_eps": 0.5})

    before(rank, "_start", change)


def no_weights_on_rank_1():
    def fail(*_):
        if dist.get_rank() == 1:
            raise SetupError(["Its disk is gone."])

    before(startup, "build_model", fail)


def rank_1_hangs_in_loading():
    before(startup, "build_model", lambda *_: dist.get_rank() == 1 and time.sleep(600))


def rank_1_raises():
    before(rank._Rank, "step", lambda self, _: self.mapping.rank == 1 and {}["the planted fault"])


def rank_1_hangs():
    before(rank._Rank, "step", lambda self, _: self.mapping.rank == 1 and time.sleep(600))
