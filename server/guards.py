"""What a request passes before a route sees it: the API key, limits on its body, and its turn."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field
from secrets import compare_digest

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fmha_serve.server.errors import ApiError

OPEN_PATHS = frozenset({"/health", "/health_generate"})
MAX_BODY_BYTES = 16 * 2**20
MAX_BODY_VALUES = 2**21
MAX_HELD_BYTES = 4 * 2**30
"""For the parsed bodies of all open requests."""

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
