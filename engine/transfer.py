"""Moves a step's inputs and results between host and device without making the host wait."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike

from fmha_serve.core.tensors import upload

_NUMPY_DTYPES = {torch.int64: np.int64, torch.float32: np.float32}


def to_device(values: ArrayLike, device: torch.device, dtype: torch.dtype = torch.int64) -> torch.Tensor:
    array = np.ascontiguousarray(values, _NUMPY_DTYPES[dtype])
    return upload(array, torch.empty(array.size, dtype=dtype, device=device))


class Download:
    """Tensors on their way to the host. Work that is launched later neither delays nor changes them."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        # With non_blocking, torch copies into pinned memory.
        self._copies = [tensor.to("cpu", non_blocking=True, copy=True) for tensor in tensors]
        self._arrived = None
        if tensors[0].is_cuda:
            self._arrived = torch.cuda.current_stream(tensors[0].device).record_event()

    def wait(self) -> list[torch.Tensor]:
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._copies


class TokenTable:
    """Lets a pass read tokens that have not reached the host. Its inputs are *sources*: places in here.

    A token id is its own source. After those come the latest drafts, and then the latest picks.
    """

    def __init__(self, vocab_size: int, max_requests: int, draft_len: int, device: torch.device) -> None:
        self.draft_len = draft_len
        self.drafts_at = vocab_size
        self.picks_at = self.drafts_at + max_requests * draft_len
        max_picks = max_requests * (1 + draft_len)
        # The picks are followed by their best logits, so that one copy brings both to the host.
        self.tokens = torch.zeros(self.picks_at + 2 * max_picks, dtype=torch.int64, device=device)
        self.tokens[:vocab_size] = torch.arange(vocab_size, device=device)
