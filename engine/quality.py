"""How far a quantized KV cache moves a model's predictions, through the real write path and routes."""

import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import torch

from fmha_serve.core.batch import Batch
from fmha_serve.core.case import Phase
from fmha_serve.engine.compiled.kernel_setup import open_kernels
from fmha_serve.engine.deployment import Deployment
from fmha_serve.engine.loading import load_model
from fmha_serve.engine.sampling.sampler import ROWS_PER_PICK
from fmha_serve.engine.transfer import to_device
from fmha_serve.models.build import Model
from fmha_serve.selector.attention import RoutedAttention

Windows = Sequence[Sequence[int]]


@dataclass(frozen=True)
class Quality:
    """Means over every token but the first of each window."""

    kl_divergence: float
    """KL(reference || this cache), in nats."""

    top1_agreement: float
    perplexity: float


class QualityMeter:
    """The first deployment that it measures is the reference. Only one model is loaded at a time."""

    def __init__(self, windows: Windows) -> None:
        self._windows = windows
        self._reference: torch.Tensor | None = None  # final hidden states, far smaller than their logits

    def measure(self, deployment: Deployment) -> Quality:
        kernels = open_kernels(deployment)
        with kernels.in_use() if kernels else nullcontext():
            model = load_model(deployment)  # first, since it refuses a layout of several ranks
            attention = RoutedAttention(deployment.cache, deployment.limits)
            attention.self_test()  # on other threads, which could not write an inference tensor
            with torch.inference_mode():
                hidden = torch.cat(list(self._hidden_states(model, attention, deployment)))
                return self._compare(model, hidden)

    def _compare(self, model: Model, hidden: torch.Tensor) -> Quality:
        if self._reference is None:
            self._reference = hidden
        targets = torch.tensor([token for window in self._windows for token in window[1:]])
        totals = torch.zeros(3, dtype=torch.float64)
        for start in range(0, len(targets), ROWS_PER_PICK):
            rows = slice(start, start + ROWS_PER_PICK)
            ours, reference = (
                model.logits(states[rows].to(model.device)).float().log_softmax(-1)
                for states in (hidden, self._reference)
            )
            divergence = (reference.exp() * (reference - ours)).sum()
            agreed = (ours.argmax(-1) == reference.argmax(-1)).float().sum()
            surprise = -ours.gather(1, targets[rows, None].to(model.device)).sum()
            totals += torch.stack([divergence, agreed, surprise]).cpu()
        mean_divergence, agreement, mean_surprise = (totals / len(targets)).tolist()
        return Quality(mean_divergence, agreement, math.exp(mean_surprise))

    def _hidden_states(
        self, model: Model, attention: RoutedAttention, deployment: Deployment
    ) -> Iterator[torch.Tensor]:
        """Each window is a prompt, in chunks as the server would cut it. All take the same pages."""
        cache, longest = deployment.cache, max(map(len, self._windows))
        cache.allocate(longest + cache.page_size - 1, scales=model.kv_scales)
        lease = cache.allocator.lease()
        cache.allocator.reserve(lease, longest)
        for window in self._windows:
            for start in range(0, len(window) - 1, deployment.limits.max_tokens):
                end = min(start + deployment.limits.max_tokens, len(window) - 1)
                batches = [
                    Batch.of(Phase.PREFILL, size, [end - start], [end], [lease.pages[number]], group=number)
                    for number, size in attention.page_sizes.items()
                ]
                attention.plan(batches)
                tokens, positions = (
                    to_device(ids, model.device) for ids in (window[start:end], batches[0].positions)
                )
                yield model.forward(tokens, positions, attention).cpu()
        cache.pages = {}  # the deployment outlives its measurement
