"""gpt-oss, DeepSeek, Kimi and MiniMax-M3: replies as their templates spell them and our grammars allow."""

# ruff: noqa: RUF001

import json
import random
import re
from functools import cache
from itertools import pairwise

import jsonschema
import pytest

from fmha_serve.config.chat_formats import TOOL_FORMATS
from fmha_serve.config.settings import Settings
from fmha_serve.core.errors import RequestError
from fmha_serve.engine.grammar.guides import Grammars
from tests.engine.chat_models import PERSON, TOOLS, as_format, tool
from tests.engine.marked_models import M3, RETURN, TEMPLATES, write_marked_tokenizer
from tests.engine.test_grammar import VOCAB_SIZE, Model
from tests.engine.test_reply_parser import read


class MarkedModel(Model):
    def __init__(self, folder):
        self.folder, self.tokenizer = folder, write_marked_tokenizer(folder)
        self.eos = self.tokenizer.token_to_id(RETURN)
        self.grammars = Grammars(Settings.build(model=folder), VOCAB_SIZE, [self.eos])
        self.intake = cache(self._intake)

    def ask(self, name, params=None, **options):
        return self.chat(TEMPLATES[name], options, **params or {})

    def read(self, generation, text):
        """Through the detokenizer, which must keep the markers. Whole, and a character at a time."""
        detokenizer = generation.choices[0]._detokenizer
        shown = "".join(map(detokenizer.push, self.tokenizer.encode(text).ids)) + detokenizer.flush()
        whole = read(generation.layout, [shown])
        assert read(generation.layout, [*shown, ""]) == whole
        return whole


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return MarkedModel(tmp_path_factory.mktemp("marked"))


def tags(**elements):
    return "".join(
        f"{M3}<{name.rstrip('_')}>{text}{M3}</{name.rstrip('_')}>" for name, text in elements.items()
    )


def m3_calls(*calls):
    invoked = "".join(f'{M3}<invoke name="{name}">{body}{M3}</invoke>\n' for name, body in calls)
    return f"{M3}<tool_call>\n{invoked}{M3}</tool_call>"


def k3(name, body, attributes=""):
    return f"<|open|>{name}{attributes}<|sep|>{body}<|close|>{name}<|sep|>"


PARIS, ALARM = '{"city": "Paris", "days": 3}', '{"on": true}'
BOTH = [("weather", PARIS), ("weather_alarm", ALARM)]
THOUGHT = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"
K3_THOUGHT, K3_END = "Hm.<|close|>think<|sep|>", "<|close|>message<|sep|>"
K3_ALARM = k3("call", k3("json", ALARM, ' type="object"'), ' tool="weather_alarm" index="2"')
K3_PARIS = k3("argument", "Paris", ' key="city" type="string"') + k3(
    "argument", 3, ' key="days" type="number"'
)

# Each is also a reply that the grammar for tool_choice auto must let through.
NATURAL = [
    ("gpt_oss", f"{THOUGHT}{FINAL}Yes.", ("Hm.", "Yes.", [])),
    ("gpt_oss", f"{FINAL}Yes.", ("", "Yes.", [])),
    (
        "gpt_oss",
        f"{THOUGHT}<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{PARIS}",
        ("Hm.", "", BOTH[:1]),
    ),
    (
        "gpt_oss",
        "<|channel|>commentary<|message|>On it.<|end|><|start|>assistant"
        f" to=functions.weather_alarm<|channel|>commentary json<|message|>{ALARM}",
        ("", "On it.", BOTH[1:]),
    ),
    (
        "deepseek_v3",
        "<think>Hm.</think>On it.<｜tool▁calls▁begin｜>"
        + "\n".join(
            f"<｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}\n```json\n{text}\n```<｜tool▁call▁end｜>"
            for name, text in BOTH
        )
        + "<｜tool▁calls▁end｜>",
        ("Hm.", "On it.", BOTH),
    ),
    (
        "deepseek_v31",
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>weather<｜tool▁sep｜>{PARIS}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        ("", "", BOTH[:1]),
    ),
    (
        "kimi_k2",
        "On it.<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:12"
        f"<|tool_call_argument_begin|>{PARIS}<|tool_call_end|><|tool_calls_section_end|>",
        ("", "On it.", BOTH[:1]),
    ),
    ("kimi_k3", K3_THOUGHT + k3("response", "Yes."), ("Hm.", "Yes.", [])),
    ("kimi_k3", K3_THOUGHT + k3("response", "") + k3("tools", K3_ALARM) + K3_END, ("Hm.", "", BOTH[1:])),
    ("minimax_m3", "</mm:think>Yes.", ("", "Yes.", [])),
    (
        "minimax_m3",
        "<mm:think>Hm.</mm:think>On it."
        + m3_calls(("weather", tags(city="Paris", days=3)), ("weather_alarm", tags(on="true"))),
        ("Hm.", "On it.", BOTH),
    ),
]
UNKNOWN = f'{M3}<invoke name="other">{M3}</invoke>'
K2_QUOTE = "Write <|tool_calls_section_begin|> and then <|tool_calls_section_end|> around calls."
ODD = [
    ("gpt_oss", "No header.", ("", "No header.", [])),
    ("gpt_oss", f"{THOUGHT}<|channel|>fin", ("Hm.", "", [])),
    ("gpt_oss", f"{THOUGHT}{THOUGHT}{FINAL}Quote <|end|> so.<|end|>", ("Hm.\nHm.", "Quote <|end|> so.", [])),
    ("gpt_oss", "<|channel|>analysis to=python code<|message|>1 + 1", ("1 + 1", "", [])),
    ("gpt_oss", "<|channel|>commentary to=functions.other<|message|>{}", ("", "{}", [])),
    (
        "kimi_k3",
        K3_THOUGHT
        + k3("response", "")
        + k3("tools", k3("call", K3_PARIS, ' tool="weather" index="1"') + K3_ALARM),
        ("Hm.", "", BOTH),
    ),
    ("minimax_m3", m3_calls(("weather", tags(city=7))), ("", "", [("weather", '{"city": "7"}')])),
    ("minimax_m3", m3_calls(("other", "")), ("", UNKNOWN, [])),
    ("minimax_m3", f"So.{M3}<tool_call>\n{UNKNOWN[:24]}", ("", f"So.{UNKNOWN[:24]}", [])),
    ("minimax_m3", f"So.{M3}<tool_call>\n{UNKNOWN[:16]}", ("", "So.", [])),
    ("kimi_k2", f"<think>{K2_QUOTE}</think>{K2_QUOTE}", (K2_QUOTE, K2_QUOTE, [])),
    ("kimi_k2", K2_QUOTE[:38], ("", K2_QUOTE[:38], [])),
    ("kimi_k3", K3_THOUGHT + k3("response", f"{K3_END} ends it."), ("Hm.", f"{K3_END} ends it.", [])),
]


@pytest.mark.parametrize(("name", "text", "expected"), NATURAL + ODD)
def test_replies_are_read(model, name, text, expected):
    generation = model.ask(name, tools=TOOLS)
    assert generation.layout.tool_format is TOOL_FORMATS[name]
    assert model.read(generation, text) == expected


@pytest.mark.parametrize(("name", "text"), [case[:2] for case in NATURAL])
def test_grammars_let_the_model_write_as_it_does(model, name, text):
    generation = model.ask(name, tools=[TOOLS[0], tool("weather_alarm", strict=True, on={"type": "boolean"})])
    assert model.accepts(generation, text)


@pytest.mark.parametrize("name", TEMPLATES)
def test_damaged_replies_are_read_alike_however_they_are_cut(model, name):
    layout, rng = model.ask(name, tools=TOOLS).layout, random.Random(0)
    replies = [re.split(r"(?=<)", text) for each, text, _ in NATURAL + ODD if each == name]
    for _ in range(150):
        pieces = [piece for reply in rng.choices(replies, k=2) for piece in reply if rng.random() < 0.9]
        text = "".join(pieces)[: rng.randrange(1, 600)]
        cuts = sorted(rng.choices(range(len(text) + 1), k=12))
        assert read(layout, [text[a:b] for a, b in pairwise([0, *cuts, None])]) == read(layout, [text]), text


def test_a_call_within_a_formatted_answer_is_only_its_text(model):
    generation = model.ask("minimax_m3", {"response_format": {"type": "json_object"}}, tools=TOOLS)
    call = m3_calls(("weather_alarm", tags(on="true")))
    answer = '{"example": "' + call + '"}'
    assert model.read(generation, answer) == ("", answer, [])
    assert model.read(generation, f"<mm:think>Hm.</mm:think>{call}") == ("Hm.", "", BOTH[1:])


@pytest.mark.parametrize("thinking", [True, False])
def test_kimi_k3_is_unwrapped_without_tools(model, thinking):
    generation = model.ask("kimi_k3", chat_template_kwargs={"thinking": thinking})
    text = (K3_THOUGHT + "<|open|>response<|sep|>") * thinking + f"Yes.<|close|>response<|sep|>{K3_END}"
    assert model.read(generation, text) == ("Hm." * thinking, "Yes.", [])


NESTED = tool(
    "plan",
    strict=True,
    person={"$ref": "#/$defs/person"},
    code={"type": "string", "minLength": 1, "maxLength": 2},
    count={"anyOf": [{"type": "integer", "minimum": 0, "maximum": 99}, {"type": "null"}]},
)
NESTED["function"]["parameters"]["$defs"] = {"person": PERSON}
SCHEMAS = {each["function"]["name"]: each["function"]["parameters"] for each in (*TOOLS, NESTED)}


@pytest.mark.parametrize("name", TEMPLATES)
def test_whatever_a_grammar_allows_is_read_as_it_was_asked_for(model, name):
    short = {"thinking_token_budget": 3}
    for choice in ("required", {"function": {"name": "plan"}}):
        generation = model.ask(name, short, tools=[*TOOLS, NESTED], tool_choice=choice)
        for text in model.replies(generation, 3):
            _, content, calls = model.read(generation, text)
            assert calls and not content.strip()
            assert choice == "required" or [called for called, _ in calls] == ["plan"]
            for called, arguments in calls:
                jsonschema.validate(json.loads(arguments), SCHEMAS[called])
    generation = model.ask(name, short | {"response_format": as_format(PERSON)})
    for text in model.replies(generation, 2):
        jsonschema.validate(json.loads(model.read(generation, text)[1]), PERSON)


def test_minimax_tags_take_their_types_from_the_schema(model):
    person = tags(name="true", pets=tags(item="cat", item_="dög"))
    text = m3_calls(("plan", tags(person=person, code=12, count=12)), ("plan", tags(person=tags(pets=""))))
    calls = model.read(model.ask("minimax_m3", tools=[NESTED]), text)[2]
    assert [json.loads(arguments) for _, arguments in calls] == [
        {"person": {"name": "true", "pets": ["cat", "dög"]}, "code": "12", "count": 12},
        {"person": {"pets": []}},
    ]


def test_a_strict_tool_that_tags_cannot_enforce_is_refused(model):
    with pytest.raises(RequestError, match=r"tool f cannot be enforced.*pattern"):
        model.ask("minimax_m3", tools=[tool("f", strict=True, a={"type": "string", "pattern": "^a$"})])


def calling(*calls):
    return [{"id": name + "!", "function": {"name": name, "arguments": text}} for name, text in calls]


CONVERSATION = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "On it.", "reasoning_content": "Hm.", "tool_calls": calling(*BOTH)},
    {"role": "tool", "tool_call_id": "weather_alarm!", "content": "set"},
    {"role": "tool", "tool_call_id": "weather!", "content": "sunny"},
    {"role": "developer", "content": "Be kind."},
]


def test_harmony_keeps_every_instruction_call_and_result(model):
    template = model.intake(TEMPLATES["gpt_oss"]).codec.chat
    prompt = template.render(CONVERSATION, response_format=as_format({"type": "object"}))
    assert prompt.split("<|start|>")[2:] == [
        "developer<|message|>Be brief.\n\nBe kind."
        '\n\n# Response Formats\n\n## answer\n\n{"type":"object"}<|end|>',
        "user<|message|>Hi<|end|>",
        "assistant<|channel|>analysis<|message|>Hm.\nOn it.<|end|>",
        f"assistant to=functions.weather<|channel|>commentary json<|message|>{PARIS}<|call|>",
        "functions.weather to=assistant<|channel|>commentary<|message|>sunny<|end|>",
        f"assistant to=functions.weather_alarm<|channel|>commentary json<|message|>{ALARM}<|call|>",
        "functions.weather_alarm to=assistant<|channel|>commentary<|message|>set<|end|>",
        "assistant",
    ]


@pytest.mark.parametrize(("default", "shown"), [(2, "2"), (None, "null"), ("a", "a")])
@pytest.mark.parametrize("choices", [{"enum": [2, None, "a"]}, {"oneOf": [{"type": "integer"}]}])
def test_harmony_shows_a_default_of_any_type(model, choices, default, shown):
    template = model.intake(TEMPLATES["gpt_oss"]).codec.chat
    tools = [tool("f", level=choices | {"default": default})]
    assert f"level={shown};" in template.render(CONVERSATION[:2], tools=tools)
    assert tools == [tool("f", level=choices | {"default": default})]


def test_harmony_bounds_the_work_of_its_template(model):
    template = model.intake(TEMPLATES["gpt_oss"]).codec.chat
    with pytest.raises(RequestError, match="3,000 tool calls"):
        template.render([{"role": "assistant", "tool_calls": calling(*BOTH) * 1500}])


def test_kimi_k2_sees_which_function_an_earlier_call_was_of(model):
    prompt = model.intake(TEMPLATES["kimi_k2"]).codec.chat.render(CONVERSATION)
    first, second = "functions.weather:0", "functions.weather_alarm:1"
    assert prompt.endswith(f"[{first}][{second}]{second}{first}")


def test_deepseek_is_offered_tools_in_its_own_markup(model):
    """Its templates leave the offer to the caller."""
    prompt = model.intake(TEMPLATES["deepseek_v31"]).codec.chat.render(CONVERSATION, tools=TOOLS)
    assert (
        "<tools>" in prompt
        and f"<｜tool▁call▁begin｜>weather<｜tool▁sep｜>{PARIS}<｜tool▁call▁end｜>" in prompt
    )
