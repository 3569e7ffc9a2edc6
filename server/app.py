"""The HTTP routes."""

from typing import Any

from fastapi import FastAPI, Response
from msgspec.json import encode

from fmha_serve import __version__
from fmha_serve.config.settings import Settings
from fmha_serve.engine.intake import Intake
from fmha_serve.server.dispatcher import Dispatcher
from fmha_serve.server.errors import handle_errors
from fmha_serve.server.guards import LimitBody, RequireKey, StartInTurn
from fmha_serve.server.openai_routes import openai_routes


def build_app(settings: Settings, dispatcher: Dispatcher, intake: Intake) -> FastAPI:
    # FastAPI's documentation pages load their scripts from another site.
    app = FastAPI(title="fmha-serve", version=__version__, docs_url=None, redoc_url=None)
    handle_errors(app)
    app.add_middleware(LimitBody)
    app.add_middleware(StartInTurn)
    if keys := [key for key in (settings.api_key, *settings.api_keys) if key is not None]:
        app.add_middleware(RequireKey, [key.get_secret_value().strip().encode() for key in keys])

    app.include_router(openai_routes(settings, dispatcher, intake))

    @app.get("/v1/attention/routes")
    async def attention_routes() -> dict[str, Any]:
        return (await dispatcher.engine.inspect()).routes

    @app.get("/health")
    async def health() -> Response:
        dispatcher.check_health()
        return Response()

    @app.get("/health_generate")
    async def health_generate() -> Response:
        await dispatcher.check_generation()
        return Response()

    @app.get("/metrics")
    async def iteration_metrics() -> Response:
        records = dispatcher.metrics.take_iterations(await dispatcher.engine.inspect())
        return Response(encode(records), media_type="application/json")

    @app.get("/prometheus/metrics")
    async def prometheus_metrics() -> Response:
        text = dispatcher.metrics.prometheus_text(await dispatcher.engine.inspect())
        return Response(text, media_type="text/plain; version=0.0.4")

    @app.get("/server_info")
    async def server_info() -> dict[str, str]:
        # SGLang's gateway learns the model's name here.
        return {"served_model_name": settings.model_id, "version": __version__}

    @app.get("/version")
    async def version() -> dict[str, str]:
        return {"version": __version__}

    return app
