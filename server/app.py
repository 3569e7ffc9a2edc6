"""The HTTP routes."""

import time
from typing import Any

from fastapi import FastAPI, Response

from fmha_serve import __version__
from fmha_serve.config.settings import Settings
from fmha_serve.engine.intake import Intake
from fmha_serve.server.dispatcher import Dispatcher
from fmha_serve.server.errors import handle_errors
from fmha_serve.server.guards import LimitBody, RequireKey
from fmha_serve.server.openai_routes import generation_routes


def build_app(settings: Settings, dispatcher: Dispatcher, intake: Intake) -> FastAPI:
    # FastAPI's documentation pages load their scripts from another site.
    app = FastAPI(title="fmha-serve", version=__version__, docs_url=None, redoc_url=None)
    handle_errors(app)
    app.add_middleware(LimitBody)
    if settings.api_key is not None:
        app.add_middleware(RequireKey, settings.api_key.get_secret_value())

    app.include_router(generation_routes(settings, dispatcher, intake))
    model_id, started = settings.model_id, int(time.time())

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
