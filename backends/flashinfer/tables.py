"""The dense page table and lengths that FlashInfer's plan-free kernels read from the device."""

import torch

from fmha_serve.core.batch import NULL_PAGE, Batch, BatchLimits
from fmha_serve.core.case import AttentionCase
from fmha_serve.core.tensors import upload


class DeviceTables:
    """The tensors keep their addresses and the table its width, so a CUDA graph can replay them."""

    page_table: torch.Tensor
    kv_lens: torch.Tensor

    def __init__(self, case: AttentionCase, limits: BatchLimits) -> None:
        device, width = case.device.torch_name, -(-limits.max_seq_len // case.page_size)
        self.max_kv_len = width * case.page_size
        self._table = torch.zeros(limits.max_requests, width, dtype=torch.int32, device=device)
        self._kv_lens = torch.zeros(limits.max_requests, dtype=torch.int32, device=device)
        self._width_in_use = 0

    def load(self, batch: Batch) -> None:
        # Only the columns in use are sent. The rest go back to the null page, since a kernel's tile may
        # reach past a request's last page, and an older entry may belong to a pool that is gone.
        width = int(batch.page_counts.max())
        if width < self._width_in_use:
            self._table[:, width : self._width_in_use] = NULL_PAGE
        self._width_in_use = width
        used = batch.page_table(width)
        self.page_table = self._table[: batch.num_requests]
        self.page_table[:, :width] = upload(used, self._table.new_empty(used.size))
        self.kv_lens = upload(batch.kv_lens, self._kv_lens)
