"""Token ids in, token ids out. One thread calls every method. `admission` is a value that any may use."""

import time
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch

from fmha_serve.core.errors import RequestError
from fmha_serve.engine.admission import Admission
from fmha_serve.engine.compiled.kernel_setup import open_kernels
from fmha_serve.engine.compiled.kernel_source import KernelSource
from fmha_serve.engine.deployment import Deployment
from fmha_serve.engine.grammar.guides import Grammars, Guide, advance_guides
from fmha_serve.engine.outputs import EngineStats, StepOutput
from fmha_serve.engine.parallel.peers import Peers
from fmha_serve.engine.request import Request
from fmha_serve.engine.runner import Pending
from fmha_serve.engine.sampling_params import SamplingParams
from fmha_serve.engine.scheduler import Scheduler
from fmha_serve.engine.startup import start

GRAMMAR_POLL_S = 0.001
_NOT_FINITE = (
    "The model's logits for this request were not finite. fp16 can overflow where bf16 does not; "
    "otherwise the weights or the KV cache scales are at fault."
)


class Engine:
    def __init__(
        self, deployment: Deployment, kernels: KernelSource | None = None, peers: Peers | None = None
    ) -> None:
        """Loads the model and warms every path. Raises `SetupError` or `ConfigError`.

        With `peers` it is one of several ranks, and each of its replica must be given the same calls.
        """
        assert peers or deployment.mapping.world_size == 1, "several ranks take a ParallelEngine"
        settings, vocab_size = deployment.settings, deployment.model_config.vocab_size
        self._eos_tokens = frozenset(
            token for token in deployment.model_config.eos_token_ids if 0 <= token < vocab_size
        )
        kernels = kernels or open_kernels(deployment)
        self._using_kernels = kernels.in_use if kernels else nullcontext
        self.grammars = Grammars(settings, vocab_size, self._eos_tokens)
        with self._using_kernels(), deployment.modeling.starting():
            self._attentions, self._runner, limits = start(deployment, self.grammars, peers)
        if kernels:
            kernels.is_ready = True
        self.max_seq_len = limits.max_seq_len
        """The most tokens in a prompt and its output together. A small cache lowers the configured limit."""

        self.admission = Admission(limits.max_seq_len, vocab_size)
        self._deployment = deployment
        self._overlaps = not settings.disable_overlap_scheduler
        max_drafts = settings.speculative_config.max_concurrency if settings.speculative_config else None
        self._scheduler = Scheduler(
            deployment.cache.allocator,
            limits,
            deployment.draft_len,
            max_drafts,
            deployment.efficient_step_tokens,
        )
        self._in_flight: Pending | None = None

    def add(
        self,
        request_id: int,
        prompt: Sequence[int],
        params: SamplingParams,
        cache_salt: str = "",
        guide: Guide | None = None,
    ) -> None:
        """Queues one sequence. For `n` choices, add each with `params.for_choice(index)`.

        A `guide` is ready, and takes the place of a grammar in `params`.
        """
        if request_id in self._scheduler.requests:
            raise RequestError(f"Request {request_id} has not ended, so its id cannot be used again.")
        tokens = self.admission.checked_tokens(prompt, params)
        max_len = min(len(tokens) + (params.max_tokens or self.max_seq_len), self.max_seq_len)
        stop_tokens = frozenset(params.stop_token_ids).union(() if params.ignore_eos else self._eos_tokens)
        lease = self._deployment.cache.allocator.lease(cache_salt, self._deployment.page_lookahead)
        compiling = None if params.grammar is None else self.grammars.start(params.grammar)
        self._scheduler.add(
            Request(request_id, tokens, params, max_len, stop_tokens, lease, guide or compiling)
        )
        if guide:
            self._scheduler.queue_compiled()  # at once, as on the ranks that have no guide for it

    def abort(self, request_id: int) -> None:
        """Frees a request at once; it gives no more output. An id that has ended is ignored."""
        if request := self._scheduler.requests.get(request_id):
            self._scheduler.end(request)

    def step(self) -> list[StepOutput]:
        """Launches a step, and gives the outputs of the one before. There may be none.

        If it raises, as on Ctrl-C, every request is dropped and the engine can be used again.
        """
        try:
            with self._using_kernels():
                return self._step()
        except BaseException:
            # The step's pages were offered for reuse when it was scheduled, and may never be written.
            self._in_flight = None
            self._scheduler.clear()
            raise

    @property
    def has_work(self) -> bool:
        """Whether `step` should be called again."""
        return bool(self._scheduler.requests or self._in_flight)

    @property
    def stats(self) -> EngineStats:
        return self._scheduler.stats

    @property
    def gpu_bytes_used(self) -> int:
        return torch.cuda.memory_reserved() if self._deployment.device.is_gpu else 0

    def routes(self) -> dict[str, Any]:
        """The route table, with how many layer calls each route has served."""
        rows = [row for attention in self._attentions for row in attention.report()["routes"]]
        return self._deployment.to_json() | {"routes": rows}

    def _step(self) -> list[StepOutput]:
        outputs = self._scheduler.queue_compiled()
        if self._deployment.draft_len:
            outputs += self._receive()  # the next step's lengths depend on what was accepted
        step = self._scheduler.schedule()
        forwarded = self._runner.forward(step) if step else self._runner.idle()
        # The device is busy with that pass, and the sampler then knows every earlier token.
        outputs += self._receive()
        if forwarded:
            self._in_flight = self._runner.sample(forwarded)
        elif self._scheduler.requests and not outputs:
            time.sleep(GRAMMAR_POLL_S)  # all of them wait for their grammars
        return outputs if self._overlaps else outputs + self._receive()

    def _receive(self) -> list[StepOutput]:
        results, self._in_flight = self._in_flight, None
        # A request may have stopped, or been aborted, after this step was launched.
        picks = [pick for pick in (results.wait() if results else ()) if not pick[0].has_ended]
        advance_guides([(each.guide, each.up_to_end(tokens)) for each, tokens, _, _ in picks if each.guide])
        accept, fail = self._scheduler.accept, self._scheduler.fail
        return [
            accept(request, tokens, logprobs, num_drafted) if tokens else fail(request, _NOT_FINITE)
            for request, tokens, logprobs, num_drafted in picks
        ]
