"""One shape for every HTTP error: OpenAI's nested `error`, beside trtllm-serve's flat fields."""

import json
from reprlib import repr as brief
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from fmha_serve.core.errors import RequestError

_TYPES = {
    401: "AuthenticationError",
    404: "NotFoundError",
    429: "RateLimitError",
    500: "InternalServerError",
    503: "ServiceUnavailableError",
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_MAX_QUOTED_CHARACTERS = 100


class ApiError(HTTPException):
    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(status, message, _HEADERS.get(status))
        self.param = param

    def to_json(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status_code, "BadRequestError")
        fields = {"message": self.detail, "type": kind, "param": self.param, "code": self.status_code}
        return {"object": "error", **fields, "error": fields}

    def to_response(self) -> Response:
        # As ASCII, since the message may quote input that has no UTF-8 form.
        return Response(json.dumps(self.to_json()), self.status_code, self.headers, "application/json")


def handle_errors(app: FastAPI) -> None:
    async def respond(request: Request, error: Exception) -> Response:
        return _as_api_error(request, error).to_response()

    for kind in (HTTPException, RequestError, RequestValidationError, Exception):
        app.add_exception_handler(kind, respond)


def _as_api_error(request: Request, error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case RequestError():
            return ApiError(400, str(error), error.param)
        case RequestValidationError():
            # A `Schema` reads nothing past an unknown name, so a field that follows one only seems missing.
            return _explain(min(error.errors(), key=lambda fault: fault["type"] == "missing"))
        case HTTPException():
            routed = ApiError(
                error.status_code, f"{error.detail}: {request.method} {brief(request.url.path)}."
            )
            routed.headers = error.headers  # a 405's `Allow`
            return routed
    return ApiError(500, "The server failed on this request. Its log has the cause.")


def _explain(fault: dict[str, Any]) -> ApiError:
    """One of pydantic's complaints, with its place in the body."""
    place = fault["loc"][1:]
    if fault["type"] == "json_invalid":
        return ApiError(400, f"The body is not valid JSON: {fault['ctx']['error']} at character {place[0]}.")
    if not place:
        return ApiError(400, "The body must be a JSON object, sent with Content-Type: application/json.")
    param = ".".join(map(str, place))[:_MAX_QUOTED_CHARACTERS]
    if fault["type"] == "extra_forbidden":
        return ApiError(400, f"{param} is not a parameter that this server supports. Leave it out.", param)
    return ApiError(400, f"{param}: {fault['msg'].removeprefix('Value error, ')}.", param)
