"""Requests that must be refused: the path, the body, the status, and words that the message holds."""

import json

from fmha_serve.server.guards import MAX_BODY_BYTES

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
TOOL = '{"function": {"name": "f"}}'


def formatted(schema):
    return f'"response_format": {json.dumps({"type": "json", "schema": schema})}'


# In a body, MESSAGES stands for a valid conversation.
BAD_BODIES = [
    (COMPLETIONS, '{"prompt": "a"', 400, "not valid JSON"),
    (COMPLETIONS, "[]", 400, "JSON object"),
    (COMPLETIONS, "[" * 100_000, 400, "parsing the body"),
    (COMPLETIONS, "{}", 400, "prompt: Field required"),
    (COMPLETIONS, '{"prompt": ""}', 400, "empty"),
    (COMPLETIONS, '{"prompt": []}', 400, "1 to 1024"),
    (COMPLETIONS, '{"prompt": ["a", 1]}', 400, "a string, a list of token ids"),
    (COMPLETIONS, '{"prompt": [[1], [99999999999999999999]]}', 400, "token id"),
    (COMPLETIONS, '{"prompt": [-1]}', 400, "token id"),
    (COMPLETIONS, r'{"prompt": "\ud800"}', 400, "surrogate"),
    (COMPLETIONS, r'{"prompt": "a", "cache_salt": "\ud800"}', 400, "cache_salt"),
    (COMPLETIONS, '{"prompt": "a", "model": "other"}', 404, "has the model 'tiny'"),
    (COMPLETIONS, '{"prompt": "a", "temperature": NaN}', 400, "temperature"),
    (COMPLETIONS, '{"prompt": "a", "max_tokens": "3"}', 400, "max_tokens"),
    (COMPLETIONS, '{"prompt": "a", "max_tokens": 0}', 400, "max_tokens"),
    (COMPLETIONS, '{"prompt": "a", "n": 5000000}', 400, "n must be"),
    (COMPLETIONS, f'{{"prompt": {[[1]] * 9}, "n": 128}}', 400, "1 to 1024"),
    (COMPLETIONS, '{"prompt": "a", "stop": [""]}', 400, "stop"),
    (COMPLETIONS, '{"prompt": "a", "logit_bias": {"60000": 1}}', 400, "logit_bias"),
    (COMPLETIONS, f'{{"prompt": {[[1]] * 1025}}}', 400, "up to 1024"),
    (CHAT, f'{{MESSAGES, "logit_bias": {json.dumps(dict.fromkeys(range(1025)))}}}', 400, "at most 1024"),
    (COMPLETIONS, '{"prompt": "a", "suffix": "b"}', 400, "suffix is not"),
    (COMPLETIONS, '{"suffix": "b", "prompt": "a"}', 400, "suffix is not"),
    (CHAT, '{"messages": [{"id": "a", "role": "user", "content": "a"}]}', 400, "messages.0.id is not"),
    (CHAT, '{"prompt_cache_retention": "24h", MESSAGES}', 400, "prompt_cache_retention is not"),
    (COMPLETIONS, '{"prompt": "a", "best_of": 2}', 400, "best_of must equal n"),
    (COMPLETIONS, '{"prompt": "a", "use_beam_search": true}', 400, "use_beam_search is not"),
    (COMPLETIONS, '{"prompt": "a", "detokenize": false, "stop": "a"}', 400, "stop needs text"),
    (COMPLETIONS, '{"prompt": "a", "truncate_prompt_tokens": 0}', 400, "truncate_prompt_tokens"),
    (COMPLETIONS, f'{{"prompt": {[[1] * 200] * 8}, "n": 128, "echo": true, "logprobs": 20}}', 400, "Split"),
    (COMPLETIONS, f'{{"prompt": "{"a" * MAX_BODY_BYTES}"}}', 413, "16 MiB"),
    (CHAT, '{"messages": []}', 400, "messages"),
    (CHAT, '{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}', 400, "text parts"),
    (
        CHAT,
        '{"messages": [{"role": "user", "content": [{"type": "text", "text": "", "a": 1}]}]}',
        400,
        "only",
    ),
    (CHAT, '{"messages": [{"role": "user"}]}', 400, "needs content"),
    (CHAT, '{"messages": [{"role": "user", "content": "a", "reasoning": "b"}]}', 400, "Only an assistant"),
    (CHAT, json.dumps({"messages": [{"role": "user", "content": [{}] * 9000}] * 2}), 400, "at most 16384"),
    (CHAT, '{MESSAGES, "tools": [{"type": "function"}]}', 400, "function: Field required"),
    (CHAT, '{MESSAGES, "tools": [{"function": {"name": "a b"}}]}', 400, "function.name"),
    (CHAT, f'{{MESSAGES, "tools": [{TOOL}, {TOOL}]}}', 400, "two functions"),
    (CHAT, f'{{MESSAGES, "tools": [{", ".join([TOOL] * 513)}]}}', 400, "at most 512"),
    (CHAT, '{MESSAGES, "tool_choice": "required"}', 400, "there is no tool"),
    (CHAT, '{MESSAGES, "tool_choice": "any"}', 400, "none, auto, required"),
    (CHAT, f'{{MESSAGES, "tool_choice": {TOOL}}}', 400, "not in tools"),
    (CHAT, f'{{MESSAGES, "tools": [{TOOL}], "tool_choice": "required", {formatted({})}}}', 400, "Leave one"),
    (CHAT, '{MESSAGES, "response_format": {"type": "json_schema"}}', 400, "go together"),
    (CHAT, '{MESSAGES, "response_format": {"type": "ebnf"}}', 400, "response_format.type"),
    (CHAT, f"{{MESSAGES, {formatted({'not': {'type': 'null'}})}}}", 400, "cannot be enforced"),
    (CHAT, f"{{MESSAGES, {formatted({'const': json.loads('[' * 400 + ']' * 400)})}}}", 400, "nests over"),
    (CHAT, f"{{MESSAGES, {formatted({'enum': [0] * 10**6})}}}", 400, "too large"),
    (CHAT, f'{{MESSAGES, "n": 128, {formatted({"const": "a" * 10**5})}}}', 400, "Ask for fewer"),
    (CHAT, '{MESSAGES, "documents": [{"text": "a"}]}', 400, "takes no documents"),
    (CHAT, '{MESSAGES, "reasoning_effort": "high"}', 400, "cannot take effect"),
    (CHAT, '{MESSAGES, "thinking_token_budget": 5}', 400, "a model that reasons"),
    (CHAT, '{MESSAGES, "prompt_token_ids": [-1]}', 400, "token id"),
    (CHAT, '{MESSAGES, "top_logprobs": 2}', 400, "needs logprobs"),
    (CHAT, '{MESSAGES, "max_tokens": 2, "max_completion_tokens": 3}', 400, "differ"),
    (CHAT, '{MESSAGES, "chat_template": "{{ 1 }}"}', 400, "chat_template is not"),
    (CHAT, '{MESSAGES, "chat_template_kwargs": {"chat_template": "{{ 1 }}"}}', 400, "cannot set"),
    ("/v1/embeddings", "{}", 404, "Not Found"),
    ("/health", "{}", 405, "Not Allowed"),
]
