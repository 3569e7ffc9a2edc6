import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fmha_serve.core.batch import NULL_PAGE, Batch
from fmha_serve.core.case import Phase
from fmha_serve.kvcache.sharing import MAX_LEVELS, SharingRule, with_shared_runs

PAGE_SIZE = 16
EAGER = SharingRule(min_requests=2, min_run_tokens=1, min_saved_tokens=0)


def runs_of(pages, rule=EAGER, new=1, pad_to=None):
    """The runs of requests that fill their pages, the last `new` tokens being new."""
    lengths = [len(ids) * PAGE_SIZE for ids in pages]
    batch = Batch.of(Phase.VERIFY, PAGE_SIZE, [new] * len(pages), lengths, pages, pad_to)
    runs = with_shared_runs(batch, rule).shared_runs
    return runs and [(run.requests.tolist(), run.first_page, run.end_page) for run in runs]


def test_several_groups_and_a_group_within_one():
    pages = [[1, 2, 3, 4, 20], [7, 8, 9, 21], [1, 2, 22], [30, 23], [1, 2, 3, 4, 5, 24], [7, 8, 9, 25]]
    assert runs_of(pages) == [([0, 2, 4], 0, 2), ([0, 4], 2, 4), ([1, 5], 0, 3)]


def test_nesting_stops_at_two_levels():
    pages = [[1, 20], [1, 2, 21], [1, 2, 3, 22], [1, 2, 3, 23]]
    assert runs_of(pages) == [([0, 1, 2, 3], 0, 1), ([1, 2, 3], 1, 2)]


@pytest.mark.parametrize(("new", "end_page"), [(1, 2), (PAGE_SIZE, 2), (PAGE_SIZE + 1, 1)])
def test_a_page_that_takes_new_tokens_is_not_shared(new, end_page):
    assert runs_of([[1, 2, 3], [1, 2, 3]], new=new) == [([0, 1], 0, end_page)]


def test_equal_pages_after_unequal_ones_are_no_run():
    assert runs_of([[1, 3, 4, 20], [2, 3, 4, 21]], SharingRule(2, 2 * PAGE_SIZE, 0)) is None


def test_padding_rows_never_share():
    assert runs_of([[1, 20]], pad_to=8) is None
    assert runs_of([[1, 20], [1, 21]], pad_to=8) == [([0, 1], 0, 1)]
    assert runs_of([[NULL_PAGE] * 3] * 2) is None


@pytest.mark.parametrize(
    ("rule", "shares"),
    [
        (SharingRule(3, 32, 64), True),
        (SharingRule(4, 32, 64), False),
        (SharingRule(3, 33, 64), False),
        (SharingRule(3, 32, 65), False),
        (None, False),
    ],
)
def test_each_threshold_of_the_rule_binds(rule, shares):
    assert runs_of([[1, 2, own] for own in (20, 21, 22)], rule) == ([([0, 1, 2], 0, 2)] if shares else None)


@st.composite
def requests(draw):
    """Requests that start as an earlier one does, and go on with pages that may meet another's by chance."""
    pages = [[]]
    for _ in range(draw(st.integers(2, 8))):
        parent = draw(st.sampled_from(pages))
        own = draw(st.lists(st.integers(1, 3), min_size=1, max_size=4))
        pages.append(parent[: len(parent) - draw(st.integers(0, min(2, len(parent))))] + own)
    return [(ids, len(ids) * PAGE_SIZE - draw(st.integers(0, PAGE_SIZE - 4))) for ids in pages[1:]]


rules = st.builds(SharingRule, st.integers(2, 3), st.integers(1, 40), st.sampled_from([0, 64]))


@settings(max_examples=300)
@given(requests(), st.sampled_from([1, 4]), rules)
def test_runs_are_common_to_their_requests_and_follow_on_from_the_first_page(requests, new, rule):
    pages, lengths = zip(*requests, strict=True)
    batch = Batch.of(Phase.VERIFY, PAGE_SIZE, [new] * len(pages), lengths, pages, pad_to=12)
    runs = with_shared_runs(batch, rule).shared_runs or ()
    ends = [[0] for _ in pages]
    for run in runs:
        assert len(run.requests) >= rule.min_requests
        assert (run.end_page - run.first_page) * PAGE_SIZE >= rule.min_run_tokens
        assert len({tuple(pages[request][: run.end_page]) for request in run.requests}) == 1
        for request in run.requests:
            assert run.first_page == ends[request][-1] and run.end_page * PAGE_SIZE <= lengths[request] - new
            ends[request].append(run.end_page)
    assert all(len(each) <= 1 + MAX_LEVELS for each in ends)
    if rule.min_run_tokens <= PAGE_SIZE and not rule.min_saved_tokens:  # then none may be missed
        firsts = [ids[0] if length - new >= PAGE_SIZE else None for ids, length in requests]
        sharers = [first is not None and firsts.count(first) >= rule.min_requests for first in firsts]
        assert [len(each) > 1 for each in ends] == sharers
