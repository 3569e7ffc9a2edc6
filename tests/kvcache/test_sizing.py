from operator import ge

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fmha_serve.core.batch import STATE_PAGE_SIZE, BatchLimits
from fmha_serve.kvcache.groups import PageGroup, Paging
from fmha_serve.kvcache.sizing import longest_context, pool_sizes

PAGE, MIB, GIB = 32, 2**20, 2**30
WHOLE = PageGroup(PAGE)
ALTERNATING = Paging(PAGE, (WHOLE, PageGroup(PAGE, 128)), (MIB,))
MOSTLY_WINDOWS = Paging(PAGE, (WHOLE, PageGroup(PAGE, 1024, pool=1)), (MIB, 5 * MIB))
ALL_WINDOWS = Paging(PAGE, (PageGroup(PAGE, 4096),), (MIB,))
WITH_STATES = Paging(PAGE, (WHOLE, PageGroup(STATE_PAGE_SIZE, pool=1)), (MIB, 429 * MIB))
PAGINGS = [Paging(PAGE, (WHOLE,), (MIB,)), ALTERNATING, MOSTLY_WINDOWS, ALL_WINDOWS, WITH_STATES]


@settings(max_examples=150, derandomize=True)
@given(st.sampled_from(PAGINGS), st.integers(1, 4096), st.integers(2, 2**20), st.integers(0, 2**16))
def test_memory_is_used_up_and_never_exceeded_and_an_asked_context_fits_if_it_can(
    paging, max_requests, max_seq_len, mebibytes
):
    limits, max_bytes = BatchLimits(max_requests, 8192, max_seq_len), mebibytes * MIB
    sizes = pool_sizes(paging, limits, max_bytes=max_bytes, needs_context=True)
    assert paging.bytes_of(sizes) <= max_bytes
    if paging.bytes_of(paging.pages_for(1)) <= max_bytes:
        assert all(map(ge, sizes, paging.pages_for(1)))
        assert paging.bytes_of(sizes) + paging.bytes_of(paging.pages_for(1)) > max_bytes
    fits = paging.bytes_of(paging.pages_for(max_seq_len)) <= max_bytes
    assert (longest_context(paging, sizes, max_seq_len) == max_seq_len) == fits


@pytest.mark.parametrize("paging", [MOSTLY_WINDOWS, WITH_STATES])
def test_separate_pools_fill_together_under_typical_sequences(paging):
    sizes = pool_sizes(paging, BatchLimits(2048, 512, 32768), max_bytes=40 * GIB)
    first, second = (size / each for size, each in zip(sizes, paging.pages_for(4096), strict=True))
    assert first == pytest.approx(second, rel=0.02)


def test_a_small_batch_leaves_the_memory_of_states_and_windows_to_whole_contexts():
    limits = BatchLimits(4, 512, 2**20)
    assert pool_sizes(WITH_STATES, limits, max_bytes=40 * GIB) == [40 * 1024 - 4 * 429, 4]
    whole, windows = pool_sizes(MOSTLY_WINDOWS, limits, max_bytes=40 * GIB)
    assert whole > 7 * windows


def test_a_context_that_nobody_asked_for_takes_about_half_from_the_states():
    limits = BatchLimits(2048, 8192, 2**20)
    assert pool_sizes(WITH_STATES, limits, max_bytes=40 * GIB)[1] == 48
    assert pool_sizes(WITH_STATES, limits, max_bytes=40 * GIB, needs_context=True)[1] == 19


def test_max_tokens_bounds_each_group_of_tokens():
    sizes = [pool_sizes(each, BatchLimits(7, 8192, 32768), max_tokens=10 * PAGE) for each in PAGINGS]
    assert sizes == [[10], [20], [10, 10], [10], [10, 7]]
