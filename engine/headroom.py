"""How much of the cache the scheduler keeps free for running requests, and how fast it fills the rest."""

from fmha_serve.engine.request import Request

LOOKAHEAD_TOKENS = 256
"""A request is admitted only if it and all that run have room to grow by this much, or to end."""

LOOKAHEAD_SHARE = 1 / 8
"""Or by this share of their length, if that is more: the longer it is, the more a preemption wastes."""

PACE_GRAIN = 256
"""A paced step's tokens are a multiple of this, which fills the tiles of its matrix products."""


def horizon(request: Request) -> int:
    """The length for which a request is promised pages."""
    length = len(request.tokens)
    return min(length + max(LOOKAHEAD_TOKENS, int(length * LOOKAHEAD_SHARE)), request.max_len - 1)


def paced_tokens(first: Request, cache_tokens: int, num_decode_tokens: int, efficient_tokens: int) -> int:
    """A step's size, at which prompts like the `first` that waits come in as fast as requests will leave.

    Filling the cache at once would make them start and end in waves, with long runs of steps that
    read all weights for a few decodes. Paced, those steps carry prompts too.
    """
    pace = cache_tokens // max(1, first.max_len - len(first.tokens))
    paced = max(efficient_tokens, num_decode_tokens + max(pace, PACE_GRAIN))
    return -(-paced // PACE_GRAIN) * PACE_GRAIN
