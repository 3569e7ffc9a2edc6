from itertools import cycle, islice

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from tokenizers.decoders import DecodeStream
from transformers import TokenizersBackend

from fmha_serve.engine.detokenizer import Detokenizer, StopScanner
from fmha_serve.engine.text import TextCodec

CORPUS = ["the cat sat on the mat", "naïve café", "日本語のテキスト", "🙂 ok 🙃"]


def byte_level():
    """The kind that Llama 3 and Qwen use: a token may end anywhere inside a character."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=300, initial_alphabet=alphabet, special_tokens=["<s>"])
    tokenizer.train_from_iterator(CORPUS, trainer)
    return tokenizer


def sentencepiece():
    """The kind that Llama 2 and Mistral use: the first space is stripped, and rare characters are bytes."""
    pieces = [f"<0x{byte:02X}>" for byte in range(256)] + list("▁abct") + ["▁a", "▁c"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "a"), ("▁", "c")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    tokenizer.add_special_tokens(["<s>"])
    return tokenizer


BYTE_LEVEL, SENTENCEPIECE = byte_level(), sentencepiece()


def streamed(tokenizer, token_ids, skip=True, after=()):
    detokenizer = Detokenizer(tokenizer, skip_special_tokens=skip, after=after)
    return "".join(map(detokenizer.push, token_ids)) + detokenizer.flush()


ANY_TOKENS = st.lists(st.integers(0, BYTE_LEVEL.get_vocab_size() + 3), max_size=30)


@given(ANY_TOKENS, st.booleans())
def test_any_tokens_stream_to_their_one_shot_decode(token_ids, skip):
    assert streamed(BYTE_LEVEL, token_ids, skip) == BYTE_LEVEL.decode(token_ids, skip_special_tokens=skip)


@pytest.mark.parametrize("tokenizer", [BYTE_LEVEL, SENTENCEPIECE], ids=["byte_level", "sentencepiece"])
@given(text=st.text("cat é日🙂\n", max_size=20))
def test_text_survives_the_round_trip(tokenizer, text):
    assert streamed(tokenizer, tokenizer.encode(text).ids) == text


BROKEN_TOKENS = [token for token in range(300) if BYTE_LEVEL.decode([token]).endswith("\ufffd")]
SPECIAL, UNKNOWN = BYTE_LEVEL.token_to_id("<s>"), 999


@given(st.lists(st.sampled_from([*BROKEN_TOKENS, SPECIAL, UNKNOWN]), min_size=16, max_size=60), ANY_TOKENS)
def test_a_long_run_of_broken_characters_streams_to_its_one_shot_decode(run, rest):
    assert streamed(BYTE_LEVEL, run + rest) == BYTE_LEVEL.decode(run + rest)


@pytest.mark.parametrize("length", range(40))
def test_a_character_survives_at_any_place_in_such_a_run(length):
    token_ids = BYTE_LEVEL.encode("龘").ids[:1] * length + BYTE_LEVEL.encode("🚀\ufffd" * 9).ids
    assert streamed(BYTE_LEVEL, token_ids) == BYTE_LEVEL.decode(token_ids)


@pytest.mark.parametrize(
    ("tokenizer", "run"),
    [
        (BYTE_LEVEL, [SPECIAL, UNKNOWN]),
        (BYTE_LEVEL, BYTE_LEVEL.encode("龘").ids[:1]),
        (BYTE_LEVEL, BYTE_LEVEL.encode("\ufffd").ids),
        (SENTENCEPIECE, [0xFF]),
    ],
)
def test_no_run_of_tokens_piles_up_in_the_stream(tokenizer, run, monkeypatch):
    num_waiting = 0

    class Watched:
        def __init__(self, **options):
            nonlocal num_waiting
            self._stream, num_waiting = DecodeStream(**options), 0

        def step(self, *arguments):
            nonlocal num_waiting
            piece = self._stream.step(*arguments)
            num_waiting = 0 if piece else num_waiting + 1
            return piece

    monkeypatch.setattr("fmha_serve.engine.detokenizer.DecodeStream", Watched)
    token_ids = list(islice(cycle(run), 600))
    assert streamed(tokenizer, token_ids) == tokenizer.decode(token_ids)
    assert 0 < num_waiting <= 16


@pytest.mark.parametrize("prompt", ["a", "a🙂\n", "a日日", "a\ufffd", "a" + "<s>" * 4])
def test_a_continuation_keeps_its_first_space(prompt):
    assert (
        streamed(SENTENCEPIECE, SENTENCEPIECE.encode("cat").ids, after=SENTENCEPIECE.encode(prompt).ids)
        == " cat"
    )


def test_the_first_word_of_a_text_gains_no_space():
    start = [SENTENCEPIECE.token_to_id("<s>")]
    assert streamed(SENTENCEPIECE, SENTENCEPIECE.encode("cat").ids, after=start) == "cat"


@pytest.mark.parametrize("trims", [False, True])
def test_a_prompts_token_starts_at_its_space(trims):
    tokenizer = byte_level()
    tokenizer.post_processor = processors.ByteLevel(trim_offsets=trims)  # GPT-NeoX's does.
    codec = TextCodec(TokenizersBackend(tokenizer_object=tokenizer))
    # the, cat, a lone space, sat, and the three bytes of one character
    assert codec.token_offsets("the cat  sat龘", add_special_tokens=True) == [0, 3, 7, 8, 12, 12, 12]


@given(ANY_TOKENS, ANY_TOKENS)
def test_no_part_of_the_prompt_is_repeated(prompt, token_ids):
    assert streamed(BYTE_LEVEL, token_ids, after=prompt) == BYTE_LEVEL.decode(token_ids)


def test_an_invalid_byte_does_not_end_a_byte_fallback_stream():
    token_ids = [*"é".encode(), 0xFF, *SENTENCEPIECE.encode("a cat").ids]
    assert streamed(SENTENCEPIECE, token_ids) == "é\N{REPLACEMENT CHARACTER} a cat"


@given(
    st.lists(st.text("abc", max_size=3), max_size=12),
    st.lists(st.text("abc", min_size=1, max_size=5), max_size=3),
    st.booleans(),
)
def test_stops_agree_with_substring_matching(pieces, stops, include_stop):
    scanner = StopScanner(stops, include_stop=include_stop)
    sent = text = ""
    for piece in pieces:
        sent += scanner.push(piece)
        text += piece
        if any(stop in text for stop in stops):
            start = min(text.find(stop) for stop in stops if stop in text)
            assert text.startswith(scanner.found, start)
            assert sent == text[:start] + (scanner.found if include_stop else "")
            return
        assert scanner.found is None
        held = text.removeprefix(sent)
        assert not held or any(stop.startswith(held) for stop in stops)
    assert sent + scanner.flush() == text
