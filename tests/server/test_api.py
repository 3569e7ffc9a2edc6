"""The HTTP API, on one server: a tiny random model behind the real tokenizer."""

import random
import re
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
import transformers

import fmha_serve
from tests.server.bad_bodies import BAD_BODIES, CHAT, COMPLETIONS
from tests.server.process import TINY_CONFIG, serving
from tests.server.replies import both_modes, call, comparable

pytestmark = pytest.mark.real_model

KEY = "key-7f3a-marker"
PROMPT = "Once upon a time"
MESSAGES = [{"role": "user", "content": "Hello there"}]


@pytest.fixture(scope="module")
def tokenizer(real_model):
    return transformers.AutoTokenizer.from_pretrained(real_model)


@pytest.fixture(scope="module")
def reference(tokenizer):
    torch.manual_seed(0)
    differences = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**TINY_CONFIG | differences, initializer_range=0.3)
    ).eval()


@pytest.fixture(scope="module")
def server(tmp_path_factory, tokenizer, reference):
    folder = tmp_path_factory.mktemp("api")
    reference.save_pretrained(folder / "tiny")
    tokenizer.save_pretrained(folder / "tiny")
    with serving(folder, folder / "tiny", "--device", "cpu", "--log_level", "debug", api_key=KEY) as server:
        yield server


def complete(server, stream=False, prompt=PROMPT, **fields):
    return call(server.client.completions.create, stream, model="tiny", prompt=prompt, extra_body=fields)


def chat(server, stream=False, messages=MESSAGES, **fields):
    create = server.client.chat.completions.create
    return call(create, stream, model="tiny", messages=messages, extra_body={"max_tokens": 12} | fields)


def tokens_of(server, **fields):
    return [choice["token_ids"] for choice in complete(server, **fields)[0]]


def test_it_describes_itself(server):
    assert server.http.base_url.host == "127.0.0.1"
    assert server.model == "tiny"
    assert server.http.get("/version").json() == {"version": fmha_serve.__version__}
    assert "Attention routes of tiny" in server.log


def test_the_routes_count_their_calls(server):
    before = server.routes()
    complete(server, max_tokens=4)
    assert {route["phase"] for route in before} == {"prefill", "decode"}
    for old, new in zip(before, server.routes(), strict=True):
        assert new["library"] == "sdpa" and new["calls"] > old["calls"]


@pytest.mark.parametrize(
    ("ask", "fields"),
    [
        (complete, {"prompt": [PROMPT, "Another"], "n": 2, "logprobs": 2}),
        (complete, {"prompt": [[5, 6, 7], [8]], "n": 2, "logprobs": 1, "echo": True}),
        (complete, {"response_format": {"type": "json_object"}, "n": 2}),
        (complete, {"stop": ["e", "ing"], "n": 3}),
        (chat, {"n": 2, "logprobs": True, "top_logprobs": 2}),
        (chat, {"stop": "e", "include_stop_str_in_output": True}),
    ],
)
def test_a_stream_adds_up_to_the_plain_reply(server, ask, fields):
    plain = ask(server, False, seed=1, cache_salt=f"plain {fields}", **fields)
    assert ask(server, True, seed=1, cache_salt=f"streamed {fields}", **fields) == comparable(plain)


def test_a_stream_ends_with_done(server):
    response = server.http.post(COMPLETIONS, json={"prompt": PROMPT, "stream": True, "max_tokens": 2})
    assert response.headers["content-type"].startswith("text/event-stream")
    assert re.fullmatch(
        r"(data: \{.*\}\n\n){1,2}data: \[DONE\]\n\n", response.text
    )  # Tokens may share an event.


@both_modes
def test_text_is_the_one_shot_decode_even_of_broken_characters(server, tokenizer, stream):
    halves = [token for token in range(17, 260) if "\ufffd" in tokenizer.decode([token])]
    choices, _ = complete(server, stream, n=4, seed=2, logit_bias=dict.fromkeys(halves, 9), max_tokens=30)
    for choice in choices:
        assert choice["text"] == tokenizer.decode(choice["token_ids"], skip_special_tokens=True)
        assert set(choice["token_ids"]) & set(halves)


@both_modes
def test_a_token_after_a_broken_character_has_its_own_offset(server, tokenizer, stream):
    half, [cat] = tokenizer.encode("龘")[0], tokenizer.encode(" cat")
    fields = {"logit_bias": {half: 100, cat: 100}, "frequency_penalty": 2, "seed": 0}
    [choice], _ = complete(server, stream, [half, cat], echo=True, logprobs=0, **fields)
    text, logprobs = choice["text"], choice["logprobs"]
    offsets = [
        at for token, at in zip(logprobs["tokens"], logprobs["text_offset"], strict=True) if token == " cat"
    ]
    assert text.count("\ufffd cat") > 1 and offsets == [found.start() for found in re.finditer(" cat", text)]


@both_modes
def test_stops_agree_with_substring_matching(server, tokenizer, stream):
    [free], _ = complete(server, seed=3, max_tokens=20)
    prefixes = [tokenizer.decode(free["token_ids"][:count]) for count in range(21)]
    rng = random.Random(0)
    for _ in range(6):
        starts = rng.sample(range(len(free["text"]) - 3), 2)
        stops = [free["text"][start : start + rng.randint(3, 14)] for start in starts]
        count = next(count for count, text in enumerate(prefixes) if any(stop in text for stop in stops))
        end = min(prefixes[count].find(stop) for stop in stops if stop in prefixes[count])

        [choice], usage = complete(server, stream, seed=3, max_tokens=20, stop=stops)
        assert (choice["text"], choice["finish_reason"]) == (free["text"][:end], "stop")
        assert choice["stop_reason"] in stops and free["text"].startswith(choice["stop_reason"], end)
        assert usage["completion_tokens"] == count

    near_misses = [free["text"][5:20] + "\0", free["text"][-6:] + "\0"]
    assert complete(server, stream, seed=3, max_tokens=20, stop=near_misses)[0] == [free]


@both_modes
def test_each_way_of_ending_is_named(server, tokenizer, stream):
    eos, [cat] = tokenizer.eos_token_id, tokenizer.encode(" cat")
    endings = [
        (eos, {}, ("", "stop", None)),
        (eos, {"ignore_eos": True}, ("", "length", None)),
        (eos, {"ignore_eos": True, "skip_special_tokens": False}, (tokenizer.eos_token * 3, "length", None)),
        (cat, {"stop_token_ids": [cat]}, ("", "stop", cat)),
        (cat, {"stop_token_ids": [cat], "include_stop_str_in_output": True}, (" cat", "stop", cat)),
        (cat, {"stop": "t c", "include_stop_str_in_output": True}, (" cat c", "stop", "t c")),
        (cat, {"stop": "ca", "min_tokens": 3}, (" cat cat ", "stop", "ca")),
    ]
    for token, fields, expected in endings:
        [choice], _ = complete(server, stream, max_tokens=3, logit_bias={token: 100}, **fields)
        assert (choice["text"], choice["finish_reason"], choice.get("stop_reason")) == expected, fields


@both_modes
@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"echo": True},
        {"echo": True, "max_tokens": 0},
        {"response_format": {"type": "regex", "regex": "[a-z]{999}"}},
    ],
)
def test_logprobs_describe_their_own_tokens(server, tokenizer, reference, stream, fields):
    # Longer than a page, so that a second run would find it in the prefix cache.
    text = "Once upon a time, " * 9
    [choice], usage = complete(server, stream, text, **{"seed": 4, "logprobs": 3, "max_tokens": 8} | fields)
    prompt, logprobs = tokenizer.encode(text), choice["logprobs"]
    tokens = prompt + choice["token_ids"]
    assert usage["completion_tokens"] == len(choice["token_ids"]) == fields.get("max_tokens", 8)
    shown = tokens if "echo" in fields else choice["token_ids"]
    assert choice["text"] == tokenizer.decode(shown) and choice["finish_reason"] == "length"
    assert logprobs["tokens"] == [tokenizer.decode([token]) for token in shown]
    assert logprobs["text_offset"] == [len(tokenizer.decode(shown[:count])) for count in range(len(shown))]

    own, tops = logprobs["token_logprobs"], logprobs["top_logprobs"]
    if "echo" in fields:
        assert own.pop(0) is None and tops.pop(0) is None
    expected = reference(torch.tensor([tokens])).logits[0, -len(own) - 1 : -1].log_softmax(-1)
    assert own == pytest.approx(expected[range(len(own)), tokens[-len(own) :]].tolist(), abs=1e-4)
    for top, row in zip(tops, expected, strict=True):
        assert list(top.values())[:3] == pytest.approx(row.topk(3).values.tolist(), abs=1e-4)


@both_modes
def test_chat_logprobs_describe_their_own_tokens(server, tokenizer, reference, stream):
    prompt = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    [tokens] = tokens_of(server, prompt=prompt, seed=4, max_tokens=12)
    [choice], _ = chat(server, stream, seed=4, logprobs=True, top_logprobs=2)
    expected = reference(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    for entry, token, row in zip(choice["logprobs"]["content"], tokens, expected, strict=True):
        for each, token_id in zip(
            [entry, *entry["top_logprobs"]], [token, *row.topk(2).indices], strict=True
        ):
            assert bytes(each["bytes"]).decode(errors="replace") == tokenizer.decode([token_id])
            assert each["logprob"] == pytest.approx(row[token_id].item(), abs=1e-4)


@both_modes
def test_echo_repeats_each_prompt_as_the_model_saw_it(server, tokenizer, stream):
    prompts = ["One 龘<|im_end|>", "Two"]
    plain, _ = complete(server, prompt=prompts, n=2, seed=1, max_tokens=2)
    for given, fields, texts in [
        (prompts, {}, prompts),
        (tokenizer(prompts)["input_ids"], {}, ["One 龘", "Two"]),
        (tokenizer(prompts)["input_ids"], {"skip_special_tokens": False}, prompts),
    ]:
        echoed, _ = complete(server, stream, given, n=2, seed=1, max_tokens=2, echo=True, **fields)
        assert echoed == [each | {"text": texts[each["index"] // 2] + each["text"]} for each in plain]


@pytest.mark.parametrize("repeats", [3, 50_000])
def test_truncation_keeps_the_end_of_the_prompt(server, tokenizer, repeats):
    ending = tokenizer.encode("word " * 3 + PROMPT)[-5:]
    fields = {"seed": 1, "echo": True, "max_tokens": 3}
    truncated = complete(server, prompt="word " * repeats + PROMPT, truncate_prompt_tokens=5, **fields)
    assert truncated == complete(server, prompt=ending, **fields)


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0.3},
        {"top_k": 3},
        {"top_p": 0.2},
        {"min_p": 0.5},
        {"repetition_penalty": 50},
        {"presence_penalty": 2},
        {"frequency_penalty": 2},
    ],
)
def test_each_sampling_field_takes_effect(server, fields):
    # Among a few likely tokens, so that there are repeats to penalise.
    common = {"seed": 8, "max_tokens": 30, "logit_bias": dict.fromkeys(range(500, 508), 15)}
    assert tokens_of(server, **common, **fields) != tokens_of(server, **common)


def test_detokenize_false_gives_the_tokens_alone(server):
    [choice], _ = complete(server, seed=1, detokenize=False)
    assert choice["text"] == "" and [choice["token_ids"]] == tokens_of(server, seed=1)


def test_continuous_usage_counts_up_in_each_chunk(server):
    stream = server.client.completions.create(
        model="tiny",
        prompt=[5, 6],
        stream=True,
        extra_body={"stream_options": {"continuous_usage_stats": True}},
    )
    count = 0
    for chunk in stream:
        count += len(chunk.choices[0].token_ids)
        assert (chunk.usage.prompt_tokens, chunk.usage.completion_tokens) == (2, count)
    assert chunk.choices[0].avg_decoded_tokens_per_iter == 1


def test_logprob_bytes_spell_a_character_that_spans_tokens(server, tokenizer):
    pieces = tokenizer.encode("龘")
    replies = [chat(server, max_tokens=1, logprobs=True, logit_bias={token: 100}) for token in pieces]
    entries = [choices[0]["logprobs"]["content"][0] for choices, _ in replies]
    assert len(entries) > 1 and b"".join(bytes(entry["bytes"]) for entry in entries).decode() == "龘"


@both_modes
def test_usage_counts_each_prompt_once_and_every_choice(server, stream):
    choices, usage = complete(server, stream, prompt=[[5, 6, 7], [8, 9]], n=3, seed=5, stop="a", max_tokens=6)
    generated = sum(len(choice["token_ids"]) for choice in choices)
    assert [choice["index"] for choice in choices] == list(range(6))
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (5, generated)
    assert usage["total_tokens"] == 5 + generated
    alone = tokens_of(server, prompt=[8, 9], n=3, seed=5, stop="a", max_tokens=6)
    assert [choice["token_ids"] for choice in choices[3:]] == alone


@pytest.mark.parametrize(
    ("ask", "fields"),
    [(complete, {"prompt": "word " * 80}), (chat, {"messages": [{"role": "user", "content": "word " * 80}]})],
)
def test_cached_tokens_are_counted_and_never_cross_salts(server, ask, fields):
    usages = [ask(server, max_tokens=1, cache_salt=salt, **fields)[1] for salt in ("a", "a", "b")]
    first, again, other = (usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    assert first == other == 0 and again >= 64


def test_a_seed_repeats_whatever_shares_the_batch(server):
    alone = tokens_of(server, seed=0, n=2)
    with ThreadPoolExecutor(4) as pool:
        seeded, other, unseeded, again = pool.map(
            lambda seed: tokens_of(server, seed=seed, n=2), [0, 1, None, None]
        )
    assert seeded == alone
    assert len({tuple(tokens) for tokens in seeded + other + unseeded + again}) == 8


def test_equivalent_conversations_give_the_templates_prompt(server, tokenizer):
    plain = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "One\nTwo"}]
    parts = [{"type": "text", "text": "One"}, {"type": "text", "text": "Two"}]
    respelled = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts}]
    prompt = tokenizer.apply_chat_template(plain, add_generation_prompt=True)["input_ids"]
    [expected], _ = complete(server, prompt=prompt, temperature=0, max_tokens=12)
    for messages in (plain, respelled):
        [choice], usage = chat(server, messages=messages, temperature=0)
        assert choice["message"] == {"role": "assistant", "content": expected["text"]}
        assert usage["prompt_tokens"] == len(prompt)


def test_values_that_ask_for_nothing_are_accepted(server):
    inert = {"tools": [], "tool_choice": "none", "response_format": {"type": "text"}, "top_p": None}
    inert["stream_options"] = {"continuous_usage_stats": False, "include_obfuscation": False}
    inert |= {"best_of": 1, "echo": False, "no_stop_trim": False, "separate_reasoning": True, "user": "a"}
    inert |= {"functions": [], "function_call": "none", "verbosity": "medium"}
    inert |= {"prompt_cache_retention": "in_memory", "prompt_cache_options": {"mode": "implicit"}}
    assert chat(server, seed=6, **inert)[0] == chat(server, seed=6)[0]
    assert chat(server, max_tokens=None, max_completion_tokens=3)[1]["completion_tokens"] == 3


@both_modes
@pytest.mark.parametrize(("words", "count"), [(300, "301 tokens"), (100_000, "500000 characters")])
def test_a_prompt_that_is_too_long_is_refused_before_a_stream_opens(server, stream, words, count):
    with pytest.raises(openai.BadRequestError, match=rf"has {count}.* 256 tokens.*Shorten"):
        server.client.completions.create(model="tiny", prompt="word " * words, stream=stream)


def post_text(server, path, text):
    body = text.replace("MESSAGES", '"messages": [{"role": "user", "content": "a"}]')
    return server.http.post(path, content=body, headers={"Content-Type": "application/json"})


def test_bad_input_gets_one_clear_error_and_harms_no_other_request(server):
    [expected] = tokens_of(server, seed=7, max_tokens=100)
    with server.client.completions.create(
        model="tiny", prompt=PROMPT, seed=7, max_tokens=100, stream=True
    ) as bystander:
        for path, text, status, words in BAD_BODIES:
            response = post_text(server, path, text)
            body = response.json()
            assert response.status_code == status and words in body["message"], (text[:80], body)
            assert body == {"object": "error", **body["error"], "error": body["error"]}
            assert body["code"] == status
        assert [token for chunk in bystander for token in chunk.choices[0].token_ids] == expected
    assert server.http.get("/health").status_code == 200


def test_no_value_of_any_field_is_a_server_error(server):
    schemas = server.http.get("/openapi.json").json()["components"]["schemas"]
    values = ["-1", "1e999", "9" * 30, "true", r'"\ud800"', r'["\ud800"]', "[[]]", r'{"\ud800": {}}']
    for path, schema, required in [
        (COMPLETIONS, "CompletionRequest", '"prompt": "a"'),
        (CHAT, "ChatRequest", "MESSAGES"),
    ]:
        for name in [*schemas[schema]["properties"], r"\ud800"]:
            for value in values:
                response = post_text(server, path, f'{{{required}, "max_tokens": 1, "{name}": {value}}}')
                assert response.status_code in (200, 400, 404), (name, value, response.text)
    assert "Traceback" not in server.log


def test_the_log_holds_no_key_and_no_prompt(server):
    complete(server, prompt="a private matter")
    server.http.post(COMPLETIONS, params={"key": KEY}, json={"prompt": "a private matter " * 200})
    assert KEY not in server.log and "private" not in server.log
