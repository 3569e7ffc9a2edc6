"""The dense page table and lengths that FlashInfer's plan-free kernels read from the device."""

import torch

from fmha_serve.core.batch import Batch, BatchLimits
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

    def load(self, batch: Batch) -> None:
        # Only the columns in use are sent. The rest keep older entries, which are valid pages too.
        used = batch.page_table(int(batch.page_counts.max()))
        self.page_table = self._table[: batch.num_requests]
        self.page_table[:, : used.shape[1]] = upload(used, self._table.new_empty(used.size))
        self.kv_lens = upload(batch.kv_lens, self._kv_lens)
