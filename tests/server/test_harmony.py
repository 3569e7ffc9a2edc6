"""gpt-oss's chat format over HTTP, from a model that follows a script."""

import json

import jsonschema
import openai
import pytest
from tokenizers import AddedToken

from tests.engine.chat_models import PERSON, TOOLS, as_format
from tests.engine.marked_models import HARMONY_TEMPLATE, RETURN, write_marked_tokenizer
from tests.server.process import serving
from tests.server.replies import both_modes
from tests.server.scripted_model import save_follower
from tests.server.test_chat import NAMED, SCHEMAS, chat, summary

# A token has one successor, so each marker is the special token in one place, and is spelled elsewhere.
SCRIPTS = [
    [
        *("@answer", "<|channel|>", "analysis", "<|message|>", "Easy.", "<|end|>", "<|start|>"),
        *("assistant<|chan", "nel|>final<|message|>It is ", "sunny."),
    ],
    [
        *("@call", "<|channel|>analysis<|message|>Look it up.<|e", "nd|><|start|>assistant<|channel|>comm"),
        *("entary to=functions.weather ", "<|constrain|>", 'json<|message|>{"city": ', '"Paris"}'),
        *("<|call|>", "A result that the model makes up."),
    ],
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """As in the first gpt-oss checkpoints, <|call|> is not among its end-of-sequence tokens."""
    folder = tmp_path_factory.mktemp("harmony") / "scripted"
    tokenizer = write_marked_tokenizer(folder)
    pieces = [piece for script in SCRIPTS for piece in script if tokenizer.token_to_id(piece) is None]
    tokenizer.add_tokens([AddedToken(piece, normalized=False) for piece in pieces])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(HARMONY_TEMPLATE)
    save_follower(folder, tokenizer, SCRIPTS, RETURN)
    with serving(folder.parent, folder, "--device", "cpu") as server:
        yield server


@both_modes
@pytest.mark.parametrize(
    ("script", "fields", "expected"),
    [
        ("answer", {}, ("Easy.", "It is sunny.", [], "stop")),
        ("answer", {"tools": TOOLS, "reasoning_effort": "high"}, ("Easy.", "It is sunny.", [], "stop")),
        ("answer", {"max_tokens": 6}, ("Easy.", "", [], "length")),
        ("call", {"tools": TOOLS}, ("Look it up.", None, [("weather", '{"city": "Paris"}')], "tool_calls")),
        (
            "call",
            {"tools": TOOLS, "stop": "Paris"},
            ("Look it up.", None, [("weather", '{"city": "')], "stop"),
        ),
        ("call", {"tools": TOOLS, "tool_choice": "none"}, ("Look it up.", '{"city": "Paris"}', [], "stop")),
    ],
)
def test_channels_go_to_their_fields(server, stream, script, fields, expected):
    [choice], _ = chat(server, stream, script, **fields)
    assert summary(choice) == expected
    assert choice.get("stop_reason") == fields.get("stop")


@both_modes
@pytest.mark.parametrize("tool_choice", ["required", NAMED])
def test_a_call_is_enforced_after_the_reasoning(server, stream, tool_choice):
    [choice], _ = chat(server, stream, "answer", tools=TOOLS, tool_choice=tool_choice)
    reasoning, content, [(name, arguments)], finish_reason = summary(choice)
    assert (reasoning, content, finish_reason) == ("Easy.", None, "tool_calls")
    assert tool_choice == "required" or name == "weather"
    jsonschema.validate(json.loads(arguments), SCHEMAS[name])

    result = {"role": "tool", "tool_call_id": choice["message"]["tool_calls"][0]["id"], "content": "sunny"}
    messages = [{"role": "user", "content": "Hi"}, choice["message"], result]
    assert summary(chat(server, stream, "answer", messages, tools=TOOLS)[0][0])[1] == "It is sunny."


@both_modes
def test_a_format_applies_to_the_final_channel(server, stream):
    [choice], _ = chat(server, stream, "answer", response_format=as_format(PERSON))
    assert choice["message"]["reasoning_content"] == "Easy."
    jsonschema.validate(json.loads(choice["message"]["content"]), PERSON)


def test_reasoning_effort_reaches_the_prompt_or_is_refused(server):
    low, medium = (chat(server, script="answer", reasoning_effort=each)[1] for each in ("low", "medium"))
    assert low["prompt_tokens"] < medium["prompt_tokens"]
    with pytest.raises(openai.BadRequestError, match="low or medium or high, not minimal"):
        chat(server, reasoning_effort="minimal")
