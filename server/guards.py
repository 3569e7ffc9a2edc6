"""Checks that come before a route sees the request: the API key, and the size of the body."""

from dataclasses import dataclass, field
from secrets import compare_digest

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fmha_serve.server.errors import ApiError

OPEN_PATHS = frozenset({"/health"})
MAX_BODY_BYTES = 16 * 2**20


@dataclass(frozen=True)
class RequireKey:
    """Wraps the whole application, so that a new route is guarded unless `OPEN_PATHS` names it."""

    app: ASGIApp
    key: str = field(repr=False)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, token = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        has_key = scheme.lower() == b"bearer" and compare_digest(token.strip(), self.key.encode())
        if has_key or scope["path"] in OPEN_PATHS:
            return await self.app(scope, receive, send)
        refusal = ApiError(401, "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'.")
        await refusal.to_response()(scope, receive, send)


@dataclass(frozen=True)
class LimitBody:
    """Starlette's own limit answers in plain text, which OpenAI clients cannot read."""

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        num_bytes = 0

        async def receive_within_limit() -> Message:
            nonlocal num_bytes
            message = await receive()
            num_bytes += len(message.get("body", b""))
            if num_bytes > MAX_BODY_BYTES:
                raise ApiError(
                    413, f"The body is over the limit of {MAX_BODY_BYTES // 2**20} MiB. Send less."
                )
            return message

        await self.app(scope, receive_within_limit, send)
