"""What the daemon sees of a transport: its methods, and the one kind of handler.

A handler gets a request and answers through its call, at once or later. Most need no task. One that
must await returns a coroutine, and its call is then a `Stream`.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from time import monotonic
from typing import Any, Final, Protocol, TypeAlias

from mypy_extensions import mypyc_attr

from pannier_sidecar.config.credentials import ApiTlsSettings
from pannier_sidecar.rpc.transport.budget import Account
from pannier_sidecar.rpc.transport.wire import (
    Headers,
    StatusError,
)

_TRACE_HEADERS: Final = (b"traceparent", b"tracestate")

Handler: TypeAlias = Callable[[bytes, float, Any], Awaitable[None] | None]
"""Begins a call, given the same request and time as a shortcut, and the call's `Responder`.

If the requests are a stream, the request is empty. A coroutine that the handler returns is
cancelled when the caller leaves, may raise StatusError, and otherwise ends the call with OK.
"""

Shortcut: TypeAlias = Callable[[bytes, float], bytes | None]
"""Answers a unary call inside the socket callback, or returns None to leave it to the handler.

It gets one whole uncompressed request with its prefix, and `time.monotonic()` as read after the
request came off the socket. It returns the whole reply with its prefix, and never raises.
"""

StreamShortcut: TypeAlias = Callable[[bytes, float], bytes | None]
"""Answers one message of a stream, given its time of arrival, inside the socket callback.

It returns a reply, b"" if it has none yet, or None to leave the message to the handler.
Neither message has a prefix. It never raises.
"""


class Responder(Protocol):
    """Ends one unary call. Only the first answer counts, and none after a cancellation."""

    deadline: float
    """By `time.monotonic()`. It is infinite if the caller set none."""
    on_cancel: Callable[[], object] | None
    """The handler sets it. It is called once if the caller leaves or the deadline passes first."""

    def send(self, reply: bytes) -> None:
        """Ends the call with `reply`, which is the whole message with its prefix."""

    def fail(self, code: int, message: str) -> None:
        """Ends the call with the gRPC status whose number is `code`."""


@dataclass(frozen=True, slots=True)
class Method:
    handler: Handler
    """It must be able to answer every call, since grpcio ignores the shortcut."""
    shortcut: Shortcut | None = None
    is_read: bool = False
    """It changes nothing, and so may be refused if it is read too late."""
    awaits: bool = False
    """The handler returns a coroutine, as it must if there is a stream either way."""
    streams_requests: bool = False
    streams_replies: bool = False


@dataclass(slots=True)
class Options:
    """They are set before the server starts. `tls` and `token` guard TCP, never a unix socket."""

    tls: ApiTlsSettings | None = None
    token: bytes | None = None
    around_calls: Callable[[str, Mapping[str, str]], AbstractContextManager[None]] | None = None
    """Stands around each handler, given its path and its trace headers. Shortcuts pass it by."""


@mypyc_attr(allow_interpreted_subclasses=True)
class Stream(ABC):
    """The `Responder` of a call that runs in a task: it awaits, is traced, or came by grpcio.

    It can be as cheap and bounded as a unary call: messages are answered in the socket callback,
    work takes turns with that of other clients, and what the handler holds counts in `account`.
    """

    _outcome: asyncio.Future[bytes | StatusError]

    def __init__(self, headers: Headers, deadline: float, account: Account) -> None:
        self.headers = headers
        self.deadline = deadline
        self.account = account
        self.on_cancel: Callable[[], object] | None = None
        self.shortcut: StreamShortcut | None = None
        """It is offered each message first, except on grpcio. Set it once the headers are sent."""

    async def run(self, path: str, method: Method, options: Options) -> bytes:
        """Runs the handler, and returns its reply or raises. After a stream the reply is empty."""
        around, self._outcome = options.around_calls, asyncio.Future()
        with around(path, self.trace_headers()) if around else nullcontext():
            rest = method.handler(
                b"" if method.streams_requests else self.take_request(), monotonic(), self
            )
            if rest is not None:
                await rest
                self.send(b"")
            try:
                outcome = await self._outcome
            finally:
                if self._outcome.cancelled() and self.on_cancel:
                    self.on_cancel()
        if isinstance(outcome, StatusError):
            raise outcome
        return outcome

    def send(self, reply: bytes) -> None:
        if not self._outcome.done():
            self._outcome.set_result(reply)

    def fail(self, code: int, message: str) -> None:
        if not self._outcome.done():
            self._outcome.set_result(StatusError(code, message))

    def trace_headers(self) -> dict[str, str]:
        sent = [header for header in self.headers if header[0] in _TRACE_HEADERS]
        return {name.decode(): value.decode(errors="replace") for name, value in sent}

    @abstractmethod
    def take_request(self) -> bytes:
        """Returns the call's one request, with its prefix."""

    @abstractmethod
    def __aiter__(self) -> AsyncIterator[bytes]:
        """Yields the messages of a stream of requests, without their prefixes."""

    @abstractmethod
    async def send_headers(self) -> None:
        """Begins the response ahead of its first message."""

    @abstractmethod
    async def write(self, parts: list[bytes | memoryview]) -> None:
        """Sends the parts as one message, and returns once it has left. It may empty `parts`."""
