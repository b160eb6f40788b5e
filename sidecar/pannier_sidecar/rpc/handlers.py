"""Makes handlers of the API's functions: parses requests, and turns errors into statuses."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

import structlog
from google.protobuf.message import DecodeError, Message

from pannier_sidecar.cache.model import CacheError, Code
from pannier_sidecar.rpc.transport import (
    PREFIX_BYTES,
    Responder,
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
