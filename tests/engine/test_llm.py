import itertools
import subprocess
import sys

import numpy as np
import pytest
import transformers

from fmha_serve import LLM, SamplingParams
from fmha_serve.config.settings import Settings
from fmha_serve.core.errors import ConfigError, RequestError
from fmha_serve.engine.generation import Generation, GenerationError
from fmha_serve.engine.outputs import FinishReason, StepOutput
from fmha_serve.engine.text import load_codec
from fmha_serve.kvcache.allocator import PageAllocator
from fmha_serve.selector.attention import RoutedAttention
from tests.engine.driving import generate
from tests.server.process import environment, write_config

GREEDY = SamplingParams(temperature=0, max_tokens=12)


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """Random weights from a folder that holds nothing but config.json."""
    return LLM(write_config(tmp_path_factory.mktemp("bare")), load_format="dummy", device="cpu")


def test_importing_the_package_loads_no_torch():
    program = "import sys; from fmha_serve import SamplingParams; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], env=environment()).returncode == 0


def test_token_ids_need_no_tokenizer(bare):
    params = [SamplingParams(max_tokens=3, n=2, seed=0), SamplingParams(max_tokens=5, logprobs=1)]
    first, second = bare.generate([[1, 2, 3], [4]], params)
    assert [(each.index, len(each.token_ids), each.finish_reason) for each in first.outputs] == [
        (0, 3, "length"),
        (1, 3, "length"),
    ]
    assert (second.prompt_token_ids, len(second.outputs[0].logprobs)) == ([4], 5)
    assert bare.generate([1, 2, 3], params[0]) == first
    assert bare.generate([]) == []
    assert all(route["calls"] > 0 for route in bare.routes()["routes"])


def test_numpys_numbers_sample_as_pythons_do(bare):
    def sampled(integer, real):
        params = SamplingParams(
            n=integer(2), seed=integer(7), max_tokens=integer(127), temperature=real(2), top_k=integer(100),
            repetition_penalty=real(0.5), logit_bias={integer(9): real(1.5)}, stop_token_ids=[integer(3)],
        )  # fmt: skip
        return [choice.token_ids for choice in bare.generate([5, 6, 7], params).outputs]

    assert sampled(np.int8, np.float16) == sampled(np.int64, np.float32) == sampled(int, float)
    assert SamplingParams(repetition_penalty=np.float32(0.01)).repetition_penalty == 0.01


def test_submitted_requests_join_those_that_run_and_outlast_a_call_of_generate(bare):
    expected = bare.generate([[1, 2], [3], [4]], GREEDY)
    first = bare.submit([1, 2], GREEDY)
    assert bare.step() == bare.step() == []
    second = bare.submit([3], GREEDY)
    assert bare.generate([4], GREEDY) == expected[2]
    results = bare.step()
    assert results == expected[:2] and [result.request_id for result in results] == [first, second]
    assert results[0].first_token_s < results[1].first_token_s < results[0].last_token_s
    assert bare.step() == []


def test_tokens_per_step_leaves_out_the_step_that_reads_the_prompt():
    [choice] = Generation([1], GREEDY, codec=None).choices
    for tokens, reason in (((5,), None), ((6, 7, 8), None), ((9, 10), FinishReason.LENGTH)):
        choice.advance(StepOutput(0, tokens, finish_reason=reason), 0.0)
    whole = choice.take()
    assert (whole.token_ids, whole.tokens_per_step) == ([5, 6, 7, 8, 9, 10], 2.5)


@pytest.mark.parametrize(
    ("prompts", "params", "words"),
    [
        ([[1], "text"], GREEDY, "no tokenizer"),
        ([1], SamplingParams(stop="x"), "no tokenizer"),
        ([[1], [1] * 256], GREEDY, "256 tokens"),
        ([[1], [2]], [GREEDY], "one for each"),
    ],
)
def test_one_bad_prompt_refuses_the_call_and_leaves_no_work(bare, prompts, params, words):
    with pytest.raises(RequestError, match=words):
        bare.generate(prompts, params)
    assert bare.engine.stats.num_waiting == bare.engine.stats.num_running == 0


def test_an_interrupted_call_leaves_no_work(bare, monkeypatch):
    step = bare.engine.step

    def interrupted_step():
        step()
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(bare.engine, "step", interrupted_step)
        bare.generate([[1], [2]], GREEDY)
    assert bare.engine.stats.num_waiting == bare.engine.stats.num_running == 0
    assert len(bare.generate([1], GREEDY).outputs[0].token_ids) == 12


@pytest.mark.parametrize(
    ("owner", "method", "fatal_call"),
    [
        (RoutedAttention, "read", 1),  # the prompt's pages have been offered, and not written
        (RoutedAttention, "read", 9),
        (PageAllocator, "publish", 1),  # the scheduler is halfway through an admission
        (PageAllocator, "release", 1),
    ],
)
def test_an_interrupt_inside_a_step_changes_no_later_answer(owner, method, fatal_call, tmp_path, monkeypatch):
    llm = LLM(write_config(tmp_path), load_format="dummy", device="cpu", dtype="float32", max_batch_size=1)
    prompt, params = list(range(3, 100)), SamplingParams(temperature=0, max_tokens=12, logprobs=0)
    original, calls = getattr(owner, method), itertools.count(1)

    def interrupted(*args):
        if next(calls) == fatal_call:
            raise KeyboardInterrupt
        return original(*args)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(owner, method, interrupted)
        llm.generate(prompt, params)
    assert llm.engine.stats.num_free_pages == llm.engine.stats.num_pages
    [expected] = generate(llm.engine, [prompt], params, salt="shares nothing")
    [output] = llm.generate(prompt, params).outputs
    assert output.token_ids == expected.tokens
    assert output.logprobs[0].logprob == pytest.approx(expected.logprobs[0].logprob, abs=1e-4)


def test_a_request_that_the_engine_fails_raises():
    [choice] = Generation([1], GREEDY, codec=None).choices
    with pytest.raises(GenerationError, match="not finite"):
        choice.advance(StepOutput(0, (), finish_reason=FinishReason.ERROR, error="not finite"), 0.0)


@pytest.mark.real_model
def test_the_real_model_continues_text_and_replies(real_model):
    llm = LLM(real_model, device="cpu", dtype="float32", max_seq_len=128, kv_cache_config={"max_tokens": 512})
    result = llm.generate("The capital of France is", SamplingParams(temperature=0, stop="."))
    [output] = result.outputs
    assert result.prompt == "The capital of France is"
    assert (output.text, output.finish_reason, output.stop_reason) == (" Paris", "stop", ".")
    assert llm.engine.stats.num_running == 0

    question = [{"role": "user", "content": "What is the capital of Japan?"}]
    assert "Tokyo" in llm.chat(question, GREEDY).outputs[0].text
    assert ["Tokyo" in each.outputs[0].text for each in llm.chat([question] * 2, GREEDY)] == [True, True]


@pytest.mark.real_model
def test_a_stop_inside_a_step_of_many_tokens_drops_the_rest(real_model):
    tokens = transformers.AutoTokenizer.from_pretrained(real_model).encode("one two three four")
    generation = Generation([1], SamplingParams(stop="wo t"), load_codec(Settings.build(model=real_model)))
    generation.choices[0].advance(StepOutput(0, tuple(tokens), finish_reason=FinishReason.LENGTH), 0.0)
    part = generation.choices[0].take()
    assert (part.text, part.token_ids, part.finish_reason) == ("one t", tokens[:3], "stop")
    assert generation.usage.completion_tokens == 3


@pytest.mark.real_model
def test_a_chat_template_comes_from_a_file_and_runs_in_a_sandbox(real_model, tmp_path):
    def render(template, **variables):
        codec = load_codec(Settings.build(model=real_model, chat_template=template))
        return codec.chat.render([{"role": "user", "content": "{{ 6 * 7 }}"}], variables=variables)

    (tmp_path / "chat.jinja").write_text("{{ greeting }} {{ messages[0].content }}")
    assert render(str(tmp_path / "chat.jinja"), greeting="Hi") == "Hi {{ 6 * 7 }}"
    with pytest.raises(RequestError, match="unsafe"):
        render("{{ messages.__class__.__mro__ }}")
    with pytest.raises(ConfigError, match="readable file"):
        render(str(tmp_path / "absent.jinja"))
