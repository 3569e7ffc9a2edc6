"""This process's place among those that torchrun has started. No torch."""

import os
from dataclasses import dataclass

from fmha_serve.core.errors import ConfigError
from fmha_serve.core.mapping import Mapping


@dataclass(frozen=True)
class Place:
    rank: int
    world_size: int
    local_rank: int
    local_size: int
    """The ranks on its machine."""


def torchrun_place() -> Place | None:
    """None unless torchrun started this process. A stray RANK in the environment does not count."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    return Place(
        *(int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"))
    )


def places_to_start(mapping: Mapping) -> list[Place]:
    """The ranks that this process is to start: its own under torchrun, and else all."""
    size, place = mapping.world_size, torchrun_place()
    if place is None:
        return [Place(rank, size, rank, size) for rank in range(size)]
    if place.world_size != size:
        raise ConfigError(
            f"torchrun has started {place.world_size} processes, but the layout {mapping.name} has {size} "
            "(tensor_parallel_size x pipeline_parallel_size x context_parallel_size). "
            "Make --nnodes x --nproc-per-node equal to that."
        )
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        raise ConfigError(
            "The ranks meet at torchrun's own store, and this torchrun does not share it. Use its static or "
            "c10d rendezvous, and leave TORCH_DISABLE_SHARE_RDZV_TCP_STORE unset."
        )
    return [place]
