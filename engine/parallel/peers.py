"""What a rank's engine needs of the other ranks, beyond the model's own collectives."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from fmha_serve.core.collectives import Ranks, connect
from fmha_serve.core.mapping import Axis, Mapping
from fmha_serve.engine.parallel.exchange import all_gather
from fmha_serve.engine.parallel.rendezvous import FOREVER

logger = logging.getLogger(__name__)


def take_card(local_rank: int, gpus_per_node: int | None) -> None:
    """Makes this rank's card the first, and so that of every thread. NCCL still sees the others."""
    if count := torch.cuda.device_count():  # which asks NVML, and leaves CUDA to be started later
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        cards = (visible.split(",") if visible else list(map(str, range(count))))[:count]
        cards.insert(0, cards.pop(local_rank % min(count, gpus_per_node or count)))
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(cards)
        torch.cuda.init()


@dataclass(frozen=True)
class Peers:
    ranks: Ranks
    card_sharers: int
    """The ranks on this one's GPU, itself included."""

    activations: Any
    """The process group of this rank's place in each stage, for what goes down the pipeline."""

    tokens: Any
    """The same ranks over gloo, for what comes back from the last stage."""

    @classmethod
    def connect(cls, mapping: Mapping, *, is_gpu: bool) -> "Peers":
        """Every rank calls it."""
        cards = all_gather(str(torch.cuda.get_device_properties(0).uuid) if is_gpu else mapping.rank)
        backend = "nccl" if is_gpu and len(set(cards)) == len(cards) else "gloo"
        logger.info("Running %s: %d ranks over %s", mapping.name, mapping.world_size, backend)
        if len(set(cards)) < len(cards):
            logger.warning(
                "%d ranks share %d GPU(s). NCCL refuses that, so they talk through the host, which is slow. "
                "For speed, give each rank a GPU of its own.",
                len(cards),
                len(set(cards)),
            )

        def new_group(members: Sequence[int], backend: str = backend) -> Any:
            return dist.new_group(list(members), FOREVER, backend)

        def pipeline(backend: str) -> Any:
            groups = {
                each: new_group(each, backend) for each in mapping.groups(Axis.PIPELINE) if len(each) > 1
            }
            return groups.get(mapping.group(Axis.PIPELINE))

        return cls(
            connect(mapping, new_group), cards.count(cards[mapping.rank]), pipeline(backend), pipeline("gloo")
        )

    def least(self, values: Sequence[int]) -> list[int]:
        """Of each value, over all ranks."""
        tensor = torch.tensor(values)
        dist.all_reduce(tensor, dist.ReduceOp.MIN)
        return tensor.tolist()

    def of_all(self, values: Sequence[int]) -> list[list[int]]:
        """Every rank's values."""
        table = torch.zeros(self.ranks.mapping.world_size, len(values), dtype=torch.int64)
        table[self.ranks.mapping.rank] = torch.tensor(values)
        dist.all_reduce(table)
        return table.tolist()

    def wait_for_all(self) -> None:
        dist.barrier()
