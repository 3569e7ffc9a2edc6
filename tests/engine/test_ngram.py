from array import array

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fmha_serve.engine.speculation.ngram import NGramIndex
from tests.engine.driving import generate, greedy, start_engine
from tests.models.tiny_models import save_tiny_model


def searched_draft(tokens, max_size, length):
    """What follows the latest earlier place of the longest suffix that has one."""
    for size in range(max_size, 0, -1):
        for end in range(len(tokens) - 1, size - 1, -1):
            if tokens[end - size : end] == tokens[-size:]:
                longer = list(tokens)
                for place in range(end, end + length):
                    longer.append(longer[place])
                return longer[-length:]
    return []


@given(st.lists(st.integers(0, 3), min_size=1, max_size=40), st.integers(1, 5), st.integers(1, 9))
def test_an_index_built_in_pieces_drafts_what_a_search_finds(tokens, max_size, piece):
    grown = array("i")
    index = NGramIndex(grown, max_size)
    for start in range(0, len(tokens), piece):
        grown.extend(tokens[start : start + piece])
        index.catch_up(start + piece - 1)
    assert index.draft(4) == searched_draft(tokens, max_size, 4)


def test_a_copy_stays_with_its_passage_where_a_later_place_matches_too():
    tokens = array("i", [10, 11, 1, 2, 12, 13, 14, 1, 2, 20, 21, 10, 11])
    index = NGramIndex(tokens, 2)
    assert index.draft(2) == [1, 2]
    tokens.extend([1, 2])
    assert index.draft(2) == [12, 13]


@pytest.mark.parametrize(("max_size", "num_accepted"), [(1, 0), (2, 2)])
def test_the_longest_match_that_is_allowed_gives_the_draft(tmp_path, max_size, num_accepted):
    save_tiny_model("llama", tmp_path)
    config = {"decoding_type": "NGram", "max_draft_len": 2, "max_matching_ngram_size": max_size}
    engine = start_engine(tmp_path, speculative_config=config)
    always_seven = greedy(2, logit_bias={7: 100})
    generate(engine, [[3, 4, 5]], always_seven)
    assert not any(row["calls"] for row in engine.routes()["routes"] if row["phase"] == "verify")
    generate(engine, [[5, 7, 7, 7, 9, 5]], always_seven)
    assert (engine.stats.num_verify_steps, engine.stats.num_accepted_tokens) == (1, num_accepted)
