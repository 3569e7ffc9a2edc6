"""Which replica takes a request, and which part of a pipeline's step."""

from array import array
from collections import Counter

from fmha_serve.engine.parallel.microbatches import Lanes
from fmha_serve.engine.parallel.placement import Placement
from fmha_serve.engine.scheduler import Chunk, Step
from tests.engine.driving import random_prompts


def prompts(*lengths):
    return [array("i", each) for each in random_prompts(*lengths)]


def test_requests_that_share_a_system_prompt_are_still_spread_evenly():
    placement, (shared, *own) = Placement(4, reuses_prefixes=True), prompts(2000, *[50] * 40)
    assert set(Counter(placement.place(at, shared + each, "") for at, each in enumerate(own)).values()) == {
        10
    }


def test_a_long_prompt_counts_for_many_short_ones():
    placement = Placement(2, reuses_prefixes=True)
    assert [placement.place(at, each, "") for at, each in enumerate(prompts(5000, *[10] * 8))] == [0] + [
        1
    ] * 8


def test_a_conversation_returns_to_its_prefix_but_not_under_another_salt():
    placement, (first, reply) = Placement(2, reuses_prefixes=True), prompts(600, 100)
    replicas = []
    for prompt, salt in ((first, ""), (first + reply, ""), (first + reply, "other")):
        replicas.append(placement.place(0, prompt, salt))
        placement.remove(0)
    assert replicas == [0, 0, 1]


def test_decodes_keep_their_lanes_and_newcomers_fill_the_emptiest():
    lanes = Lanes(2)
    assert [part.decodes for part in lanes.split(Step(list("abcd"), []))] == [["a", "c"], ["b", "d"]]
    assert [part.decodes for part in lanes.split(Step(list("bcde"), []))] == [["c", "e"], ["b", "d"]]


def test_prompts_are_cut_evenly_and_in_order_unless_they_are_short():
    parts = Lanes(2).split(Step([], [Chunk("a", 100, 200), Chunk("b", 0, 900)]))
    assert [part.chunks for part in parts] == [[("a", 100, 200), ("b", 0, 400)], [("b", 400, 900)]]
    assert len(Lanes(2).split(Step([], [Chunk("a", 0, 300)]))) == 1
