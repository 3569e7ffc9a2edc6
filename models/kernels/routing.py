"""From a router's logits to each token's experts, and to each expert's queue of tokens.

Whatever the logits hold, NaN included, a token gets `top_k` different experts that exist. A queue's order
differs from run to run, but no result depends on it.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fmha_serve.core import overlap
from fmha_serve.models.routing import SMALLEST_SUM

_SMALLEST_SUM = gl.constexpr(SMALLEST_SUM)
_TAKEN = gl.constexpr(-(2**31))
"""Below the key of any number."""


class Rule(NamedTuple):
    """A `Routing`, as kernels are compiled for it. Without groups, there is one."""

    EXPERTS: int
    TOP_K: int
    IS_SOFTMAX: bool
    RENORMALISES: bool
    SCALE: float
    GROUPS: int
    KEPT: int
    RANKED_BY: int
    HELD: int  # of the experts, by this rank


class Choice(NamedTuple):
    logits: Any
    """FP32 [token, part, expert]. A logit is the sum of its parts."""

    correction: Any
    first_held: Any
    """None if all experts are held. Otherwise they count from this one, and the rest are -1 with share 0."""

    experts: Any = None
    """[token, slot], as are the `shares`. Without them, whoever needs them chooses."""

    shares: Any = None


class Queues(NamedTuple):
    counts: Any
    members: Any
    """[expert, tokens]: token * top_k + slot, for the first `counts` of each."""


@gluon.constexpr_function
def _rounded_up(size):
    return 1 << (size - 1).bit_length()


@gluon.constexpr_function
def _in_each_warp(groups, size, warps):
    """For [group, expert]. Every warp holds all of it, so no sum crosses warps."""
    across = min(groups, 32)
    per_thread = [groups // across, max(1, size * across // 32)]
    along = min(size, 32 // across)  # spare lanes come last: Triton sums a flat tile over adjacent lanes
    return gl.BlockedLayout(per_thread, [32 // along, along], [warps, 1], [1, 0])


@gluon.jit(do_not_specialize=["num_parts"])
def choose_experts(choice, queues, num_parts, PARTS: gl.constexpr, R: gl.constexpr, OVERLAPPED: gl.constexpr):
    """One warp for each token. The queues' counts start at zero."""
    overlap.let_next_kernel_start(OVERLAPPED)
    token, slots = gl.program_id(0), gl.arange(0, _rounded_up(R.TOP_K), gl.BlockedLayout([1], [32], [1], [0]))
    overlap.wait_for_earlier_kernels(OVERLAPPED)
    experts, shares = _choose(choice, token, slots, num_parts, PARTS, R)
    real, rows = slots < R.TOP_K, token * R.TOP_K + slots
    gl.store(choice.experts + rows, experts, real)
    gl.store(choice.shares + rows, shares, real)
    if queues is not None:
        if R.HELD < R.EXPERTS:
            real &= experts >= 0
        places = gl.atomic_add(queues.counts + experts, real.to(gl.int32), real, sem="relaxed")
        gl.store(queues.members + experts.to(gl.int64) * gl.num_programs(0) + places, rows, real)


@gluon.jit
def recall(choice, token, slots, R: gl.constexpr):
    """The experts and shares of these slots. Logits that are still to be chosen from have one part.

    Slots past `top_k` have a share of 0. The loads pass L1 by, since a caller may not have waited.
    """
    if choice.experts is None:
        return _choose(choice, token, slots, 1, 1, R)
    else:
        real, rows = slots < R.TOP_K, token * R.TOP_K + slots
        experts = gl.load(choice.experts + rows, real, 0, cache_modifier=".cg")
        return experts, gl.load(choice.shares + rows, real, 0.0, cache_modifier=".cg")


@gluon.jit
def find_queue(queues, number, TOKENS: gl.constexpr, R: gl.constexpr):
    """The queues, cut into tiles of tokens: whose is the tile of this number, how long is that queue, and
    how many tiles come before it. Past the last tile, the length is 0."""
    SIZE: gl.constexpr = _rounded_up(R.HELD)
    experts = gl.arange(0, SIZE, gl.BlockedLayout([max(1, SIZE // 32)], [32], [gl.num_warps()], [0]))
    counts = gl.load(queues.counts + experts, experts < R.HELD, 0)
    sizes = (counts + (TOKENS - 1)) // TOKENS
    is_earlier = gl.associative_scan(sizes, 0, _add) <= number
    expert = gl.sum(is_earlier.to(gl.int32), 0)
    return (
        expert,
        gl.sum(gl.where(experts == expert, counts, 0), 0),
        gl.sum(gl.where(is_earlier, sizes, 0), 0),
    )


@gluon.jit
def _add(first, second):
    return first + second


@gluon.jit
def _choose(choice, token, slots, num_parts, PARTS: gl.constexpr, R: gl.constexpr):
    SIZE: gl.constexpr = R.EXPERTS // R.GROUPS
    LAYOUT: gl.constexpr = _in_each_warp(_rounded_up(R.GROUPS), _rounded_up(SIZE), gl.num_warps())
    groups = gl.arange(0, _rounded_up(R.GROUPS), gl.SliceLayout(1, LAYOUT))
    within = gl.arange(0, _rounded_up(SIZE), gl.SliceLayout(0, LAYOUT))[None, :]
    real = (groups[:, None] < R.GROUPS) & (within < SIZE)
    ids = gl.where(real, groups[:, None] * SIZE + within, R.EXPERTS)
    at = choice.logits + token.to(gl.int64) * num_parts * R.EXPERTS + ids
    sums = gl.load(at, real, float("-inf"), cache_modifier=".cg")
    for part in gl.static_range(1, PARTS):
        sums += gl.load(at + part * R.EXPERTS, real & (part < num_parts), 0.0)
    if R.IS_SOFTMAX:
        scores = gl.exp(sums - gl.max(_flat(sums), 0))
        scores /= gl.sum(_flat(scores), 0)
    else:
        scores = 1 / (1 + gl.exp(-sums))
    if choice.correction is not None:
        merits = scores + gl.load(choice.correction + ids, real, 0.0)
    else:
        merits = scores if R.GROUPS > 1 else sums  # the same order, known sooner
    if R.GROUPS > 1:
        real &= _best_groups(gl.where(real, merits, float("-inf")), groups, within, R)[:, None]

    keys, ids, bits = (
        _flat(gl.where(real, _key(merits), _TAKEN)),
        _flat(ids),
        _flat(scores.to(gl.int32, bitcast=True)),
    )
    experts, shares, total = slots * 0, (slots * 0).to(gl.float32), 0.0
    for slot in gl.static_range(R.TOP_K):
        best, keys = _take_best(keys, ids, R.EXPERTS)
        score = gl.sum(gl.where(ids == best, bits, 0), 0).to(gl.float32, bitcast=True)
        experts, shares = gl.where(slots == slot, best, experts), gl.where(slots == slot, score, shares)
        total += score
    if R.RENORMALISES:
        shares /= total + _SMALLEST_SUM
    if R.HELD < R.EXPERTS:
        experts -= gl.load(choice.first_held)
        is_held = (experts >= 0) & (experts < R.HELD)
        experts, shares = gl.where(is_held, experts, -1), gl.where(is_held, shares, 0.0)
    return experts, shares * R.SCALE


@gluon.jit
def _best_groups(merits, groups, within, R: gl.constexpr):
    ranks = gl.max(merits, 1)
    if R.RANKED_BY == 2:
        first = gl.min(gl.where(merits == ranks[:, None], within, R.EXPERTS), 1)
        ranks += gl.max(gl.where(within == first[:, None], float("-inf"), merits), 1)
    keys = gl.where(groups < R.GROUPS, _key(ranks), _TAKEN)
    for _slot in gl.static_range(R.KEPT):
        _, keys = _take_best(keys, groups, R.GROUPS)
    return keys == _TAKEN


@gluon.jit
def _take_best(keys, ids, END: gl.constexpr):
    """Of equals, the first. On integers, each of these reductions is one instruction."""
    best = gl.min(gl.where(keys == gl.max(keys, 0), ids, END), 0)
    return best, gl.where(ids == best, _TAKEN, keys)


@gluon.jit
def _key(numbers):
    """Integers in the order of these floats."""
    bits = numbers.to(gl.int32, bitcast=True)
    return gl.maximum(bits ^ (bits >> 31 & 0x7FFFFFFF), _TAKEN + 1)


@gluon.jit
def _flat(tile):
    return tile.reshape(tile.shape[0] * tile.shape[1])
