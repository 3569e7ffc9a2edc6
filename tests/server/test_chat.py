"""Reasoning, tool calls and structured output over HTTP, from a model that follows a script."""

import itertools
import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
from tokenizers import Tokenizer

from fmha_serve import LLM, SamplingParams
from tests.engine.chat_models import PERSON, TOOLS, WEATHER, as_format
from tests.server.fuzz import MESSAGES, VALID_BODIES, fuzz
from tests.server.process import serving
from tests.server.replies import both_modes, call, comparable
from tests.server.scripted_model import SCRIPTS, write_scripted_model

SCHEMAS = {each["function"]["name"]: each["function"]["parameters"] for each in TOOLS}
NAMED = {"type": "function", "function": {"name": "weather"}}
PARIS, ALARM_ON = ("weather", '{"city": "Paris", "days": 30}'), ("weather_alarm", '{"on": true}')


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat") / "scripted"
    write_scripted_model(folder)
    return folder


@pytest.fixture(scope="module")
def first_draws():
    """What each server made of its very first request, which had no seed."""
    return []


@contextmanager
def started(folder, checkpoint, first_draws, *flags):
    with serving(folder, checkpoint, "--device", "cpu", *flags) as server:
        first_draws.append(chat(server, seed=None, ignore_eos=True, max_tokens=40)[0][0]["message"])
        yield server


@pytest.fixture(scope="module")
def server(checkpoint, first_draws):
    with started(checkpoint.parent, checkpoint, first_draws) as server:
        yield server


def chat(server, stream=False, script="", messages=MESSAGES, **fields):
    fields = {"seed": 0, "chat_template_kwargs": {"script": script}} | fields
    return call(
        server.client.chat.completions.create, stream, model="scripted", messages=messages, extra_body=fields
    )


def summary(choice):
    message = choice["message"]
    calls = [
        (each["function"]["name"], each["function"]["arguments"]) for each in message.get("tool_calls", [])
    ]
    return message.get("reasoning_content"), message.get("content"), calls, choice["finish_reason"]


@both_modes
@pytest.mark.parametrize(
    ("script", "fields", "expected"),
    [
        ("prose", {}, (None, "It is sunny.", [], "stop")),
        ("prose", {"max_tokens": 1}, (None, "It is ", [], "length")),
        ("prose", {"stop": "It"}, (None, "", [], "stop")),
        ("thought", {}, ("First this.", "Then that.", [], "stop")),
        ("thought", {"max_tokens": 2}, ("First", "", [], "length")),
        ("thought", {"stop": "his"}, ("First t", "", [], "stop")),
        ("calls", {}, ("Look it up.", "On it.", [PARIS, ALARM_ON], "tool_calls")),
        ("calls", {"max_tokens": 7}, ("Look it up.", "On it.", [("weather", '{"city": "Par')], "length")),
        ("calls", {"max_tokens": 10}, ("Look it up.", "On it.", [PARIS], "length")),
        ("calls", {"stop": "Par"}, ("Look it up.", "On it.", [("weather", '{"city": "')], "stop")),
        ("calls", {"stop": "</tool_call>"}, ("Look it up.", "On it.", [PARIS], "tool_calls")),
        (
            "calls",
            {"tool_choice": "none", "stop": "name"},
            ("Look it up.", 'On it.\n<tool_call>\n{"', [], "stop"),
        ),
    ],
)
def test_each_kind_of_output_ends_for_the_reason_given(server, stream, script, fields, expected):
    [choice], _ = chat(server, stream, script, tools=TOOLS, **fields)
    assert summary(choice) == expected


REQUESTS = [
    {"script": "thought", "logprobs": True},
    {"script": "calls", "tools": TOOLS},
    {"tools": TOOLS, "tool_choice": "required", "logprobs": True},
    {"response_format": as_format(PERSON), "max_tokens": 9},
    {"response_format": as_format({"type": "array", "items": PERSON, "minItems": 3}), "script": "thought"},
]


@pytest.mark.parametrize("fields", REQUESTS)
def test_a_stream_adds_up_to_the_plain_reply(server, fields):
    plain = chat(server, False, n=3, cache_salt=f"plain {list(fields)}", **fields)
    assert chat(server, True, n=3, cache_salt=f"streamed {list(fields)}", **fields) == comparable(plain)


def test_a_server_with_other_settings_gives_the_same_replies_and_draws_anew(
    server, checkpoint, first_draws, tmp_path
):
    flags = ["--tool_parser", "qwen3", "--reasoning_parser", "deepseek-r1", "--max_num_tokens", 64]
    flags += [
        "--set",
        "stream_interval=3",
        "--set",
        "speculative_config={decoding_type: NGram, max_draft_len: 3}",
    ]
    with started(tmp_path, checkpoint, first_draws, *flags) as other:
        tokens_per_step = []
        for fields, stream in itertools.product(REQUESTS, (False, True)):
            [expected], _ = chat(server, **fields)
            [choice], _ = chat(other, stream, **fields)
            tokens_per_step.append(choice["avg_decoded_tokens_per_iter"])
            assert choice | {"avg_decoded_tokens_per_iter": 1.0} == comparable(expected)
    assert max(tokens_per_step) > 1 and first_draws[0] != first_draws[1]


def test_a_call_streams_in_parts_that_the_client_puts_together(server):
    options = {"model": "scripted", "messages": MESSAGES, "extra_body": {"tools": TOOLS}}
    options["extra_body"]["chat_template_kwargs"] = {"script": "calls"}
    with server.client.chat.completions.stream(**options) as stream:
        parts = [event.arguments_delta for event in stream if event.type.endswith("arguments.delta")]
        calls = stream.get_final_completion().choices[0].message.tool_calls
    assert "".join(parts) == PARIS[1] + ALARM_ON[1]
    assert [(each.function.name, each.function.arguments) for each in calls] == [PARIS, ALARM_ON]
    assert len({each.id for each in calls}) == 2 and all(re.fullmatch(r"\w{9}", each.id) for each in calls)


@both_modes
@pytest.mark.parametrize(
    ("script", "fields", "most"),
    [
        ("prose", {"tool_choice": "required"}, 99),
        ("thought", {"tool_choice": NAMED}, 1),
        ("calls", {"parallel_tool_calls": False}, 1),
        ("calls", {"tools": [WEATHER | {"function": WEATHER["function"] | {"strict": True}}]}, 99),
    ],
)
def test_calls_are_enforced_against_the_models_wish(server, stream, script, fields, most):
    choices, _ = chat(server, stream, script, n=2, **{"tools": TOOLS} | fields)
    for reasoning, content, calls, finish_reason in map(summary, choices):
        assert finish_reason == "tool_calls" and 1 <= len(calls) <= most
        assert content is None or script == "calls"
        assert reasoning == "First this." or script != "thought"
        for name, arguments in calls:
            jsonschema.validate(json.loads(arguments), SCHEMAS[name])
            assert name == "weather" or fields.get("tool_choice") != NAMED


@both_modes
@pytest.mark.parametrize("script", ["prose", "thought"])
@pytest.mark.parametrize(
    ("response_format", "schema"),
    [
        (as_format(PERSON, strict=True), PERSON),
        ({"type": "json", "schema": PERSON}, PERSON),
        ({"type": "json_object"}, {"type": "object"}),
        (
            {"type": "regex", "regex": r"\[[1-9]\d\]"},
            {"type": "array", "items": {"minimum": 10, "maximum": 99}},
        ),
    ],
)
def test_a_format_is_enforced_against_the_models_wish(server, stream, script, response_format, schema):
    choices, _ = chat(server, stream, script, n=2, response_format=response_format)
    for reasoning, content, _, finish_reason in map(summary, choices):
        assert (reasoning, finish_reason) == ("First this." if script == "thought" else None, "stop")
        jsonschema.validate(json.loads(content), schema)


@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")  # the client, about its own objects
def test_the_clients_own_schemas_are_taken_and_its_objects_can_be_sent_back(server):
    class Pet(pydantic.BaseModel):
        kind: Literal["cat", "dog"]
        friend: "Pet | None"

    parse = server.client.chat.completions.parse
    options = {"model": "scripted", "messages": MESSAGES, "seed": 1}
    answer = parse(**options, response_format=Pet).choices[0].message
    tools = [openai.pydantic_function_tool(Pet)]
    called = parse(**options, tools=tools, tool_choice="required").choices[0].message
    assert isinstance(answer.parsed, Pet) and isinstance(called.tool_calls[0].function.parsed_arguments, Pet)
    result = {"role": "tool", "tool_call_id": called.tool_calls[0].id, "content": "Fed."}
    server.client.chat.completions.create(
        model="scripted", messages=[*MESSAGES, answer, *MESSAGES, called, result]
    )


def test_a_grammar_changes_no_other_request_in_its_batch(server):
    requests = [
        {"n": 2, "ignore_eos": True, "max_tokens": 30},
        {"n": 2, "response_format": as_format(PERSON)},
    ]
    alone = [chat(server, **fields)[0] for fields in requests]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda fields: chat(server, **fields)[0], requests * 2)) == alone * 2


@both_modes
def test_a_schema_that_fails_only_once_it_is_followed_is_the_requests_fault(server, stream):
    branches = [{"prefixItems": [{"const": number}], "type": "array"} for number in range(4200)]
    schema = {"type": "array", "minItems": 1, "items": {"anyOf": branches}}
    with pytest.raises(openai.APIError, match="Structured output failed") as caught:
        chat(server, stream, response_format=as_format(schema))
    assert caught.value.body["code"] == 400
    assert summary(chat(server, script="prose")[0][0])[1] == "It is sunny."


@both_modes
def test_a_thinking_budget_closes_the_reasoning(server, stream):
    [choice], _ = chat(server, stream, "thought", thinking_token_budget=0)
    assert summary(choice) == (None, "Then that.", [], "stop")


def test_each_field_that_shapes_the_prompt_takes_effect(server, checkpoint):
    tokenizer = Tokenizer.from_file(str(checkpoint / "tokenizer.json"))
    ending = "user: Hi<|end|>assistant: "
    for fields, prompt in [
        ({"tools": TOOLS}, f"tools: {json.dumps(TOOLS)}\n{ending}"),
        ({"tools": TOOLS, "tool_choice": "none"}, ending),
        ({"documents": [{"text": "a"}]}, f'[{{"text": "a"}}]{ending}'),
        ({"reasoning_effort": "none"}, f"{ending}<think>\n\n</think>\n\n"),
        ({"prompt_token_ids": tokenizer.encode("123").ids}, "123"),
    ]:
        assert chat(server, max_tokens=1, **fields)[1]["prompt_tokens"] == len(tokenizer.encode(prompt)), (
            fields
        )


@both_modes
def test_echo_puts_the_assistants_last_message_first(server, stream):
    for role, content in (("assistant", "Well. It is sunny."), ("user", "It is sunny.")):
        messages = [*MESSAGES, {"role": role, "content": "Well. "}]
        [choice], _ = chat(server, stream, "prose", messages, echo=True)
        assert choice["message"]["content"] == content


def test_echo_cannot_stand_in_front_of_a_format(server):
    messages = [*MESSAGES, {"role": "assistant", "content": "Well. "}]
    body = {"messages": messages, "echo": True, "response_format": {"type": "json_object"}}
    reply = server.http.post("/v1/chat/completions", json=body)
    assert (reply.status_code, reply.json()["param"]) == (400, "echo")


def test_a_refusal_beside_content_reaches_the_prompt(server):
    def prompt_tokens(**said):
        body = {"messages": [*MESSAGES, {"role": "assistant", **said}, *MESSAGES], "max_tokens": 1}
        return server.http.post("/v1/chat/completions", json=body).json()["usage"]["prompt_tokens"]

    assert prompt_tokens(content="Well.", refusal="No.") == prompt_tokens(content="Well.\nNo.")


def test_the_model_can_be_retrieved_by_its_names(server, checkpoint):
    for name in (server.model, str(checkpoint)):
        assert server.client.models.retrieve(name) == server.client.models.list().data[0]
    with pytest.raises(openai.NotFoundError, match="not 'another/model'"):
        server.client.models.retrieve("another/model")


def test_llm_enforces_a_format_as_the_server_does(server, checkpoint):
    llm = LLM(checkpoint, device="cpu", max_batch_size=2, max_num_tokens=64)
    schema = {"type": "array", "items": PERSON, "minItems": 3, "maxItems": 3}
    params = SamplingParams(seed=0, response_format=as_format(schema))
    text = llm.chat(MESSAGES, params, chat_template_kwargs={"script": "thought"}).outputs[0].text
    [choice], _ = chat(server, script="thought", response_format=as_format(schema))
    thought, _, answer = text.partition("</think>")
    assert thought == "".join(SCRIPTS["thought"][1:4]) and answer.strip() == choice["message"]["content"]
    jsonschema.validate(json.loads(llm.generate("@prose", params).outputs[0].text), schema)


def test_schemathesis_finds_no_server_error(server):
    statuses = fuzz(server, num_examples=25)
    assert all(statuses[path, 200] and statuses[path, 400] for path in VALID_BODIES)
