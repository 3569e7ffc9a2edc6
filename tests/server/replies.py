"""Asks with the openai client, streamed or not, and gives the reply in one shape for both."""

from unittest.mock import ANY

import pytest

both_modes = pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])


def merge(whole, part):
    """Adds a chunk's fields to a choice, as a client does."""
    for name, value in part.items():
        if name == "tool_calls":
            calls = whole.setdefault(name, [])
            for call in value:
                index = call.pop("index")
                assert index == len(calls) - ("id" not in call)
                calls += [{}] * ("id" in call)
                merge(calls[index], call)
        elif isinstance(value, dict):
            merge(whole.setdefault(name, {}), value)
        else:
            whole[name] = whole[name] + value if name in whole and name != "index" else value


def call(create, stream, **request):
    """The choices and the usage as plain data."""
    if not stream:
        reply = create(**request).model_dump(exclude_none=True, warnings=False)
        return reply["choices"], reply["usage"]
    *chunks, last = create(**request, stream=True, stream_options={"include_usage": True})
    assert last.choices == [] and len({chunk.id for chunk in [*chunks, last]}) == 1
    choices = {}
    for chunk in chunks:
        for part in chunk.model_dump(exclude_none=True, warnings=False)["choices"]:
            choice = choices.setdefault(part["index"], {})
            assert "finish_reason" not in choice
            merge(choice, {"message" if name == "delta" else name: value for name, value in part.items()})
    return [choices[index] for index in sorted(choices)], last.usage.model_dump(exclude_none=True)


def comparable(value):
    """Call ids are random, and a logprob's last bits move with how the steps are batched."""
    if isinstance(value, dict):
        return {name: ANY if name == "id" else comparable(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(comparable, value))
    return pytest.approx(value, abs=1e-4) if isinstance(value, float) else value
