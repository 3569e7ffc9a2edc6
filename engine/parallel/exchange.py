"""Messages of any length between the ranks, over the default process group.

torch's own collectives for objects would unpickle whatever comes over the network, and each takes a
round for the sizes first. Here a message that fits in `HEAD_BYTES`, as most do, takes one round in all.
"""

import json
import struct
from typing import Any

import torch
import torch.distributed as dist

HEAD_BYTES = 4096
_LENGTH = struct.Struct("<Q")
_ROOM = HEAD_BYTES - _LENGTH.size


def broadcast(message: bytes) -> bytes:
    """Every rank calls it, and gets the message of rank 0."""
    head = _head_of(message)
    dist.broadcast(_view(head), 0)
    start, rest = _opened(head)
    if rest:
        if dist.get_rank() == 0:
            rest[:] = message[_ROOM:]
        dist.broadcast(_view(rest), 0)
    return start + rest


def gather(message: bytes) -> list[bytes]:
    """Every rank calls it. Rank 0 gets all of their messages, and the others get none."""
    own = _view(_head_of(message))
    if dist.get_rank():
        dist.gather(own, None, 0)
        if len(message) > _ROOM:
            dist.send(_view(bytearray(message[_ROOM:])), 0)
        return []
    heads = [bytearray(HEAD_BYTES) for _ in range(dist.get_world_size())]
    dist.gather(own, list(map(_view, heads)), 0)
    messages = [message]
    for sender, (start, rest) in enumerate(map(_opened, heads[1:]), 1):
        if rest:
            dist.recv(_view(rest), sender)
        messages.append(start + rest)
    return messages


def all_gather(value: Any) -> list[Any]:
    """Every rank calls it, and gets the values of all, as they come through JSON."""
    texts = broadcast(b",".join(gather(json.dumps(value).encode())))
    return list(json.loads(b"[%b]" % texts))


def _head_of(message: bytes) -> bytearray:
    return bytearray(_LENGTH.pack(len(message)) + message[:_ROOM].ljust(_ROOM))


def _opened(head: bytearray) -> tuple[bytes, bytearray]:
    """The start of a message, and room for the rest."""
    (length,) = _LENGTH.unpack_from(head)
    return bytes(head[_LENGTH.size :][:length]), bytearray(max(0, length - _ROOM))


def _view(buffer: bytearray) -> torch.Tensor:
    return torch.frombuffer(buffer, dtype=torch.uint8)
