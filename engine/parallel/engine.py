"""An `Engine`'s methods, over ranks in processes of their own. It imports no torch.

Whatever could differ between ranks is settled here: a request's seed, its replica, and the step at which
it arrives or is aborted. So the ranks of a replica schedule alike without a word between them.
"""

import secrets
import time
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from fmha_serve.core.errors import RequestError, SetupError
from fmha_serve.engine.deployment import Deployment
from fmha_serve.engine.outputs import EngineStats, FinishReason, StepOutput
from fmha_serve.engine.parallel import messages
from fmha_serve.engine.parallel.placement import Placement
from fmha_serve.engine.parallel.processes import RankError, RankProcesses
from fmha_serve.engine.sampling_params import SamplingParams

GRAMMAR_POLL_S = 0.001


class ParallelEngine:
    """Once a rank has failed, `step` and `routes` raise `RankError`."""

    def __init__(self, deployment: Deployment, *, fills_kernel_dir: bool = False) -> None:
        """Starts the ranks, and waits until all are warm. Raises `SetupError` or `ConfigError`."""
        settings, self._deployment = deployment.settings, deployment
        self._ranks = RankProcesses(settings, fills_kernel_dir=fills_kernel_dir)
        try:
            ready: messages.Ready = self._ranks.answer()
        except RankError as error:
            raise SetupError([str(error)]) from None
        except BaseException:
            self.close()
            raise
        self._ranks.set_deadline(settings.stall_timeout(is_gpu=deployment.device.is_gpu))
        self.admission, self.max_seq_len = ready.admission, ready.admission.max_seq_len
        reuses = settings.kv_cache_config.enable_block_reuse and not deployment.cache.paging.has_states
        self._open = Placement(deployment.mapping.dp, reuses_prefixes=reuses)
        self._compiling: dict[int, messages.Add] = {}
        self._commands: list[messages.Command] = []
        self._progress = [messages.Progress([], [], ready.stats, False)] * deployment.mapping.dp
        self.gpu_bytes_used = 0
        """By all ranks, as of the last call of `routes`."""

    def add(
        self, request_id: int, prompt: Sequence[int], params: SamplingParams, cache_salt: str = ""
    ) -> None:
        if request_id in self._open:
            raise RequestError(f"Request {request_id} has not ended, so its id cannot be used again.")
        tokens, grammar = self.admission.checked_tokens(prompt, params), params.grammar
        params = messages.CheckedParams.of(
            params, secrets.randbits(64) if params.seed is None else params.seed
        )
        replica = self._open.place(request_id, tokens, cache_salt)
        add = messages.Add(request_id, replica, tokens.tobytes(), params, messages.text_to_bytes(cache_salt))
        if grammar is None:
            self._commands.append(add)
        else:
            self._compiling[request_id] = add
            self._commands.append(messages.Compile(request_id, replica, messages.text_to_bytes(grammar)))

    def abort(self, request_id: int) -> None:
        if request_id in self._open:
            self._open.remove(request_id)
            self._compiling.pop(request_id, None)
            self._commands.append(messages.Abort(request_id))

    def step(self) -> list[StepOutput]:
        """If it raises on Ctrl-C, every request is dropped and the engine can be used again."""
        if not self._is_busy:
            time.sleep(GRAMMAR_POLL_S)
        commands, self._commands = self._commands, []
        try:
            self._progress = self._ranks.ask(messages.Step(commands))
        except BaseException:
            self._commands = [each for each in commands if isinstance(each, messages.Abort)]
            for request_id in self._open:
                self.abort(request_id)
            raise
        outputs = [output for each in self._progress for output in each.outputs]
        for output in outputs:
            if output.finish_reason is FinishReason.ERROR:
                self.abort(output.request_id)  # only one rank knows of a grammar that has failed
            elif output.finish_reason:
                self._open.remove(output.request_id)
        self._commands += [self._compiling.pop(key) for each in self._progress for key in each.compiled]
        return outputs

    @property
    def has_work(self) -> bool:
        """True after a failure too, so that a caller that idles learns of it."""
        return self._is_busy or bool(self._compiling) or self._ranks.have_failed

    @property
    def stats(self) -> EngineStats:
        """Sums over the replicas."""
        parts = [each.stats for each in self._progress]
        if len(parts) == 1 and not self._compiling:
            return parts[0]
        sums = {each.name: sum(getattr(part, each.name) for part in parts) for each in fields(EngineStats)}
        sums["num_waiting"] += len(self._compiling)
        return EngineStats(**sums | {"page_size": parts[0].page_size})

    def routes(self) -> dict[str, Any]:
        """A layer's call counts once, however many ranks split it."""
        inspections: list[messages.Inspection] = self._ranks.ask(messages.Inspect())
        self.gpu_bytes_used = sum(each.gpu_bytes_used for each in inspections)
        parts = [row for each in inspections for row in each.routes]
        table = self._deployment.to_json()
        for row in table["routes"]:
            own = (
                each for each in parts if each["phase"] == row["phase"] and each["layers"][0] in row["layers"]
            )
            row["calls"] = sum(each["calls"] for each in own)
        return table

    def close(self) -> None:
        """Ends the ranks, on every machine."""
        self._ranks.stop()

    @property
    def _is_busy(self) -> bool:
        return bool(self._commands) or any(each.has_work for each in self._progress)
