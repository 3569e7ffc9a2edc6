"""OpenAI's routes: the model, and the two that generate."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from operator import add
from pathlib import PurePath
from reprlib import repr as brief
from typing import Any

from fastapi import APIRouter, Response
from starlette.concurrency import run_in_threadpool

from fmha_serve.config.settings import Settings
from fmha_serve.core.errors import RequestError
from fmha_serve.engine.chat.template import text_of
from fmha_serve.engine.generation import Choice, Generation
from fmha_serve.engine.grammar.rules import response_rule
from fmha_serve.engine.intake import Intake, Prompt
from fmha_serve.engine.text import Spellings, TextCodec
from fmha_serve.server.answer import Answer
from fmha_serve.server.chat_schemas import ChatRequest
from fmha_serve.server.dispatcher import Dispatcher
from fmha_serve.server.errors import ApiError
from fmha_serve.server.replies import ChatReply, CompletionReply, Echo, Reply
from fmha_serve.server.schemas import CompletionRequest, GenerationRequest, plain

MAX_ECHOED_VALUES = 2**21
"""Prompt tokens times `n`, times one more than `logprobs`."""

MAX_OUTPUT_LOGPROBS = 2**23
"""All that a request may generate, with the alternatives. Each takes over 100 bytes until it is sent."""

MAX_GRAMMAR_COPIES_LENGTH = 2**22
"""The grammar's length times the number of sequences. Each of them holds its own state of it."""


def openai_routes(settings: Settings, dispatcher: Dispatcher, intake: Intake) -> APIRouter:
    router = APIRouter()
    model_id = settings.model_id
    # trtllm-serve's own examples ask for a model by the last part of its name.
    accepted_names = {None, model_id, settings.model, PurePath(settings.model).name}
    spellings = intake.codec.spellings if intake.codec else Spellings(None)
    card = {"id": model_id, "object": "model", "created": int(time.time()), "owned_by": "fmha-serve"}
    card["max_model_len"] = intake.admission.max_seq_len

    def check_name(name: str | None) -> None:
        if name not in accepted_names:
            raise ApiError(404, f"This server has the model {model_id!r}, not {brief(name)}.", "model")

    @router.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [card]}

    @router.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        check_name(name)
        return card

    async def answer(request: GenerationRequest, admit: Callable[[], Reply]) -> Response:
        check_name(request.model)
        dispatcher.check_room(1)  # A full server should not tokenise first.
        reply = await run_in_threadpool(admit)
        _check_cost(reply.choices, intake.admission.max_seq_len)
        return Answer(dispatcher, request, reply, settings.stream_interval)

    @router.post("/v1/completions")
    async def completions(request: CompletionRequest) -> Response:
        return await answer(request, partial(_admit_completion, request, intake, model_id, spellings))

    @router.post("/v1/chat/completions")
    async def chat_completions(request: ChatRequest) -> Response:
        return await answer(request, partial(_admit_chat, request, intake, model_id, spellings))

    return router


def _check_cost(choices: Sequence[Choice], max_seq_len: int) -> None:
    params = choices[0].params
    if len(params.grammar or "") * len(choices) > MAX_GRAMMAR_COPIES_LENGTH:
        raise RequestError(f"The schema is too large for {len(choices)} sequences. Ask for fewer.", "n")
    if params.logprobs is not None:
        lengths = (min(params.max_tokens or max_seq_len, max_seq_len - len(each.prompt)) for each in choices)
        if (num_logprobs := sum(lengths) * (1 + params.logprobs)) > MAX_OUTPUT_LOGPROBS:
            raise RequestError(
                f"The reply could hold {num_logprobs} logprobs, and the limit is {MAX_OUTPUT_LOGPROBS}. "
                "Set a lower max_tokens, or ask for fewer choices or alternatives.",
                "logprobs",
            )


def _admit_completion(
    request: CompletionRequest, intake: Intake, model_id: str, spellings: Spellings
) -> Reply:
    params = request.sampling_params()
    generations = intake.completions(request.prompts, params, add_special_tokens=request.add_special_tokens)
    return CompletionReply(
        model_id,
        generations,
        spellings,
        usage_in_chunks=request.stream_options.continuous_usage_stats,
        echoes=_echoes(request, generations, intake.codec if params.detokenize else None)
        if request.echo
        else (),
        is_echo_only=request.max_tokens == 0,
    )


def _echoes(
    request: CompletionRequest, generations: Sequence[Generation], codec: TextCodec | None
) -> list[Echo]:
    num_values = sum(len(each.prompt) for each in generations) * request.n * (1 + (request.logprobs or 0))
    if num_values > MAX_ECHOED_VALUES:
        raise RequestError(
            f"echo would repeat {num_values} tokens and logprobs, and the limit is {MAX_ECHOED_VALUES}. "
            "Split the request.",
            "echo",
        )
    pairs = zip(request.prompts, generations, strict=True)
    return [_echo(request, prompt, generation.prompt, codec) for prompt, generation in pairs]


def _echo(
    request: CompletionRequest, prompt: Prompt, token_ids: Sequence[int], codec: TextCodec | None
) -> Echo:
    wants_offsets = request.logprobs is not None
    if codec and isinstance(prompt, str) and len(token_ids) != request.truncate_prompt_tokens:
        if not wants_offsets:
            return Echo(prompt, ())
        return Echo(prompt, codec.token_offsets(prompt, add_special_tokens=request.add_special_tokens))
    if codec is None:
        return Echo("", [0] * len(token_ids) if wants_offsets else ())
    detokenizer = codec.detokenizer(skip_special_tokens=request.skip_special_tokens is not False)
    pieces = list(map(detokenizer.push, token_ids))
    offsets = map(add, accumulate(map(len, pieces), initial=0), map(codec.offset_in, pieces, token_ids))
    return Echo("".join(pieces) + detokenizer.flush(), list(offsets) if wants_offsets else ())


def _admit_chat(request: ChatRequest, intake: Intake, model_id: str, spellings: Spellings) -> Reply:
    messages, params = plain(request.messages), request.sampling_params()
    generation = intake.chat(
        messages,
        params,
        tools=plain(request.tools),
        tool_choice=plain(request.tool_choice),
        parallel_tool_calls=request.parallel_tool_calls,
        documents=request.documents,
        add_generation_prompt=request.add_generation_prompt,
        add_special_tokens=request.add_special_tokens,
        chat_template_kwargs=request.template_variables(intake.codec.chat) if intake.codec else None,
        prompt_token_ids=request.prompt_token_ids,
    )
    echo = text_of(messages[-1]) if request.echo and messages[-1]["role"] == "assistant" else ""
    if echo and response_rule(params.response_format):
        raise RequestError("echo would put text in front of the response_format. Leave one out.", "echo")
    if len(echo) * request.n > MAX_ECHOED_VALUES:
        raise RequestError(f"echo would repeat over {MAX_ECHOED_VALUES} characters. Leave it out.", "echo")
    return ChatReply(
        model_id,
        generation,
        spellings,
        usage_in_chunks=request.stream_options.continuous_usage_stats,
        echo=echo.encode(errors="replace").decode(),  # With prompt_token_ids, nothing has checked this text.
    )
