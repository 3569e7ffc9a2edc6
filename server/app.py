"""The HTTP routes."""

import time
from collections.abc import Callable
from pathlib import PurePath
from reprlib import repr as brief
from typing import Any

from fastapi import FastAPI, Response
from starlette.concurrency import run_in_threadpool

from fmha_serve import __version__
from fmha_serve.config.settings import Settings
from fmha_serve.engine.generation import Generation
from fmha_serve.engine.intake import Intake
from fmha_serve.server.answer import Answer
from fmha_serve.server.dispatcher import Dispatcher
from fmha_serve.server.errors import ApiError, handle_errors
from fmha_serve.server.guards import LimitBody, RequireKey
from fmha_serve.server.replies import ChatReply, CompletionReply, Reply
from fmha_serve.server.schemas import ChatRequest, CompletionRequest, GenerationRequest


def build_app(settings: Settings, dispatcher: Dispatcher, intake: Intake) -> FastAPI:
    # FastAPI's documentation pages load their scripts from another site.
    app = FastAPI(title="fmha-serve", version=__version__, docs_url=None, redoc_url=None)
    handle_errors(app)
    app.add_middleware(LimitBody)
    if settings.api_key is not None:
        app.add_middleware(RequireKey, settings.api_key.get_secret_value())

    model_id, started = settings.model_id, int(time.time())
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

    @app.post("/v1/completions")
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

    @app.post("/v1/chat/completions")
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

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        card = {"id": model_id, "object": "model", "created": started, "owned_by": "fmha-serve"}
        return {"object": "list", "data": [card | {"max_model_len": dispatcher.engine.max_seq_len}]}

    @app.get("/v1/attention/routes")
    async def attention_routes() -> dict[str, Any]:
        return dispatcher.engine.routes()

    @app.get("/health")
    async def health() -> Response:
        dispatcher.check_health()
        return Response()

    @app.get("/version")
    async def version() -> dict[str, str]:
        return {"version": __version__}

    return app
