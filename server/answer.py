"""Run a request in the engine and send its reply, for as long as the client is there to read it."""

import asyncio
from collections.abc import Sequence

from msgspec.json import encode
from starlette.concurrency import run_in_threadpool
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from fmha_serve.engine.generation import CompletionOutput
from fmha_serve.server.dispatcher import Dispatcher, Mailbox
from fmha_serve.server.errors import ApiError
from fmha_serve.server.guards import KEY_NUMBER
from fmha_serve.server.replies import Json, Reply
from fmha_serve.server.schemas import GenerationRequest

_CLIENT_CLOSED_REQUEST = 499
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds events back until its buffer is full
]
# Some clients break lines at these too.
_LINE_BREAKS = {letter.encode(): b"\\u%04x" % ord(letter) for letter in "\x85\u2028\u2029"}

_MANY_LOGPROBS = 256
"""Spelling out more than this on the event loop would hold up the other streams."""


class Answer(Response):
    """The work starts and ends inside `__call__`, so no way of ending it can leave a sequence behind."""

    def __init__(
        self, dispatcher: Dispatcher, request: GenerationRequest, reply: Reply, stream_interval: int
    ) -> None:
        super().__init__()
        self._dispatcher = dispatcher
        self._request = request
        self._reply = reply
        self._interval = stream_interval if request.stream else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        salt = f"{scope.get(KEY_NUMBER, 0)}:{self._request.cache_salt}"
        with self._dispatcher.submit(self._reply.choices, salt, self._interval) as mailbox:
            watcher = asyncio.create_task(_fail_when_client_leaves(receive, mailbox))
            try:
                if self._request.stream:
                    await self._stream(mailbox, send)
                else:
                    await (await self._whole(mailbox))(scope, receive, send)
            finally:
                watcher.cancel()

    async def _whole(self, mailbox: Mailbox) -> Response:
        outputs: list[CompletionOutput] = []
        while mailbox.num_unfinished:
            outputs += await mailbox.get()
        outputs.sort(key=lambda output: output.index)
        body = await run_in_threadpool(lambda: encode(self._reply.whole(outputs)))
        return Response(body, media_type="application/json")

    async def _stream(self, mailbox: Mailbox, send: Send) -> None:
        """Speaks ASGI itself: a generator and a response class between would each add to every token."""
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        events = b"".join(map(_event, self._reply.opening_chunks()))
        params = self._reply.choices[0].params
        has_logprobs = params.logprobs is not None or params.prompt_logprobs is not None
        try:
            while mailbox.num_unfinished:
                if events:
                    await send({"type": "http.response.body", "body": events, "more_body": True})
                parts = await mailbox.get()
                if has_logprobs and _count_logprobs(parts) > _MANY_LOGPROBS:
                    events = await run_in_threadpool(self._events, parts)
                else:
                    events = self._events(parts)
        except ApiError as error:
            events = _event(error.to_json())
        else:
            if self._request.stream_options.include_usage:
                events += _event(self._reply.chunk([]) | {"usage": self._reply.usage()})
        await send({"type": "http.response.body", "body": events + b"data: [DONE]\n\n"})

    def _events(self, parts: Sequence[CompletionOutput]) -> bytes:
        return b"".join([_event(self._reply.chunk([part])) for part in parts])


def _count_logprobs(parts: Sequence[CompletionOutput]) -> int:
    return sum(1 + len(entry.top) for part in parts for entry in (*part.prompt_logprobs, *part.logprobs))


def _event(body: Json) -> bytes:
    data = encode(body)
    if not data.isascii():
        for raw, escaped in _LINE_BREAKS.items():
            data = data.replace(raw, escaped)
    return b"data: %b\n\n" % data


async def _fail_when_client_leaves(receive: Receive, mailbox: Mailbox) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    mailbox.fail(ApiError(_CLIENT_CLOSED_REQUEST, "The client has left."))
