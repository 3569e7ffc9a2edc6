"""OpenAI's two routes that generate."""

from collections.abc import Callable
from pathlib import PurePath
from reprlib import repr as brief

from fastapi import APIRouter, Response
from starlette.concurrency import run_in_threadpool

from fmha_serve.config.settings import Settings
from fmha_serve.engine.generation import Generation
from fmha_serve.engine.intake import Intake
from fmha_serve.server.answer import Answer
from fmha_serve.server.dispatcher import Dispatcher
from fmha_serve.server.errors import ApiError
from fmha_serve.server.replies import ChatReply, CompletionReply, Reply
from fmha_serve.server.schemas import ChatRequest, CompletionRequest, GenerationRequest


def generation_routes(settings: Settings, dispatcher: Dispatcher, intake: Intake) -> APIRouter:
    router = APIRouter()
    model_id = settings.model_id
    # trtllm-serve's own examples ask for a model by the last part of its name.
    accepted_names = {None, model_id, settings.model, PurePath(settings.model).name}

    async def answer(
        request: GenerationRequest, reply_type: type[Reply], admit: Callable[[], list[Generation]]
    ) -> Response:
        if request.model not in accepted_names:
            raise ApiError(
                404, f"This server has the model {model_id!r}, not {brief(request.model)}.", "model"
            )
        dispatcher.check_room(1)  # A full server should not tokenise first.
        reply = reply_type(model_id, await run_in_threadpool(admit), intake.codec)
        return Answer(dispatcher, request, reply, settings.stream_interval)

    @router.post("/v1/completions")
    async def completions(request: CompletionRequest) -> Response:
        def admit() -> list[Generation]:
            params = request.sampling_params()
            return [
                intake.completion(
                    prompt,
                    params,
                    add_special_tokens=request.add_special_tokens,
                    first_index=index * params.n,
                )
                for index, prompt in enumerate(request.prompts)
            ]

        return await answer(request, CompletionReply, admit)

    @router.post("/v1/chat/completions")
    async def chat_completions(request: ChatRequest) -> Response:
        def admit() -> list[Generation]:
            generation = intake.chat(
                [message.model_dump(exclude_none=True) for message in request.messages],
                request.sampling_params(),
                add_generation_prompt=request.add_generation_prompt,
                add_special_tokens=request.add_special_tokens,
                chat_template_kwargs=request.chat_template_kwargs,
            )
            return [generation]

        return await answer(request, ChatReply, admit)

    return router
