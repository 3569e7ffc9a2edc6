"""One HTTP connection: uvicorn's protocol, with limits on a request's head and on its time to arrive."""

import asyncio

from httptools import HttpParserUpgrade, HttpRequestParser
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEAD_BYTES = 64 * 2**10

ARRIVAL_TIMEOUT_S = 300
"""For a whole request, from its first byte or the opening of its connection."""


class _Parser(HttpRequestParser):
    """httptools stops at the head of a request that offers another protocol. This keeps what follows."""

    after_offer: bytes | None = None

    def feed_data(self, data: bytes) -> None:  # type: ignore[override]
        try:
            super().feed_data(data)
        except HttpParserUpgrade as offer:
            self.after_offer = data[offer.args[0] :]


class Connection(HttpToolsProtocol):
    """uvicorn gathers a URL and headers of any size, for any length of time, before any key is checked.
    It also drops the body of a request that offers HTTP/2, as Java's client does by default, and misses a
    hang-up while a pipelined request waits."""

    parser: _Parser
    _num_head_bytes = 0
    _is_deaf = False
    """A request came before the last one's reply. The connection ends with that reply, as HTTP allows."""

    _deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._renew_parser()
        self._start_clock()

    def data_received(self, data: bytes | memoryview) -> None:
        if self._is_deaf:
            return
        if not self._is_answering:
            self._start_clock()
        self._num_head_bytes += len(data)
        super().data_received(bytes(data))
        while self.parser.after_offer is not None and not (self._is_deaf or self.transport.is_closing()):
            self._decline_offer(self.parser.after_offer)
        if self._num_head_bytes > MAX_HEAD_BYTES and not (self._is_deaf or self.transport.is_closing()):
            self.send_400_response(
                f"The URL and headers are over the limit of {MAX_HEAD_BYTES // 2**10} KiB."
            )

    def on_message_begin(self) -> None:
        if self._is_answering:
            self._is_deaf, self.cycle.keep_alive = True, False
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        if self._takes_request:
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        if self._takes_request:
            self._num_head_bytes = 0
            super().on_body(body)

    def on_message_complete(self) -> None:
        if self._takes_request:
            self._num_head_bytes = 0
            self._stop_clock()
            super().on_message_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_clock()
        super().connection_lost(exc)

    @property
    def _is_answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    @property
    def _takes_request(self) -> bool:
        return not (self._is_deaf or self.parser.should_upgrade())

    def _decline_offer(self, rest: bytes) -> None:
        """Reads the request again, without its Upgrade header."""
        headers = [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        if len(headers) == len(self.headers):
            return self.send_400_response("This server is not a proxy.")  # CONNECT needs no such header.
        line = b"%b %b HTTP/%b" % (
            self.parser.get_method(),
            self.url,
            self.parser.get_http_version().encode(),
        )
        self._renew_parser()
        super().data_received(b"\r\n".join([line, *headers, b"", rest]))

    def _renew_parser(self) -> None:
        self.parser = _Parser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as in uvicorn's own

    def _start_clock(self) -> None:
        self._deadline = self._deadline or self.loop.call_later(ARRIVAL_TIMEOUT_S, self.transport.abort)

    def _stop_clock(self) -> None:
        if self._deadline is not None:
            self._deadline.cancel()
            self._deadline = None
