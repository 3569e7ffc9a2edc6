"""Under attention data parallelism, ranks have other requests but meet in every pass's experts."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fmha_serve.core.case import Phase
from fmha_serve.engine.parallel.peers import Peers

_ROW_ORDER = (Phase.DECODE, Phase.VERIFY, Phase.PREFILL)


class Agreed(NamedTuple):
    phases: tuple[Phase, ...]
    """Those of some rank that has work. One that has none can run the same."""

    padded: int | None
    """The rows of a graph that every rank has for its phases, or None if all are to run eagerly."""


def agree_on_pass(
    peers: Peers, shapes: Mapping[tuple[Phase, ...], Sequence[int]], phases: Sequence[Phase], num_tokens: int
) -> Agreed | None:
    """Every rank calls it, with no tokens if it has no pass to run. None says that no rank has one."""
    table = peers.of_all([num_tokens, *(phase in phases for phase in _ROW_ORDER)])
    kinds = [
        tuple(phase for phase, has in zip(_ROW_ORDER, flags, strict=True) if has)
        for count, *flags in table
        if count
    ]
    if not kinds:
        return None
    most = max(count for count, *_ in table)
    common = set.intersection(*(set(shapes.get(kind, ())) for kind in set(kinds)))
    padded = min((size for size in common if size >= most), default=None)
    peers.ranks.current.most_rows = padded or most
    return Agreed(kinds[0], padded)
