"""What a request passes before a route sees it: the API key, limits on its size and time, and its turn."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field
from secrets import compare_digest

from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from fmha_serve.server.errors import ApiError

OPEN_PATHS = frozenset({"/health", "/health_generate"})
MAX_HEAD_BYTES = 64 * 2**10
MAX_BODY_BYTES = 16 * 2**20
MAX_BODY_VALUES = 2**21
MAX_HELD_BYTES = 4 * 2**30
"""For the parsed bodies of all open requests."""

ARRIVAL_TIMEOUT_S = 300
"""For a whole request, from its first byte or the opening of its connection."""

_BYTES_PER_VALUE = 64
_STARTS_PER_TURN = 4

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


class LimitedHttp(HttpToolsProtocol):
    """uvicorn gathers a URL and headers of any size, for any length of time, before any key is checked."""

    _num_head_bytes = 0
    _deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_clock()

    def data_received(self, data: bytes) -> None:
        self._start_clock()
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
        self._stop_clock()
        super().on_message_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_clock()
        super().connection_lost(exc)

    def _start_clock(self) -> None:
        self._deadline = self._deadline or self.loop.call_later(ARRIVAL_TIMEOUT_S, self.transport.abort)

    def _stop_clock(self) -> None:
        if self._deadline is not None:
            self._deadline.cancel()
            self._deadline = None


@dataclass
class LimitBody:
    """Limits each body, and all open ones together. Starlette's own limit answers in plain text, which
    OpenAI clients cannot read."""

    app: ASGIApp
    _held_bytes: int = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        num_bytes = num_values = own_held_bytes = 0

        async def receive_within_limits() -> Message:
            nonlocal num_bytes, num_values, own_held_bytes
            message = await receive()
            if not (piece := message.get("body")):
                return message
            # Each JSON value but the first follows one of these, and costs far more to parse than its bytes.
            new_values = sum(map(piece.count, b",[{"))
            num_bytes, num_values = num_bytes + len(piece), num_values + new_values
            if num_bytes > MAX_BODY_BYTES or num_values > MAX_BODY_VALUES:
                limits = f"{MAX_BODY_BYTES // 2**20} MiB, or {MAX_BODY_VALUES:,} commas and opening brackets"
                raise ApiError(413, f"The body is over the limit of {limits}. Send less.")
            parsed_bytes = len(piece) + _BYTES_PER_VALUE * new_values
            if self._held_bytes + parsed_bytes > MAX_HELD_BYTES:
                raise ApiError(429, "The server is full: it holds too many large requests. Retry later.")
            self._held_bytes += parsed_bytes
            own_held_bytes += parsed_bytes
            return message

        try:
            await self.app(scope, receive_within_limits, send)
        finally:
            self._held_bytes -= own_held_bytes


@dataclass(frozen=True)
class StartInTurn:
    """Lets a few posts start in each turn of the event loop.

    Otherwise a whole burst is parsed in one long turn, before any of it reaches the engine.
    """

    app: ASGIApp
    _places: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(_STARTS_PER_TURN))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] == "POST":
            async with self._places:
                await asyncio.sleep(0)
        await self.app(scope, receive, send)
