"""Masks, and the grammars that intake writes, followed by a model that picks its tokens at random."""

import json
import re
import time
from functools import cache

import jsonschema
import numpy as np
import pytest
import torch
from llguidance import LLParserLimits

from fmha_serve.config.settings import Settings
from fmha_serve.core.errors import RequestError
from fmha_serve.engine.admission import Admission
from fmha_serve.engine.grammar import guides as grammar_module
from fmha_serve.engine.grammar.guides import Grammars, advance_guides, mask_logits
from fmha_serve.engine.grammar.mask_kernel import forbid_tokens
from fmha_serve.engine.intake import Intake
from fmha_serve.engine.sampling_params import SamplingParams
from fmha_serve.engine.text import load_codec
from tests.conftest import HAS_GPU
from tests.engine.chat_models import (
    ALARM,
    EOS,
    PERSON,
    TEMPLATES,
    TOOLS,
    as_format,
    template,
    tool,
    write_tokenizer,
)
from tests.engine.test_reply_parser import read

DEVICE = "cuda" if HAS_GPU else "cpu"
VOCAB_SIZE = 333
"""More than the tokenizer has, as in most models, and no multiple of 32."""

MESSAGES = [{"role": "user", "content": "Hi"}]


class Model:
    def __init__(self, folder, **tokenizer_options):
        self.folder = folder
        self.tokenizer = write_tokenizer(folder, **tokenizer_options)
        self.eos = self.tokenizer.token_to_id(EOS)
        self.grammars = Grammars(Settings.build(model=folder), VOCAB_SIZE, [self.eos])
        self.intake = cache(self._intake)

    def _intake(self, chat_template=TEMPLATES["qwen3"]):
        codec = load_codec(Settings.build(model=self.folder, chat_template=chat_template))
        return Intake(Admission(4096, VOCAB_SIZE), codec)

    def chat(self, family="qwen3", options=None, **params):
        return self.intake(TEMPLATES.get(family, family)).chat(
            MESSAGES, SamplingParams(**params), **options or {}
        )

    def guide(self, grammar):
        guide = self.grammars.start(grammar)
        while not guide.is_ready:
            time.sleep(0.001)
        return guide

    def allowed(self, rows):
        logits = torch.zeros(len(rows), VOCAB_SIZE, device=DEVICE)
        mask_logits(logits, [(row, guide, drafts) for row, (guide, drafts) in enumerate(rows)])
        return [np.flatnonzero(row).tolist() for row in logits.isfinite().cpu().numpy()]

    def accepts(self, generation, text):
        guide = self.guide(generation.choices[0].params.grammar)
        for token in [*self.tokenizer.encode(text).ids, self.eos]:
            if token not in self.allowed([(guide, ())])[0]:
                return False
            advance_guides([(guide, [token])])
        return True

    def replies(self, generation, count=6):
        """Their texts. It leans to markers and to what ends things, so that it does not go on for ever."""
        rng = np.random.default_rng(0)
        weights = np.ones(VOCAB_SIZE)
        weights[[*self.tokenizer.get_added_tokens_decoder(), *self.tokenizer.encode('" } ] < { [').ids]] = 30
        for _ in range(count):
            guide, tokens = self.guide(generation.choices[0].params.grammar), []
            while self.eos not in tokens[-1:]:
                [allowed] = self.allowed([(guide, ())])
                tokens.append(int(rng.choice(allowed, p=weights[allowed] / weights[allowed].sum())))
                advance_guides([(guide, [tokens[-1]])])
                assert guide.error is None and len(tokens) < 3000
            yield self.tokenizer.decode(tokens[:-1], skip_special_tokens=False)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Model(tmp_path_factory.mktemp("markers"))


@pytest.fixture(scope="module")
def spelling_model(tmp_path_factory):
    """Its markers take several tokens, as SmolLM2's do."""
    return Model(tmp_path_factory.mktemp("spelling"), ordinary=[])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_kernel_forbids_the_clear_bits_and_touches_nothing_else(dtype):
    vocab_size, rng = 2048 + 45, np.random.default_rng(0)
    allowed = rng.random((3, 66 * 32)) < 0.5
    masks = np.packbits(allowed, axis=1, bitorder="little").view(np.int32)
    pairs = [(3, 0), (0, 2)]
    buffer = torch.from_numpy(np.concatenate([masks.ravel(), np.array(pairs, np.int32).ravel()]))
    wide = torch.randn(4, vocab_size + 3).to(dtype)
    expected = wide.clone()
    for row, mask in pairs:
        expected[row, np.flatnonzero(~allowed[mask, :vocab_size])] = -torch.inf
    wide = wide.to(DEVICE)
    forbid_tokens(wide[:, :vocab_size], buffer.to(DEVICE), len(pairs))
    assert torch.equal(wide.cpu(), expected)


def test_a_mask_allows_the_tokens_that_keep_to_the_grammar_in_its_own_row(model):
    guide = model.guide("start: /[a-z ]+/")
    logits = torch.zeros(3, VOCAB_SIZE, device=DEVICE)
    mask_logits(logits, [(1, guide, ())])
    texts = [model.tokenizer.decode([token]) for token in range(VOCAB_SIZE)]
    assert logits[1].isfinite().tolist() == [bool(re.fullmatch("[a-z ]+", text)) for text in texts]
    assert not logits[[0, 2]].any()


def test_a_draft_gets_the_masks_that_accepting_it_would_give(model):
    grammar = model.chat(response_format=as_format(PERSON), thinking_token_budget=9).choices[0].params.grammar
    tokens = [*model.tokenizer.encode('<think>So</think>{"name": "A", "pets": []}').ids, model.eos, model.eos]
    walker, drafter, bystander = (model.guide(grammar) for _ in range(3))
    expected = []
    for token in tokens:
        expected += model.allowed([(walker, ())])
        advance_guides([(walker, [token])])
    assert expected[-2:] == [[model.eos]] * 2 and walker.error is None
    for start in range(len(tokens)):
        ends = range(start, min(start + 4, len(tokens)))
        *ahead, other = model.allowed([*((drafter, tokens[start:end]) for end in ends), (bystander, ())])
        assert ahead == [expected[end] for end in ends] and other == expected[0]
        advance_guides([(drafter, [tokens[start]])])


def test_a_forbidden_draft_leaves_the_guide_sound_and_a_forbidden_token_fails_it(model):
    guide, [a], [b] = model.guide('start: "ab"'), *(model.tokenizer.encode(text).ids for text in "ab")
    assert model.allowed([(guide, ()), (guide, (b,))]) == [[a], [model.eos]] and guide.error is None
    advance_guides([(guide, [b])])
    assert "Structured output failed" in guide.error and model.allowed([(guide, ())]) == [[model.eos]]


def test_a_grammar_that_cannot_be_compiled_is_an_error_of_its_guide(model, tmp_path):
    assert "<absent>" in model.guide("start: <absent>").error
    grammars = Grammars(Settings.build(model=tmp_path), VOCAB_SIZE, [0])
    guide = grammars.start("start: /.*/")
    assert guide._compiled.exception() and "no tokenizer" in guide.error


def test_a_grammar_is_compiled_once_until_others_push_it_out(model, monkeypatch):
    compiled, compile_grammar = [], model.grammars._compile
    monkeypatch.setattr(
        model.grammars, "_compile", lambda text: compiled.append(text) or compile_grammar(text)
    )
    monkeypatch.setattr(grammar_module, "MAX_CACHED_GRAMMARS", 2)
    for letter in "xyxzxy":
        model.guide(f'start: "{letter}"')
    assert "".join(text[-2] for text in compiled) == "xyzy"


def test_requests_that_run_at_once_get_compilations_of_their_own_which_later_ones_reuse(model):
    def compilations_of_a_wave():
        guides = [model.guide('start: "wave"') for _ in range(3 * grammar_module.GUIDES_PER_COMPILATION)]
        return {guide._compiled for guide in guides}

    first = compilations_of_a_wave()
    assert len(first) == 3 and compilations_of_a_wave() == first


def test_a_request_that_fills_the_lexer_harms_no_later_one(model, monkeypatch):
    monkeypatch.setattr(grammar_module, "LIMITS", LLParserLimits(max_lexer_states=100))
    grammar, letter = "start: /a{1,500}/", model.tokenizer.token_to_id("a")
    greedy = model.guide(grammar)
    for _ in range(400):
        advance_guides([(greedy, [letter])])
        model.allowed([(greedy, ())])
    assert greedy.error
    later = model.guide(grammar)
    advance_guides([(later, [letter])])
    assert letter in model.allowed([(later, ())])[0] and later.error is None


@pytest.mark.parametrize(
    "chat_template", ["qwen3", "mistral_args", "llama3", template("", "{#</think>#}<think>\n")]
)
def test_the_answer_fits_the_schema_after_any_reasoning(model, chat_template):
    generation = model.chat(chat_template, response_format=as_format(PERSON))
    messages = [read(generation.layout, [text]) for text in model.replies(generation)]
    for _, content, _ in messages:
        jsonschema.validate(json.loads(content), PERSON)
    assert any(reasoning for reasoning, _, _ in messages) == (chat_template != "llama3")


def test_reasoning_is_closed_once_and_only_if_the_prompt_leaves_it_open(model, spelling_model):
    for each in (model, spelling_model):
        generation = each.chat(response_format={"type": "regex", "regex": "a/b"})
        assert each.accepts(generation, "<think>1 < 2\n</think>\n\na/b") and each.accepts(generation, "a/b")
        assert not each.accepts(generation, "<think></think>x</think>a/b")
        assert not each.accepts(generation, "<think>unfinished")
    options = {"chat_template_kwargs": {"enable_thinking": False}}
    generation = model.chat(options=options, response_format={"type": "json_object"})
    assert model.accepts(generation, '{\n  "a": [1]\n}')
    for text in ("<think></think>{}", "[]", "{" + "\n" * 9 + "}"):
        assert not model.accepts(generation, text)


@pytest.mark.parametrize("budget", [0, 3])
def test_a_thinking_budget_counts_tokens(model, budget):
    generation = model.chat(thinking_token_budget=budget)
    assert model.accepts(generation, f"<think>{'1' * budget}</think>Any <tool_call> text")
    assert model.accepts(generation, "No thought")
    assert not model.accepts(generation, f"<think>{'1' * (budget + 1)}</think>")


def named(name):
    return {"type": "function", "function": {"name": name}}


def allowed_tools(mode, *names):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(map(named, names))}}


@pytest.mark.parametrize("family", TEMPLATES)
@pytest.mark.parametrize(
    ("options", "names", "is_single"),
    [
        ({"tool_choice": "required"}, {"weather", "weather_alarm"}, False),
        ({"tool_choice": "required", "parallel_tool_calls": False}, {"weather", "weather_alarm"}, True),
        ({"tool_choice": named("weather")}, {"weather"}, True),
        ({"tool_choice": allowed_tools("required", "weather_alarm")}, {"weather_alarm"}, False),
    ],
)
def test_a_required_call_is_made_and_fits_its_schema(
    model, spelling_model, family, options, names, is_single
):
    model = spelling_model if family == "smollm2" else model
    schemas = {each["function"]["name"]: each["function"]["parameters"] for each in TOOLS}
    generation = model.chat(family, {"tools": TOOLS, **options})
    for text in model.replies(generation, 4):
        _, content, calls = read(generation.layout, [text])
        assert not content and calls and (len(calls) == 1 or not is_single), text
        for name, arguments in calls:
            assert name in names
            jsonschema.validate(json.loads(arguments), schemas[name])


CALLS = {
    "qwen3": '<tool_call>\n{"name": "weather_alarm", "arguments": ARGUMENTS}\n</tool_call>',
    "llama3": '{"name": "weather_alarm", "parameters": ARGUMENTS}',
    "mistral": '[TOOL_CALLS] [{"name": "weather_alarm", "arguments": ARGUMENTS}]',
    "mistral_args": "[TOOL_CALLS]weather_alarm[ARGS]ARGUMENTS",
    "smollm2": '<tool_call>[{"name": "weather_alarm", "arguments": ARGUMENTS}]</tool_call>',
}


@pytest.mark.parametrize("family", TEMPLATES)
def test_auto_leaves_the_model_free_to_answer_but_not_to_call_wrongly(model, spelling_model, family):
    model = spelling_model if family == "smollm2" else model
    good, bad = (CALLS[family].replace("ARGUMENTS", text) for text in ('{"on": true}', '{"on": 1}'))
    is_free = model.chat(family, {"tools": TOOLS}).choices[0].params.grammar is None
    assert is_free == (family != "smollm2")
    for options in (
        {"tools": [tool("weather_alarm", strict=True, on={"type": "boolean"})]},
        {"tools": TOOLS, "parallel_tool_calls": False},
        {"tools": TOOLS, "tool_choice": allowed_tools("auto", "weather_alarm")},
    ):
        generation = model.chat(family, options)
        assert model.accepts(generation, "It is {sunny}.") and model.accepts(generation, good)
        assert not model.accepts(generation, bad)
    generation = model.chat(family, {"tools": [ALARM]}, response_format=as_format(PERSON))
    assert model.accepts(generation, good) and model.accepts(generation, '{"name": "A", "pets": []}')
    assert not model.accepts(generation, "It is sunny.")


def test_parallel_calls_can_be_switched_off(model):
    twice = "\n".join([CALLS["qwen3"].replace("ARGUMENTS", '{"on": true}')] * 2)
    for parallel in (True, False):
        options = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": parallel}
        assert model.accepts(model.chat(options=options), twice) == parallel


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("params", "words"),
    [
        ({"response_format": as_format({"type": "array", "uniqueItems": True})}, "uniqueItems"),
        ({"response_format": as_format({"type": "nothing"})}, "nothing"),
        ({"response_format": as_format({"$ref": "#"})}, "cannot be enforced"),
        ({"response_format": as_format({"$ref": "other.json"})}, "other.json"),
        ({"response_format": as_format({"const": "\ud800"})}, "cannot be enforced"),
        ({"response_format": as_format({"minimum": float("nan")})}, "not JSON"),
        ({"response_format": as_format(nested(64))}, "nests over 64"),
        ({"response_format": as_format({"enum": list(range(10**6))})}, "too large"),
        ({"response_format": as_format({"const": "a" * 2**18})}, "too large"),
        ({"response_format": as_format({"properties": dict.fromkeys(map(str, range(513)), True)})}, "512"),
        ({"response_format": {"type": "regex", "regex": "(\ud800"}}, "cannot be enforced"),
        ({"response_format": {"type": "regex", "regex": "a{3,1}"}}, "3,1.*invalid repetition"),
        ({"response_format": as_format({"type": "string", "pattern": "x(?=a)"})}, "pattern 'x.*look-around"),
        ({"response_format": as_format({"type": "string", "pattern": "x\n(y"})}, "unclosed group"),
        ({"response_format": {"type": "ebnf"}}, "must have the type"),
        ({"response_format": {"type": "json_object"}, "min_tokens": 2}, "min_tokens"),
        ({"response_format": {"type": "json_object"}, "grammar": 'start: "a"'}, "cannot be combined"),
        ({"grammar": "start: missing"}, "missing"),
    ],
)
def test_what_cannot_be_enforced_is_refused(model, params, words):
    with pytest.raises(RequestError, match=words):
        model.intake().completion("a", SamplingParams(**params))


@pytest.mark.parametrize(
    "params", [{"grammar": 'start: "once"'}, {"response_format": as_format({"const": "once"})}]
)
def test_requests_that_share_a_grammar_have_it_checked_once(model, params, monkeypatch):
    checks = []
    monkeypatch.setattr(
        "fmha_serve.engine.grammar.rules.on_deep_stack", lambda check: checks.append(check) or check()
    )
    intake = model.intake()
    for _ in range(3):
        intake.completion("a", SamplingParams(**params))
    assert len(checks) == 1


@pytest.mark.parametrize("draft", ["04", "07"])
@pytest.mark.parametrize("is_root", [False, True])
def test_a_tools_references_hold_in_older_drafts_of_json_schema(model, draft, is_root):
    pair = {"type": "array", "items": [{"type": "integer"}, {"type": "string"}]}
    inner = {"type": "object", "properties": {"on": {"$ref": "#/definitions/switch"}, "pair": pair}}
    parameters = {
        "$schema": f"http://json-schema.org/draft-{draft}/schema#",
        "definitions": {"switch": {"type": "boolean"}, "inner": inner},
        **({"$ref": "#/definitions/inner"} if is_root else inner),
    }
    function = {"name": "weather_alarm", "parameters": parameters, "strict": True}
    generation = model.chat(options={"tools": [{"function": function}]})
    for arguments, fits in (
        ('{"on": true, "pair": [1, "a"]}', True),
        ('{"on": 1}', False),
        ('{"pair": [1, 1]}', False),
    ):
        assert model.accepts(generation, CALLS["qwen3"].replace("ARGUMENTS", arguments)) == fits


def test_a_tool_is_refused_by_name_only_if_it_is_strict(model):
    tags = {"type": "array", "uniqueItems": True}
    model.chat(options={"tools": [ALARM, tool("tag", tags=tags)], "tool_choice": "required"})
    with pytest.raises(RequestError, match=r"tool tag .*uniqueItems"):
        model.chat(options={"tools": [ALARM, tool("tag", strict=True, tags=tags)]})


def test_a_schema_that_is_not_strict_may_hold_keywords_that_are_not_enforced(model):
    generation = model.chat(response_format=as_format({"type": "array", "uniqueItems": True}, strict=False))
    assert model.accepts(generation, "[1, 1]") and not model.accepts(generation, "{}")


AN_ID = 1234567890123456789
LARGEST = 1.7976931348623157e308


@pytest.mark.parametrize(
    ("schema", "fitting", "unfitting"),
    [
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, [AN_ID, -AN_ID], [2**63]),
        ({"type": "integer", "minimum": 0, "maximum": 2**64 - 1}, [AN_ID], [-1, 2**64]),
        ({"type": "integer", "minimum": AN_ID, "maximum": 2**63}, [AN_ID + 2000], [AN_ID - 1]),
        ({"type": "integer", "exclusiveMaximum": 2**60}, [2**60 - 2000], [2**60]),
        ({"type": "number", "maximum": AN_ID + 150}, [AN_ID - 2000], [AN_ID + 151]),
        ({"type": "number", "minimum": -LARGEST, "maximum": LARGEST}, [-1.5, AN_ID], []),
        ({"type": "number", "minimum": 5e-324}, [0.001], [0]),
        ({"type": "string", "maxLength": 2**63 - 1}, ["a"], [1]),
    ],
)
def test_extreme_bounds_are_kept_and_leave_room(model, schema, fitting, unfitting):
    properties = {"enum": schema}  # a name, though it is spelled like a keyword
    for strict in (True, False):
        generation = model.chat(response_format=as_format({"properties": properties}, strict=strict))
        accepted = [model.accepts(generation, json.dumps({"enum": each})) for each in fitting + unfitting]
        assert all(accepted[: len(fitting)]) and not (strict and any(accepted[len(fitting) :]))


@pytest.mark.parametrize(
    ("schema", "instance", "words"),
    [
        ({"type": "integer", "enum": [1, AN_ID]}, AN_ID, "enum .* would be rounded"),
        ({"const": {"ids": [-AN_ID]}}, {"ids": [-AN_ID]}, "const .* would be rounded"),
        ({"type": "object", "minProperties": 2}, {"a": 1, "b": 1}, "repeating a name"),
        ({"type": "string", "pattern": "^(?!x)a"}, "a", "look-around"),
        ({"type": "string", "pattern": r"(a)\1"}, "aa", "backreferences"),
        ({"oneOf": [{"type": "string"}, {"maxLength": 3}]}, "long", "Use anyOf, or set strict to false"),
    ],
)
def test_what_is_refused_when_strict_is_passed_over_otherwise(model, schema, instance, words):
    with pytest.raises(RequestError, match=words):
        model.chat(response_format=as_format(schema, strict=True))
    assert model.accepts(model.chat(response_format=as_format(schema, strict=False)), json.dumps(instance))


def test_a_pattern_that_only_looks_irregular_is_enforced_when_not_strict(model):
    schema = {"type": "string", "pattern": r"^\\b\(?!$"}
    generation = model.chat(response_format=as_format(schema, strict=False))
    assert model.accepts(generation, json.dumps("\\b(!")) and not model.accepts(generation, '"other"')


def test_the_largest_schemas_do_not_overflow_a_stack_or_a_limit_of_the_parser(model):
    chain = {str(at): {"$ref": f"#/$defs/{at + 1}"} for at in range(8000)} | {"8000": {"const": 7}}
    assert model.accepts(model.chat(response_format=as_format({"$defs": chain, "$ref": "#/$defs/0"})), "7")
    wide = {"properties": dict.fromkeys(map(str, range(512)), True)}
    assert model.accepts(model.chat(response_format=as_format(wide)), '{"3": 1, "500": 2}')
    many = [tool(f"f{at}") for at in range(512)]
    generation = model.chat("llama3", {"tools": many, "tool_choice": "required", "prompt_token_ids": [1]})
    assert model.accepts(generation, '{"name": "f300", "parameters": {}}')
