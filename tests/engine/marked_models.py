"""Tokenizers and templates for the formats of special tokens: harmony, and sections of calls."""

# ruff: noqa: RUF001

from tests.engine.chat_models import write_tokenizer

RETURN = "<|return|>"
M3 = "]<]minimax[>["
SPECIAL = [
    *(f"<|{name}|>" for name in ["start", "channel", "message", "constrain", "return", "call"]),
    *(f"<|{name}|>" for name in ["open", "close", "sep"]),
    *(f"<|tool_{name}|>" for name in ["calls_section_begin", "calls_section_end", "call_begin", "call_end"]),
    "<|tool_call_argument_begin|>",
    *(f"<｜tool▁{name}｜>" for name in ["calls▁begin", "calls▁end", "call▁begin", "call▁end", "sep"]),
    M3,
]

# It has the published template's limits: one message of instructions, one call in a message, and text added
# to descriptions and defaults.
HARMONY_TEMPLATE = (
    "<|start|>system<|message|>Reasoning: {{ reasoning_effort | default('medium') }}<|end|>"
    "{% if messages[0].role in ['system', 'developer'] %}"
    "<|start|>developer<|message|>{{ messages[0].content }}<|end|>{% endif %}"
    "{% for tool in tools or [] %}{{ '// ' + tool.function.description }}{{ tool.function.name }}"
    "{% for name, spec in tool.function.get('parameters', {}).get('properties', {}).items() %}"
    "{% if 'default' in spec and (spec.enum or spec.oneOf) %}{{ name + '=' + spec.default }};{% endif %}"
    "{% endfor %}{% endfor %}"
    "{% set last = namespace(name='') %}{% for message in messages %}"
    "{% if 'tool_calls' in message %}{% set last.name = message.tool_calls[0].function.name %}"
    "{% if message.content and message.thinking %}{{ raise_exception('both') }}{% endif %}"
    "{% if message.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ message.thinking }}<|end|>"
    "{% endif %}<|start|>assistant to=functions.{{ last.name }}<|channel|>commentary json<|message|>"
    "{{ message.tool_calls[0].function.arguments | tojson }}<|call|>"
    "{% elif message.role == 'tool' %}"
    "<|start|>functions.{{ last.name }} to=assistant<|channel|>commentary<|message|>"
    "{{ message.content }}<|end|>"
    "{% elif message.role == 'assistant' %}"
    "<|start|>assistant<|channel|>final<|message|>{{ message.content }}<|end|>"
    "{% elif message.role == 'user' %}<|start|>user<|message|>{{ message.content }}<|end|>{% endif %}"
    "{% endfor %}<|start|>assistant{% if script %}@{{ script }}{% endif %}"
)

_TURNS = "{% for message in messages %}{{ message.content }}{% endfor %}"
_WITH_TOOLS = (
    "{{ tools }}{% for message in messages %}{{ message.tool_call_id }}"
    "{% for call in message.tool_calls %}[{{ call.id }}]{% endfor %}{% endfor %}"
)
TEMPLATES = {
    "gpt_oss": HARMONY_TEMPLATE,
    "deepseek_v3": _TURNS + "{# <｜tool▁calls▁begin｜> ```json </think> #}",
    "deepseek_v31": _TURNS + "{# <｜tool▁calls▁begin｜> </think> #}",
    "kimi_k2": _WITH_TOOLS + "{# <|tool_calls_section_begin|> </think> #}",
    "kimi_k3": _WITH_TOOLS + "<|open|>{{ 'response' if thinking is false else 'think' }}<|sep|>",
    "minimax_m3": _WITH_TOOLS + "{# " + M3 + "<tool_call> </mm:think> #}",
}


def write_marked_tokenizer(folder):
    tokenizer = write_tokenizer(folder, ["<think>", "</think>", "<mm:think>", "</mm:think>", "<tool_call>"])
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizer
