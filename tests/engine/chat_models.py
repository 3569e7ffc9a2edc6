"""Tokenizers and chat templates with each family's markup, small enough to make in a test."""

import json

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers

EOS = "<|end|>"
SPECIAL = [EOS, "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"]
ORDINARY = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
"""As in Qwen3, these are single tokens that decoding never skips."""

_CORPUS = ['{"name": "weather", "arguments": {"city": "Paris", "days": 3}}', "Let me think, and say so.\n\n"]


def template(call, prefill=""):
    """`call` is how it writes `call.function`."""
    return (
        "{% if tools %}tools: {{ tools | tojson }}\n{% endif %}"
        "{% for message in messages %}{{ message.role }}: {{ message.content }}"
        "{% for call in message.tool_calls %}" + call + "{% endfor %}" + EOS + "{% endfor %}"
        "assistant: " + prefill
    )


NAME, ARGUMENTS = "{{ call.function.name }}", "{{ call.function.arguments | tojson }}"
QWEN_CALL = '<tool_call>\n{"name": "' + NAME + '", "arguments": ' + ARGUMENTS + "}\n</tool_call>"
QWEN_THINKING = "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
TEMPLATES = {
    "qwen3": template(QWEN_CALL, QWEN_THINKING),
    "llama3": template('{"name": "' + NAME + '", "parameters": ' + ARGUMENTS + "}"),
    "mistral": template("[TOOL_CALLS] [{{ call.function | tojson }}]"),
    "mistral_args": template("[TOOL_CALLS]" + NAME + "[ARGS]" + ARGUMENTS, "{# [THINK] [/THINK] #}"),
    "smollm2": "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}",
}


def write_tokenizer(folder, ordinary=ORDINARY):
    """A byte-level tokenizer, some of whose tokens straddle JSON's punctuation."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=300, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(_CORPUS, trainer)
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ordinary])
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": EOS}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return tokenizer


def tool(name, strict=None, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    function = {"name": name, "parameters": parameters | {"additionalProperties": False}}
    return {"type": "function", "function": function | ({"strict": True} if strict else {})}


WEATHER = tool("weather", city={"type": "string", "maxLength": 6}, days={"$ref": "#/$defs/days"})
WEATHER["function"]["parameters"]["$defs"] = {"days": {"type": "integer", "minimum": 1, "maximum": 9}}
ALARM = tool("weather_alarm", on={"type": "boolean"})
TOOLS = [WEATHER, ALARM]

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 5},
        "pets": {"type": "array", "items": {"enum": ["cat", "dög"]}, "maxItems": 2},
    },
    "required": ["name", "pets"],
    "additionalProperties": False,
}


def as_format(schema, **options):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema, **options}}
