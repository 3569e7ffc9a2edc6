"""One rank's process. Rank 0 passes the caller's questions on to all, and their answers back."""

import gc
import logging
import os
import traceback
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, NoReturn, cast

import torch

from fmha_serve.core.errors import FmhaServeError
from fmha_serve.core.mapping import Mapping
from fmha_serve.engine.compiled.kernel_setup import open_kernels
from fmha_serve.engine.deployment import plan_deployment
from fmha_serve.engine.engine import Engine
from fmha_serve.engine.grammar.guides import Guide
from fmha_serve.engine.outputs import FinishReason, StepOutput
from fmha_serve.engine.parallel import exchange, messages
from fmha_serve.engine.parallel.agreement import Disagreement, require_agreement
from fmha_serve.engine.parallel.peers import Peers, take_card
from fmha_serve.engine.parallel.rendezvous import join_ranks
from fmha_serve.engine.parallel.torchrun import Place


class Failure(NamedTuple):
    message: str
    traceback: str | None = None
    """Of an error that nobody foresaw."""


def run_rank(job: messages.Job, place: Place, caller: Connection) -> Failure:
    """Returns only if it fails. Otherwise its keeper ends it."""
    try:
        _serve(_start(job, place), caller)
    except Disagreement as error:
        return Failure(str(error))
    except FmhaServeError as error:
        return Failure(f"Rank {place.rank}: {error}")
    except Exception as error:
        return Failure(f"Rank {place.rank} has failed: {error!r}", traceback.format_exc())


def _start(job: messages.Job, place: Place) -> "_Rank":
    settings = job.settings
    _set_up_logging(job.log_level, place.rank)
    os.environ.update(settings.env_overrides)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // place.local_size))
    if settings.device != "cpu":
        take_card(place.local_rank, settings.gpus_per_node)
    with _without_logging():  # the caller has made the same plan, and given its warnings
        deployment = plan_deployment(settings)
    join_ranks(place)
    require_agreement(deployment)
    peers = Peers.connect(deployment.mapping.at(place.rank), is_gpu=deployment.device.is_gpu)
    deployment = deployment.on_rank(place.rank, peers.ranks)
    engine = Engine(deployment, open_kernels(deployment, filling=job.fills_kernel_dir), peers)
    gc.freeze()  # A full collection would walk all of torch's objects, and every GPU would wait for it.
    peers.wait_for_all()
    return _Rank(engine, deployment.mapping)


def _set_up_logging(level: int, rank: int) -> None:
    """The other ranks would only repeat the first."""
    who = f"rank {rank}: " if rank else ""
    logging.basicConfig(format=f"%(asctime)s %(levelname)s {who}%(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("fmha_serve").setLevel(
        max(level, logging.ERROR) if rank and level > logging.DEBUG else level
    )


@contextmanager
def _without_logging() -> Iterator[None]:
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


def _serve(rank: "_Rank", caller: Connection) -> NoReturn:
    mapping = rank.mapping
    is_first = mapping.rank == 0
    if is_first:
        caller.send(messages.Ready(rank.engine.admission, rank.engine.stats))
    while True:
        question = messages.decode_question(exchange.broadcast(caller.recv_bytes() if is_first else b""))
        answer = rank.step(question.commands) if isinstance(question, messages.Step) else rank.inspect()
        answers: list[Any] = list(map(messages.decode_answer, exchange.gather(messages.encode(answer))))
        if is_first:
            caller.send(_by_replica(answers, mapping) if isinstance(question, messages.Step) else answers)


def _by_replica(answers: Sequence[messages.Progress], mapping: Mapping) -> list[messages.Progress]:
    """Ranks that have drifted apart would mix up requests in their next collective."""
    speakers = {each.dp_rank: each.rank for each in map(mapping.at, range(len(answers))) if _speaks(each)}
    for rank, answer in enumerate(answers):
        speaker = speakers[mapping.at(rank).dp_rank]
        if answer.stats != answers[speaker].stats:
            raise Disagreement(
                f"Ranks {rank} and {speaker} no longer schedule alike, which is a bug in fmha-serve:\n"
                f"  {answer.stats}\n  {answers[speaker].stats}"
            )
    return [answers[speaker] for speaker in speakers.values()]


def _speaks(mapping: Mapping) -> bool:
    """Whether it is the rank whose picks its whole replica takes."""
    return mapping.is_last_stage and _is_first_of_its_layers(mapping)


def _is_first_of_its_layers(mapping: Mapping) -> bool:
    return mapping.rank % (mapping.stage_size // mapping.dp) == 0


class _Unfailing:
    """A guide whose errors the scheduler does not see, since the replica's other ranks would not."""

    error = None

    def __init__(self, guide: Guide) -> None:
        self._guide = guide

    def __getattr__(self, name: str) -> Any:
        return getattr(self._guide, name)


class _Rank:
    """Only a replica's speaker follows grammars: their limits could trip at other tokens on other ranks."""

    def __init__(self, engine: Engine, mapping: Mapping) -> None:
        self.engine = engine
        self.mapping = mapping
        self._speaks = _speaks(mapping)
        self._compiling: dict[int, Guide] = {}
        self._guides: dict[int, Guide] = {}

    def step(self, commands: Sequence[messages.Command]) -> messages.Progress:
        for command in commands:
            self._obey(command)
        outputs = self.engine.step()
        compiled = []
        if self._guides:
            outputs = [self._checked(each) if each.request_id in self._guides else each for each in outputs]
        for request_id in [key for key, guide in self._compiling.items() if guide.is_ready]:
            guide = self._compiling.pop(request_id)
            if guide.error:
                outputs.append(_failure(request_id, guide.error))
            else:
                self._guides[request_id] = guide
                compiled.append(request_id)
        return messages.Progress(
            outputs if self._speaks else [], compiled, self.engine.stats, self.engine.has_work
        )

    def inspect(self) -> messages.Inspection:
        routes = self.engine.routes()["routes"] if _is_first_of_its_layers(self.mapping) else []
        return messages.Inspection(routes, self.engine.gpu_bytes_used)

    def _obey(self, command: messages.Command) -> None:
        match command:
            case messages.Compile(request_id, self.mapping.dp_rank, grammar) if self._speaks:
                self._compiling[request_id] = self.engine.grammars.start(messages.text_from_bytes(grammar))
            case messages.Add(request_id, self.mapping.dp_rank, prompt, params, cache_salt):
                guide = self._guides.get(request_id)
                tokens, salt = array("i", prompt), messages.text_from_bytes(cache_salt)
                self.engine.add(request_id, tokens, params, salt, guide and cast(Guide, _Unfailing(guide)))
            case messages.Abort(request_id):
                self.engine.abort(request_id)
                self._compiling.pop(request_id, None)
                self._guides.pop(request_id, None)

    def _checked(self, output: StepOutput) -> StepOutput:
        """The caller answers a failure by aborting the request on every rank."""
        if error := self._guides[output.request_id].error:
            output = _failure(output.request_id, error)
        if output.finish_reason:
            del self._guides[output.request_id]
        return output


def _failure(request_id: int, error: str) -> StepOutput:
    return StepOutput(request_id, (), finish_reason=FinishReason.ERROR, error=error)
