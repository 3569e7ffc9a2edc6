"""Grammars in the engine's loop. `test_grammar` covers the masks themselves."""

import re

import pytest

from fmha_serve.engine.grammar.guides import Guide
from fmha_serve.engine.sampling_params import SamplingParams
from tests.engine.chat_models import EOS, write_tokenizer
from tests.engine.driving import PROMPTS, drain, generate, greedy, start_engine
from tests.models.tiny_models import save_tiny_model

PATTERN = "(ab|cd){6}[0-9]{3}"
GRAMMAR = f"start: /{PATTERN}/"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("guided")


@pytest.fixture(scope="module")
def tokenizer(folder):
    tokenizer = write_tokenizer(folder)
    save_tiny_model("llama", folder, {"vocab_size": 320, "eos_token_id": tokenizer.token_to_id(EOS)})
    return tokenizer


@pytest.fixture(scope="module")
def engine(folder, tokenizer):
    return start_engine(folder)


@pytest.mark.parametrize("kind", ["NGram", "Draft_Target"])
def test_a_grammar_holds_and_drafts_change_nothing(engine, folder, tokenizer, kind):
    params = [
        SamplingParams(grammar=GRAMMAR, temperature=0),
        greedy(20),
        SamplingParams(grammar=GRAMMAR, seed=1, logit_bias={9: 100}, logprobs=1),
    ]
    results = generate(engine, PROMPTS[:3], params)
    for result in results[::2]:
        assert re.fullmatch(PATTERN, tokenizer.decode(result.tokens)) and result.last.finish_reason == "stop"
    config = {"decoding_type": kind, "max_draft_len": 4, "speculative_model": str(folder)}
    drafting = start_engine(folder, speculative_config=config)
    assert [each.tokens for each in generate(drafting, PROMPTS[:3], params)] == [
        each.tokens for each in results
    ]
    assert 0 < drafting.stats.num_accepted_tokens < drafting.stats.num_drafted_tokens


def test_a_grammar_that_is_not_ready_holds_up_nobody(engine, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Guide, "is_ready", False)
        for request_id in (0, 1):
            engine.add(request_id, PROMPTS[0], SamplingParams(grammar=GRAMMAR))
        engine.add(2, PROMPTS[1], greedy(3))
        assert [output.request_id for _ in range(6) for output in engine.step()] == [2] * 3
        assert engine.stats.num_waiting == 2
    engine.abort(0)
    assert {key: each.last.finish_reason for key, each in drain(engine).items()} == {1: "stop"}


def test_a_grammar_that_fails_ends_its_request_alone(engine):
    failed, spared = generate(engine, PROMPTS[:2], [SamplingParams(grammar="start: missing"), greedy(3)])
    assert (failed.tokens, failed.last.finish_reason) == ([], "error") and "missing" in failed.last.error
    assert len(spared.tokens) == 3
