"""Checks that come before a route sees the request: the API key, and the sizes of the head and the body."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from secrets import compare_digest

from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from fmha_serve.server.errors import ApiError

OPEN_PATHS = frozenset({"/health", "/health_generate"})
MAX_HEAD_BYTES = 64 * 2**10
MAX_BODY_BYTES = 16 * 2**20

KEY_NUMBER = "fmha_serve.key_number"
"""In a request's scope: which of the API keys it came with."""


@dataclass(frozen=True)
class RequireKey:
    """Wraps the whole application, so that a new route is guarded unless `OPEN_PATHS` names it."""

    app: ASGIApp
    keys: Sequence[bytes] = field(repr=False)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, token = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        matches = [compare_digest(token.strip(), key) for key in self.keys]
        if scheme.lower() == b"bearer" and any(matches):
            scope[KEY_NUMBER] = matches.index(True)
        if KEY_NUMBER in scope or scope["path"] in OPEN_PATHS:
            return await self.app(scope, receive, send)
        refusal = ApiError(401, "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'.")
        await refusal.to_response()(scope, receive, send)


class LimitHead(HttpToolsProtocol):
    """httptools gathers a URL, headers and trailers of any size, before any key has been checked."""

    _num_head_bytes = 0

    def data_received(self, data: bytes) -> None:
        self._num_head_bytes += len(data)
        super().data_received(data)
        if self._num_head_bytes > MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(
                f"The URL and headers are over the limit of {MAX_HEAD_BYTES // 2**10} KiB."
            )

    def on_body(self, body: bytes) -> None:
        self._num_head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._num_head_bytes = 0
        super().on_message_complete()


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
