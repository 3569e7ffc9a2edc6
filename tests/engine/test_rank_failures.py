"""Whatever goes wrong on one rank ends all of them, with one message."""

import os
import signal
from unittest import mock

import pytest

from fmha_serve.core.errors import SetupError
from fmha_serve.engine.parallel import processes
from fmha_serve.engine.parallel.processes import RankError
from tests.engine import warm_ranks
from tests.engine.driving import generate, greedy
from tests.server.process import children_of, has_ended, wait_for, write_config


@pytest.fixture
def two_ranks(tmp_path):
    model = write_config(tmp_path)
    return lambda *plants, **keys: warm_ranks.parallel_engine(
        model, *plants, tensor_parallel_size=2, load_format="dummy", **keys
    )


@pytest.mark.parametrize(
    ("plant", "message"),
    [
        (warm_ranks.no_weights_on_rank_1, r"^Rank 1: Its disk is gone\.$"),
        (
            warm_ranks.another_chain_on_rank_1,
            "^The ranks disagree:\n  TLLM_FMHA_LIBS: unset on rank 0; sdpa on rank 1",
        ),
        (warm_ranks.another_norm_on_rank_1, r"the model's rms_norm_eps: \S+ on rank 0; 0.5 on rank 1"),
    ],
)
def test_a_start_that_fails_on_one_rank_is_one_error(two_ranks, plant, message):
    with pytest.raises(SetupError, match=message), two_ranks(plant):
        pass


def test_a_start_that_hangs_on_one_rank_is_ended(two_ranks):
    hanging = two_ranks(warm_ranks.rank_1_hangs_in_loading, startup_timeout_s=2)
    with pytest.raises(SetupError, match="over 2 s, and was ended while the ranks were loading"), hanging:
        pass


@pytest.mark.parametrize(
    ("plants", "victim", "number", "message"),
    [
        ([warm_ranks.rank_1_raises], None, None, "Rank 1 has failed: KeyError.'the planted fault'"),
        ([warm_ranks.rank_1_hangs], None, None, "no progress for 2 s"),
        ([], 0, signal.SIGSTOP, "no progress for 2 s"),
        ([], 0, signal.SIGKILL, "Rank 0 was ended by signal 9"),
        ([], 1, signal.SIGKILL, "Rank 1 was ended by signal 9"),
        ([], 2, signal.SIGKILL, "watched over the ranks has died"),
    ],
)
def test_a_rank_that_dies_or_hangs_ends_all(two_ranks, plants, victim, number, message):
    with two_ranks(*plants, stall_timeout_s=2 if "progress" in message else 120) as engine:
        pids = [*children_of(engine.keeper), engine.keeper.pid]
        if number:
            os.kill(pids[victim], number)
        with pytest.raises(RankError, match=message):
            generate(engine, [[1, 2, 3]], greedy(200))
        wait_for(lambda: all(map(has_ended, pids)))
        with pytest.raises(RankError, match=message):
            engine.routes()


def test_ctrl_c_drops_the_requests_and_keeps_the_ranks(two_ranks):
    with two_ranks() as engine:
        [expected] = generate(engine, [[1, 2, 3]], greedy(5))
        engine.add(0, [4, 5], greedy(100))
        engine.step()
        with (
            mock.patch.object(processes, "wait", side_effect=KeyboardInterrupt),
            pytest.raises(KeyboardInterrupt),
        ):
            engine.step()
        assert generate(engine, [[1, 2, 3]], greedy(5))[0].tokens == expected.tokens
