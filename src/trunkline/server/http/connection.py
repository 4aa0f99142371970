"""Adds to uvicorn's connections: limits on header size and on stalled clients, and declining upgrades."""

import asyncio
import math
from typing import TYPE_CHECKING, cast

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

if TYPE_CHECKING:
    from trunkline.server.http.request_log import RequestLog

SILENT_SECONDS = 75  # longer than clients keep idle connections, so that they close first
UNREAD_SECONDS = 600
MAX_HEAD_BYTES = 2**16
_BAD_REQUEST = (
    b"HTTP/1.1 400 Bad Request\r\ncontent-type: text/plain; charset=utf-8\r\ncontent-length: %d\r\n"
    b"x-request-id: %b\r\nconnection: close\r\n\r\n%b"
)


class HttpConnection(HttpToolsProtocol):
    """uvicorn times out a silent client only between requests. This does so before and during them too."""

    _head_bytes = 0
    _unread_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_silence_timer()

    def data_received(self, data: bytes) -> None:
        self._head_bytes += len(data)
        self._unset_keepalive_if_required()
        try:
            self._parse(data)
        except httptools.HttpParserError:
            return self.send_400_response("The request is not valid HTTP/1.1.")
        if self._head_bytes > MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The request's headers are over the limit of {MAX_HEAD_BYTES >> 10} KiB.")
        elif not self.pipeline and (not self.cycle or self.cycle.more_body or self.cycle.response_complete):
            self._start_silence_timer()

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        if not self.parser.should_upgrade():
            super().on_headers_complete()

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_response_complete(self) -> None:
        starts_last_pipelined = len(self.pipeline) == 1
        super().on_response_complete()
        if starts_last_pipelined and self.cycle.more_body:
            self._start_silence_timer()

    def send_400_response(self, msg: str) -> None:
        if self.cycle and not self.cycle.response_complete:  # the application has it, and will log it
            return super().send_400_response(msg)
        request_id, body = cast("RequestLog", self.config.app).note_unreadable(), msg.encode()
        self.transport.write(_BAD_REQUEST % (len(body), request_id.encode(), body))
        self.transport.close()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._abort_unless_read()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._stop_unread_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._stop_unread_timer()
        self._unset_keepalive_if_required()

    def _parse(self, data: bytes) -> None:
        """The parser skips the body of a request that offers an upgrade, as Java's do, so we reparse it."""
        while True:
            try:
                return self.parser.feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                data = self._head_without_upgrade() + data[upgrade.args[0] :]
            self.parser = httptools.HttpRequestParser(self)
            self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn sets it

    def _head_without_upgrade(self) -> bytes:
        method, version = self.parser.get_method(), self.parser.get_http_version().encode()
        if method == b"CONNECT":  # an upgrade whatever its headers say
            raise httptools.HttpParserError
        headers = b"".join(b"%b: %b\r\n" % header for header in self.headers if header[0] != b"upgrade")
        return b"%b %b HTTP/%b\r\n%b\r\n" % (method, self.url, version, headers)

    def _abort_unless_read(self, unread_before: float = math.inf) -> None:
        """Drops a client that has read nothing of its reply since the last check."""
        if (unread := self.transport.get_write_buffer_size()) >= unread_before:
            return self.transport.abort()
        self._unread_timer = self.loop.call_later(UNREAD_SECONDS, self._abort_unless_read, unread)

    def _start_silence_timer(self) -> None:
        self.timeout_keep_alive_task = self.loop.call_later(SILENT_SECONDS, self.timeout_keep_alive_handler)

    def _stop_unread_timer(self) -> None:
        if self._unread_timer is not None:
            self._unread_timer.cancel()
