"""Run a request in the engine and send its reply, for as long as the client is there to read it."""

import asyncio
import json
from collections.abc import AsyncIterator

from starlette.concurrency import run_in_threadpool
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from fmha_serve.engine.generation import CompletionOutput
from fmha_serve.server.dispatcher import Dispatcher, Mailbox
from fmha_serve.server.errors import ApiError
from fmha_serve.server.replies import Json, Reply
from fmha_serve.server.schemas import GenerationRequest

_CLIENT_CLOSED_REQUEST = 499


class Answer(Response):
    """The work starts and ends inside `__call__`, so no way of ending it can leave a sequence behind."""

    def __init__(
        self, dispatcher: Dispatcher, request: GenerationRequest, reply: Reply, stream_interval: int
    ) -> None:
        super().__init__()
        self._dispatcher = dispatcher
        self._request = request
        self._reply = reply
        self._stream_interval = stream_interval

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._dispatcher.submit(self._reply.choices, self._request.cache_salt) as mailbox:
            watcher = asyncio.create_task(_fail_when_client_leaves(receive, mailbox))
            try:
                if self._request.stream:
                    # Without the second header, nginx holds events back until its buffer is full.
                    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
                    stream = StreamingResponse(self._events(mailbox), 200, headers, "text/event-stream")
                    await stream.stream_response(send)
                else:
                    await (await self._whole(mailbox))(scope, receive, send)
            finally:
                watcher.cancel()

    async def _whole(self, mailbox: Mailbox) -> Response:
        parts: list[list[CompletionOutput]] = [[] for _ in self._reply.choices]
        async for arrived in mailbox:
            for part in arrived:
                parts[part.index].append(part)
        # Spelling out many logprobs takes long enough to stall the other streams.
        return await run_in_threadpool(
            lambda: JSONResponse(self._reply.whole([CompletionOutput.join(each) for each in parts]))
        )

    async def _events(self, mailbox: Mailbox) -> AsyncIterator[str]:
        yield "".join(map(_event, self._reply.opening_chunks()))
        try:
            async for parts in self._at_intervals(mailbox):
                yield "".join(_event(self._reply.chunk([part])) for part in parts)
        except ApiError as error:
            yield _event(error.to_json())
        else:
            if self._request.stream_options.include_usage:
                yield _event(self._reply.chunk([]) | {"usage": self._reply.usage()})
        yield "data: [DONE]\n\n"

    async def _at_intervals(self, mailbox: Mailbox) -> AsyncIterator[list[CompletionOutput]]:
        """A choice's first and last steps go out at once, and the rest in groups of `stream_interval`."""
        held: dict[int, list[CompletionOutput]] = {}
        async for arrived in mailbox:
            due = []
            for part in arrived:
                is_first = part.index not in held
                group = held.setdefault(part.index, [])
                group.append(part)
                if is_first or part.finish_reason or len(group) == self._stream_interval:
                    due.append(CompletionOutput.join(group))
                    group.clear()
            if due:
                yield due


def _event(body: Json) -> str:
    # As ASCII, since some clients also break lines at Unicode's line separators.
    return f"data: {json.dumps(body, separators=(',', ':'))}\n\n"


async def _fail_when_client_leaves(receive: Receive, mailbox: Mailbox) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    mailbox.fail(ApiError(_CLIENT_CLOSED_REQUEST, "The client has left."))
