from dataclasses import dataclass

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from fmha_serve.core.batch import NULL_PAGE
from fmha_serve.kvcache.allocator import PageAllocator, PageLease
from fmha_serve.kvcache.groups import PageGroup

NUM_PAGES, PAGE_SIZE = 8, 2


@dataclass(eq=False)
class Sequence:
    salt: str
    tokens: list
    lease: PageLease
    num_written: int = 0

    def content(self, number):
        """All that the keys in its page of this number depend on."""
        return self.salt, tuple(self.tokens[: (number + 1) * PAGE_SIZE])


class AllocatorAgainstModel(RuleBasedStateMachine):
    """The model keeps whole prefixes in place of digests, and a plain list for the order of eviction."""

    def __init__(self):
        super().__init__()
        self.allocator = PageAllocator([NUM_PAGES], PAGE_SIZE)
        self.sequences = []
        self.written = {}  # page: content
        self.offered = {}  # content: page
        self.idle = []  # offered pages that nobody holds, oldest first

    def held(self):
        return {page for sequence in self.sequences for page in sequence.lease.pages[0]}

    @rule(
        salt=st.sampled_from(["", "", "tenant"]), tokens=st.lists(st.integers(0, 1), min_size=1, max_size=9)
    )
    def arrive(self, salt, tokens):
        self.sequences.append(Sequence(salt, tokens, self.allocator.lease(salt)))
        self.advance_by(self.sequences[-1], len(tokens) // 2 * 2)

    @precondition(lambda self: self.sequences)
    @rule(choice=st.integers(0, 9), count=st.integers(1, 5), token=st.integers(0, 1))
    def advance(self, choice, count, token):
        sequence = self.sequences[choice % len(self.sequences)]
        if sequence.num_written == len(sequence.tokens):
            sequence.tokens.append(token)
        self.advance_by(sequence, count)

    @precondition(lambda self: self.sequences)
    @rule(choice=st.integers(0, 9), comes_back=st.booleans())
    def release(self, choice, comes_back):
        sequence = self.sequences[choice % len(self.sequences)]
        pages = list(sequence.lease.pages[0])
        self.allocator.release(sequence.lease)
        assert not sequence.lease.pages[0]
        sequence.num_written = 0
        for page in reversed(pages):
            if page in self.written and page not in self.held() and self.claim(page):
                self.idle.append(page)
        if not comes_back:
            self.sequences.remove(sequence)

    def advance_by(self, sequence, count):
        if not sequence.lease.room:
            self.attach(sequence)
        num_tokens = min(sequence.num_written + count, len(sequence.tokens))
        if self.reserve(sequence, num_tokens):
            self.allocator.publish(sequence.lease, sequence.tokens, num_tokens)
            for number in range(sequence.num_written // PAGE_SIZE, num_tokens // PAGE_SIZE):
                page = sequence.lease.pages[0][number]
                self.written[page] = sequence.content(number)
                self.claim(page)
            sequence.num_written = num_tokens

    def claim(self, page):
        """Of pages with equal contents, one that is held is found, and an idle one is dropped."""
        content = self.written[page]
        if (other := self.offered.setdefault(content, page)) in self.idle:
            self.idle.remove(other)
            self.offered[content] = page
        return self.offered[content] == page

    def attach(self, sequence):
        pages = []
        while (len(pages) + 1) * PAGE_SIZE < len(sequence.tokens) and sequence.content(
            len(pages)
        ) in self.offered:
            pages.append(self.offered[sequence.content(len(pages))])
        sequence.num_written = self.allocator.attach_prefix(sequence.lease, sequence.tokens)
        assert (list(sequence.lease.pages[0]), sequence.num_written) == (pages, len(pages) * PAGE_SIZE)
        self.idle = [page for page in self.idle if page not in pages]

    def reserve(self, sequence, num_tokens):
        before, held = list(sequence.lease.pages[0]), self.held()
        missing = -(-num_tokens // PAGE_SIZE) - len(before)
        fits = missing <= NUM_PAGES - len(held)
        assert self.allocator.reserve(sequence.lease, num_tokens) == fits
        kept, added = sequence.lease.pages[0][: len(before)], sequence.lease.pages[0][len(before) :]
        assert list(kept) == before and len(set(added) - held) == len(added) == (missing if fits else 0)
        num_empty = NUM_PAGES - len(held) - len(self.idle)
        evicted = self.idle[: max(0, len(added) - num_empty)]
        assert [page for page in added if page in self.idle] == evicted
        del self.idle[: len(evicted)]
        self.offered = {content: page for content, page in self.offered.items() if page not in evicted}
        for page in added:
            self.written.pop(page, None)
        return fits

    @invariant()
    def pages_are_conserved_and_the_null_page_is_never_given(self):
        assert self.allocator.num_free_pages + len(self.held()) == NUM_PAGES
        assert self.held() <= set(range(1, NUM_PAGES + 1))

    @invariant()
    def each_full_page_holds_its_holders_own_prefix_and_salt(self):
        for sequence in self.sequences:
            for number in range(sequence.num_written // PAGE_SIZE):
                assert self.written[sequence.lease.pages[0][number]] == sequence.content(number)


TestAllocatorAgainstModel = AllocatorAgainstModel.TestCase
TestAllocatorAgainstModel.settings = settings(max_examples=100, stateful_step_count=40)


def served(allocator, tokens, salt="", chunk_len=8):
    """Runs a prompt to its end, and gives how many of its tokens were cached."""
    lease = allocator.lease(salt)
    cached = allocator.attach_prefix(lease, tokens)
    for start in range(cached, len(tokens), chunk_len):
        end = min(start + chunk_len, len(tokens))
        allocator.slide_windows(lease, start)
        assert allocator.reserve(lease, end)
        allocator.publish(lease, tokens, end)
    allocator.release(lease)
    return cached


def test_only_an_equal_prefix_under_an_equal_salt_is_reused():
    allocator = PageAllocator([32], 2)
    assert served(allocator, [1, 2, 3, 4, 5, 6]) == 0
    assert served(allocator, [1, 2, 3, 4, 5, 6]) == 4  # the last token is always computed
    assert served(allocator, [1, 2, 3, 9, 5, 6, 7]) == 2
    assert served(allocator, [3, 4, 5, 6, 7]) == 0
    assert [served(allocator, [1, 2, 3], salt) for salt in ("a", "\ud800", "\ud801", "a")] == [0, 0, 0, 2]


def test_the_end_of_the_least_recently_used_prefix_goes_first():
    allocator = PageAllocator([5], 2)
    first, second = [1, 2, 3, 4, 0], [5, 6, 7, 8, 0]
    assert [served(allocator, tokens) for tokens in (first, second, first, [9, 9, 0])] == [0, 0, 4, 0]
    assert [served(allocator, tokens) for tokens in (first, second)] == [4, 2]


def test_without_reuse_nothing_is_shared():
    allocator = PageAllocator([4], 2, reuse=False)
    assert [served(allocator, [1, 2, 3, 4, 5]) for _ in range(2)] == [0, 0]
    assert allocator.num_free_pages == 4


def with_windows(num_window_pages):
    """Windows of two pages, beside whole contexts that are never evicted. A checkpoint is every 32 tokens."""
    return PageAllocator([1000, num_window_pages], 2, [PageGroup(2), PageGroup(2, window=5, pool=1)])


def test_a_hit_takes_just_the_window_before_it():
    allocator, tokens = with_windows(100), list(range(21))
    served(allocator, tokens)
    lease = allocator.lease()
    assert allocator.attach_prefix(lease, tokens) == 20
    assert [[page != NULL_PAGE for page in pages] for pages in lease.pages] == [[1] * 10, [0] * 8 + [1] * 2]


def test_a_long_prompt_leaves_checkpoints_and_spares_the_windows_of_others():
    allocator, short, long = with_windows(24), [7] * 11, list(range(100, 201))
    assert [served(allocator, tokens) for tokens in (short, long, short, long)] == [0, 0, 10, 100]
    assert served(allocator, [*long[:80], 0]) == 64


def test_a_place_where_prompts_branch_is_kept_once_it_has_been_missed():
    allocator, shared = with_windows(30), list(range(100, 150))
    _, second, *later = (served(allocator, shared + [own] * 40) for own in range(4))
    assert 32 <= second < 50 and later == [50, 50]


def test_a_prefix_that_was_computed_again_for_its_window_stays_cached():
    allocator = PageAllocator([22, 6], 2, [PageGroup(2), PageGroup(2, window=5, pool=1)])
    first, branch = list(range(41)), [*range(6), *range(100, 135)]
    assert [served(allocator, tokens) for tokens in (first, branch, branch)] == [0, 0, 40]


def test_with_windows_alone_a_hit_needs_no_earlier_page():
    allocator = PageAllocator([8], 2, [PageGroup(2, window=5)])
    assert [served(allocator, list(range(101))) for _ in range(2)] == [0, 100]
