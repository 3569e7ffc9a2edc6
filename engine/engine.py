"""Token ids in, token ids out. One thread calls every method but `validate`, which any may call."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from fmha_serve.engine.outputs import EngineStats, StepOutput
from fmha_serve.engine.sampling_params import SamplingParams

if TYPE_CHECKING:
    from fmha_serve.engine.deployment import Deployment
    from fmha_serve.selector.attention import RoutedAttention


class Engine:
    attention: "RoutedAttention"
    max_seq_len: int
    """The most tokens in a prompt and its output together. A small cache lowers the configured limit."""

    def __init__(self, deployment: "Deployment") -> None:
        """Loads the model and warms every path. Raises `SetupError` or `ConfigError`."""
        raise NotImplementedError

    def validate(self, prompt: Sequence[int], params: SamplingParams) -> None:
        """Raises `RequestError` if `add` would refuse this request."""
        raise NotImplementedError

    def add(
        self, request_id: int, prompt: Sequence[int], params: SamplingParams, cache_salt: str = ""
    ) -> None:
        """Queues one sequence. For `n` choices, add each with `params.for_choice(index)`."""
        raise NotImplementedError

    def abort(self, request_id: int) -> None:
        """Frees a request at once; it gives no more output. An id that has ended is ignored."""
        raise NotImplementedError

    def step(self) -> list[StepOutput]:
        """Launches a step, and gives the outputs of the one before. There may be none."""
        raise NotImplementedError

    @property
    def has_work(self) -> bool:
        """Whether `step` should be called again."""
        raise NotImplementedError

    @property
    def stats(self) -> EngineStats:
        raise NotImplementedError
