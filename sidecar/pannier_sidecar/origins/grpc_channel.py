"""The connection to a gRPC origin, and what its statuses mean."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from contextvars import Context
from functools import partial
from math import inf
from time import monotonic
from typing import Any, TypeVar

import grpc

from pannier.v1.cache_pb2 import Failure
from pannier_sidecar.cache import spans
from pannier_sidecar.cache.model import Code
from pannier_sidecar.config.fields import UNIX_SCHEME
from pannier_sidecar.config.origin_settings import GrpcConnectionSettings
from pannier_sidecar.config.templates import fill, placeholders
from pannier_sidecar.origins.source import (
    Shared,
    SourceError,
    connection_lifetime,
    escape_for_header,
)
from pannier_sidecar.tasks import TaskGroup, wait_at_most

Status = grpc.StatusCode
Reply = TypeVar("Reply")

_CHANNEL_OPTIONS = (
    ("grpc.enable_http_proxy", 0),
    ("grpc.service_config_disable_resolution", 1),
    # Otherwise a new channel would take over the old one's connection.
    ("grpc.use_local_subchannel_pool", 1),
    # Calls fail while the channel waits to reconnect, which by default takes up to 2 minutes.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 100),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    # Finds a connection that died silently. Stock servers allow one ping in 5 minutes.
    ("grpc.keepalive_time_ms", 360_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.client_idle_timeout_ms", 30_000),
)
# How long a channel is awaited, whether it is new or has lost its origin.
_CONNECT_SECONDS = 10
# The backoff above with gRPC's jitter of a fifth, and time to connect.
_NEXT_ATTEMPT_SECONDS = 0.15
# What a handler answers when one key trips it up, though the others are fine.
_ONE_KEYS_FAULT = (Status.INVALID_ARGUMENT, Status.NOT_FOUND, Status.OUT_OF_RANGE)
_CRASHES = (Status.UNKNOWN, Status.INTERNAL, Status.DATA_LOSS)
_OUTAGES = (Status.UNAVAILABLE, Status.RESOURCE_EXHAUSTED, Status.CANCELLED, *_CRASHES)
_MAX_FAILURE_CHARACTERS = 200
# The others become UNAVAILABLE. A failure must not look like "not found", so that is not passed on.
_CODES = {
    Status.INVALID_ARGUMENT: Code.INVALID_ARGUMENT,
    Status.OUT_OF_RANGE: Code.INVALID_ARGUMENT,
    Status.UNAUTHENTICATED: Code.PERMISSION_DENIED,
    Status.PERMISSION_DENIED: Code.PERMISSION_DENIED,
    Status.NOT_FOUND: Code.FAILED_PRECONDITION,
    Status.ALREADY_EXISTS: Code.FAILED_PRECONDITION,
    Status.FAILED_PRECONDITION: Code.FAILED_PRECONDITION,
    Status.UNIMPLEMENTED: Code.FAILED_PRECONDITION,
    Status.RESOURCE_EXHAUSTED: Code.RESOURCE_EXHAUSTED,
    Status.DEADLINE_EXCEEDED: Code.DEADLINE_EXCEEDED,
}
LOAD_CODES: dict[int, Code] = {status.value[0]: code for status, code in _CODES.items()}
# This refuses the write itself, so write-behind must not try it for ever.
WRITE_CODES = LOAD_CODES | {Status.PERMISSION_DENIED.value[0]: Code.FAILED_PRECONDITION}


class _RenewedChannel:
    """gRPC looks a name up again only when a connection breaks, and a client cannot limit a
    connection's age. So the whole channel is replaced, once its successor has connected."""

    def __init__(self, open_channel: Callable[[], grpc.aio.Channel]) -> None:
        self._open = open_channel
        self._current = open_channel()
        self._users = Counter({self._current: 1})
        """Each open channel's calls. Being current, or next, counts as one more."""
        self._renew_at = monotonic() + connection_lifetime()
        self._reconnecting: asyncio.Task[bool] | None = None
        self._tasks = TaskGroup()

    @asynccontextmanager
    async def use(self) -> AsyncIterator[grpc.aio.Channel]:
        if monotonic() >= self._renew_at:
            self._renew_at = inf
            Context().run(self._tasks.spawn, self._renew())
        if self._current.get_state() is grpc.ChannelConnectivity.TRANSIENT_FAILURE:
            await self._wait_for_next_attempt()
        else:
            self._reconnecting = None
        channel = self._current
        self._users[channel] += 1
        try:
            yield channel
        finally:
            await self._release(channel)

    async def close(self) -> None:
        await self._tasks.cancel()
        for channel in list(self._users):
            await channel.close()

    async def _wait_for_next_attempt(self) -> None:
        """Waits for the channel's next attempt to connect.

        A call would fail for the last attempt, though a restarted origin may be back by now.

        After _CONNECT_SECONDS it is no restart, and calls fail at once.
        """
        if self._reconnecting is None:
            self._reconnecting = self._tasks.start(_connects(self._current), Context())
        await asyncio.wait([self._reconnecting], timeout=_NEXT_ATTEMPT_SECONDS)

    async def _renew(self) -> None:
        spare = self._open()
        self._users[spare] = 1
        if await _connects(spare):
            self._current, spare = spare, self._current
        self._renew_at = monotonic() + connection_lifetime()
        await self._release(spare)

    async def _release(self, channel: grpc.aio.Channel) -> None:
        self._users[channel] -= 1
        if not self._users[channel]:
            del self._users[channel]
            await channel.close()


_channels = Shared[_RenewedChannel]()


class Channel:
    """One namespace's calls, on a channel that it may share."""

    def __init__(self, settings: GrpcConnectionSettings, max_reply_bytes: int) -> None:
        # The files' contents count, so a reload with new certificates gets a new channel.
        pems = settings.tls.read_files() if settings.tls else None
        identity = settings.target, pems, max_reply_bytes
        self._shared = _channels.acquire(
            identity, lambda: _RenewedChannel(partial(_open, *identity))
        )
        self.use = self._shared.use
        """Lends grpc's own channel, which stays open until the block ends."""
        self._timeout = settings.timeout
        self._metadata = {
            name.lower(): value.get_secret_value() for name, value in settings.headers.items()
        }

    def metadata(self, parts: Mapping[str, str] | None = None) -> tuple[tuple[str, str], ...]:
        """Builds a call's metadata.

        With no key's parts, the headers that need them are left out.
        """
        filled = {
            name: fill(text, parts or {}, escape_for_header)
            for name, text in self._metadata.items()
            if parts or not placeholders(text)
        }
        return tuple((spans.tracer.headers() | filled).items())

    async def call(
        self,
        method_of: Callable[[grpc.aio.Channel], "grpc.aio.UnaryUnaryMultiCallable[Any, Reply]"],
        request: object,
        parts: Mapping[str, str] | None = None,
    ) -> Reply:
        """Raises TimeoutError, SourceError, or AioRpcError for the caller to interpret."""
        async with self.use() as raw:
            call = method_of(raw)(request, timeout=self._timeout, metadata=self.metadata(parts))
            try:
                reply = await call
            except grpc.aio.AioRpcError as error:
                if error.code() is Status.DEADLINE_EXCEEDED:
                    raise TimeoutError from None
                raise
            finally:
                call.cancel()
        if reply is None:
            raise SourceError(Code.UNAVAILABLE, "the origin's reply is not of the method's type")
        return reply

    async def stream(
        self,
        method_of: Callable[[grpc.aio.Channel], "grpc.aio.UnaryStreamMultiCallable[Any, Reply]"],
        request: object,
        on_reply: Callable[[Reply], Awaitable[None]],
    ) -> None:
        """Like `call`, for a stream of replies, and with no timeout."""
        async with self.use() as raw:
            call = method_of(raw)(request, metadata=self.metadata())
            try:
                async for reply in call:
                    if reply is None:
                        raise SourceError(Code.UNAVAILABLE, "a page of the listing is malformed")
                    await on_reply(reply)
            finally:
                call.cancel()

    async def close(self) -> None:
        await _channels.release(self._shared)


def is_too_large(error: grpc.aio.AioRpcError) -> bool:
    return error.code() is Status.RESOURCE_EXHAUSTED and "larger than" in str(error.details())


def translate(error: grpc.aio.AioRpcError, codes: Mapping[int, Code] = LOAD_CODES) -> SourceError:
    """Keeps only the channel's own details: a handler's may quote anything that it held."""
    status, details = error.code(), error.details() or ""
    if status is Status.UNAVAILABLE and details.startswith(("failed to connect", "errors resolv")):
        message = f"cannot connect to the origin: {details[:_MAX_FAILURE_CHARACTERS]}"
    else:
        message = f"the call to the origin ended with {status.name}"
    pushback = str(dict(iter(error.trailing_metadata() or ())).get("grpc-retry-pushback-ms", ""))
    return SourceError(
        codes.get(status.value[0], Code.UNAVAILABLE),
        message,
        is_outage=status in _OUTAGES,
        is_refused_connection=status is Status.UNAVAILABLE and "Connection refused" in message,
        may_split=status in _CRASHES or status in _ONE_KEYS_FAULT,
        retry_after=float(pushback) / 1000 if pushback.isascii() and pushback.isdigit() else 0,
    )


def key_failure(verb: str, failure: Failure, codes: Mapping[int, Code]) -> SourceError:
    """What the origin says of one key, in a reply that is otherwise fine."""
    message = f"the origin {verb} the key: {failure.message[:_MAX_FAILURE_CHARACTERS]!r}"
    is_outage = any(status.value[0] == failure.code for status in _OUTAGES)
    return SourceError(codes.get(failure.code, Code.UNAVAILABLE), message, is_outage=is_outage)


async def _connects(channel: grpc.aio.Channel) -> bool:
    # A channel that is closed meanwhile raises UsageError.
    with suppress(TimeoutError, grpc.aio.UsageError):
        await wait_at_most(channel.channel_ready(), _CONNECT_SECONDS)
        return True
    return False


def _open(
    address: str, pems: tuple[bytes | None, ...] | None, max_reply_bytes: int
) -> grpc.aio.Channel:
    target = address if address.startswith(UNIX_SCHEME) else f"dns:///{address}"
    limit = ("grpc.max_receive_message_length", min(max_reply_bytes, 2**31 - 1))
    options = (*_CHANNEL_OPTIONS, limit)
    if pems is None:
        return grpc.aio.insecure_channel(target, options)
    return grpc.aio.secure_channel(target, grpc.ssl_channel_credentials(*pems), options)
