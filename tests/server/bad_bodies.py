"""Requests that must be refused: the path, the body, the status, and words that the message holds."""

import json

from fmha_serve.server.guards import MAX_BODY_BYTES

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"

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
    (COMPLETIONS, '{"prompt": "a", "echo": true}', 400, "echo is not"),
    (COMPLETIONS, f'{{"prompt": "{"a" * MAX_BODY_BYTES}"}}', 413, "16 MiB"),
    (CHAT, '{"messages": []}', 400, "messages"),
    (CHAT, '{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}', 400, "text parts"),
    (CHAT, '{MESSAGES, "tools": [{"type": "function"}]}', 400, "tools is not"),
    (CHAT, '{MESSAGES, "response_format": {"type": "json_object"}}', 400, "response_format is not"),
    (CHAT, '{MESSAGES, "top_logprobs": 2}', 400, "needs logprobs"),
    (CHAT, '{MESSAGES, "max_tokens": 2, "max_completion_tokens": 3}', 400, "differ"),
    (CHAT, '{MESSAGES, "chat_template": "{{ 1 }}"}', 400, "chat_template is not"),
    (CHAT, '{MESSAGES, "chat_template_kwargs": {"chat_template": "{{ 1 }}"}}', 400, "cannot set"),
    ("/v1/embeddings", "{}", 404, "Not Found"),
    ("/health", "{}", 405, "Not Allowed"),
]
