"""Makes handlers of the API's functions: parses requests, and turns errors into statuses."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from typing import Any, TypeVar

import structlog
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass

from pannier_sidecar.cache.model import CacheError, Code
from pannier_sidecar.rpc.transport import (
    PREFIX_BYTES,
    Method,
    Responder,
    Stream,
    frame,
    parse_request,
)
from pannier_sidecar.tasks import TaskGroup

log = structlog.get_logger()

Request = TypeVar("Request", bound=Message)
Result = TypeVar("Result")


def direct_handler(
    kind: type[Request], handle: Callable[[Request, float, Responder], None]
) -> Callable[[bytes, float, Responder], None]:
    """Returns a handler that runs with no task."""
    parse = kind.FromString

    def handler(framed: bytes, now: float, responder: Responder) -> None:
        try:
            handle(parse(framed[PREFIX_BYTES:]), now, responder)
        except DecodeError:
            responder.fail(Code.INTERNAL, f"the request is not a valid {kind.DESCRIPTOR.name}")
        except Exception as error:
            fail(responder, error)

    return handler


def fail(responder: Responder, error: BaseException) -> None:
    if isinstance(error, CacheError):
        responder.fail(error.code, error.message)
    else:
        log.error("a handler failed", exc_info=error)
        responder.fail(Code.INTERNAL, "the call failed: see the sidecar's log")


def continue_after(
    tasks: TaskGroup,
    wait: Callable[[], Awaitable[Result]],
    then: Callable[[Result], None],
    responder: Responder,
) -> asyncio.Task[None]:
    """Goes on in a task, for a call that has to wait for something other than a flight."""

    async def run() -> None:
        try:
            then(await wait())
        except Exception as error:
            fail(responder, error)

    return tasks.start(run())


def servicer_methods(service: ServiceDescriptor, servicer: object) -> dict[str, Method]:
    """Returns the methods of `service` that `servicer` has, by name. They run in tasks.

    Each takes one request, and returns or yields messages or their bytes.
    """
    return {
        method.name: _awaiting_method(method, answer)
        for method in service.methods
        if (answer := getattr(servicer, method.name, None)) is not None
    }


def _awaiting_method(method: MethodDescriptor, answer: Callable[[Any], Any]) -> Method:
    parse = GetMessageClass(method.input_type).FromString

    def handler(framed: bytes, now: float, stream: Stream) -> Awaitable[None]:
        # It is parsed first, so that a call which waits does not keep the bytes too.
        return run(parse_request(parse, framed[PREFIX_BYTES:]), stream)

    async def run(request: Message, stream: Stream) -> None:
        try:
            if not method.server_streaming:
                stream.send(frame(_bytes_of(await answer(request))))
                return
            async with aclosing(answer(request)) as replies:
                async for reply in replies:
                    await stream.write([_bytes_of(reply)])
        except CacheError as error:
            stream.fail(error.code, error.message)

    return Method(handler, awaits=True, streams_replies=method.server_streaming)


def _bytes_of(reply: bytes | Message) -> bytes:
    return reply if isinstance(reply, bytes) else reply.SerializeToString()
