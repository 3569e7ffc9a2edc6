"""Token ids in, token ids out. One thread calls every method but `validate`, which any may call."""

from array import array
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from fmha_serve.core.errors import RequestError
from fmha_serve.engine.deployment import Deployment
from fmha_serve.engine.kernel_setup import open_kernels
from fmha_serve.engine.kernel_source import KernelSource
from fmha_serve.engine.outputs import EngineStats, FinishReason, StepOutput
from fmha_serve.engine.request import Request
from fmha_serve.engine.sampler import Picks
from fmha_serve.engine.sampling_params import SamplingParams
from fmha_serve.engine.scheduler import Scheduler
from fmha_serve.engine.startup import start

_NOT_FINITE = (
    "The model's logits for this request were not finite. fp16 can overflow where bf16 does not; "
    "otherwise the weights or the KV cache scales are at fault."
)


class Engine:
    def __init__(self, deployment: Deployment, kernels: KernelSource | None = None) -> None:
        """Loads the model and warms every path. Raises `SetupError` or `ConfigError`."""
        kernels = kernels or open_kernels(deployment)
        self._using_kernels = kernels.in_use if kernels else nullcontext
        with self._using_kernels():
            self.attention, self._runner, limits = start(deployment)
        if kernels:
            kernels.is_ready = True
        self.max_seq_len = limits.max_seq_len
        """The most tokens in a prompt and its output together. A small cache lowers the configured limit."""

        self._vocab_size = deployment.model_config.vocab_size
        self._eos_tokens = frozenset(
            token for token in deployment.model_config.eos_token_ids if 0 <= token < self._vocab_size
        )
        self._overlaps = not deployment.settings.disable_overlap_scheduler
        self._allocator = deployment.cache.allocator
        self._scheduler = Scheduler(self._allocator, limits)
        self._in_flight: list[Picks] = []

    def validate(self, prompt: Sequence[int], params: SamplingParams) -> None:
        """Raises `RequestError` if `add` would refuse this request."""
        self._checked_tokens(prompt, params)

    def add(
        self, request_id: int, prompt: Sequence[int], params: SamplingParams, cache_salt: str = ""
    ) -> None:
        """Queues one sequence. For `n` choices, add each with `params.for_choice(index)`."""
        if request_id in self._scheduler.requests:
            raise RequestError(f"Request {request_id} has not ended, so its id cannot be used again.")
        tokens = self._checked_tokens(prompt, params)
        max_len = min(len(tokens) + (params.max_tokens or self.max_seq_len), self.max_seq_len)
        stop_tokens = frozenset(params.stop_token_ids).union(() if params.ignore_eos else self._eos_tokens)
        lease = self._allocator.lease(cache_salt)
        self._scheduler.add(Request(request_id, tokens, params, max_len, stop_tokens, lease))

    def abort(self, request_id: int) -> None:
        """Frees a request at once; it gives no more output. An id that has ended is ignored."""
        if request := self._scheduler.requests.get(request_id):
            self._scheduler.end(request)

    def step(self) -> list[StepOutput]:
        """Launches a step, and gives the outputs of the one before. There may be none.

        If it raises, as on Ctrl-C, every request is dropped and the engine can be used again.
        """
        try:
            step = self._scheduler.schedule()
            with self._using_kernels():
                due = self._runner.launch(step) if step else []
            if self._overlaps:
                due, self._in_flight = self._in_flight, due
            return [output for picks in due for output in self._receive(picks)]
        except BaseException:
            # The step's pages were offered for reuse when it was scheduled, and may never be written.
            self._in_flight = []
            self._scheduler.clear()
            raise

    @property
    def has_work(self) -> bool:
        """Whether `step` should be called again."""
        return bool(self._scheduler.requests or self._in_flight)

    @property
    def stats(self) -> EngineStats:
        return self._scheduler.stats

    def routes(self) -> dict[str, Any]:
        """The route table, with how many layer calls each route has served."""
        return self.attention.report()

    def _receive(self, picks: Picks) -> list[StepOutput]:
        outputs = []
        for request, token, logprobs in picks.wait():
            if request.has_ended:
                continue  # it stopped or was aborted after this step was launched
            if token is None:
                self._scheduler.end(request)
                outputs.append(
                    StepOutput(request.id, (), finish_reason=FinishReason.ERROR, error=_NOT_FINITE)
                )
            else:
                outputs.append(self._scheduler.accept(request, token, logprobs))
        return outputs

    def _checked_tokens(self, prompt: Sequence[int], params: SamplingParams) -> "array[int]":
        if not len(prompt):
            raise RequestError("The prompt is empty. It needs at least one token.", "prompt")
        if len(prompt) + max(params.min_tokens, 1) > self.max_seq_len:
            room = f"min_tokens ({params.min_tokens})" if params.min_tokens > 1 else "one more"
            raise RequestError(
                f"The prompt has {len(prompt)} tokens, and the maximum context length is {self.max_seq_len} "
                f"tokens, which leaves no room for {room}. Shorten the prompt.",
                "prompt",
            )
        for name in ("stop_token_ids", "logit_bias"):
            if max(getattr(params, name), default=0) >= self._vocab_size:
                raise self._outside_vocabulary(name)
        try:
            tokens = array("i", prompt)
        except (TypeError, OverflowError):
            raise self._outside_vocabulary("prompt") from None
        if np.frombuffer(tokens, np.uint32).max() >= self._vocab_size:  # unsigned, a negative id is huge
            raise self._outside_vocabulary("prompt")
        return tokens

    def _outside_vocabulary(self, name: str) -> RequestError:
        return RequestError(
            f"Each token id in {name} must be an integer from 0 to {self._vocab_size - 1}.", name
        )
