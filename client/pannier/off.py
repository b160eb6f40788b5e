"""The address `off`: a client that caches nothing and connects to nothing.

Its runtime answers as a sidecar would that forgets each value at once, so the rest of the client,
and whatever is built on it, runs as usual.
"""

from collections.abc import AsyncGenerator
from functools import cache
from typing import Any

from pannier.errors import Unreachable
from pannier.io.runtime import Runtime, Undo, Watch
from pannier.link import BEFORE_EVERYTHING
from pannier.v1 import cache_pb2 as pb

OFF = "off"

_MISS = pb.GetResponse(outcome=pb.OUTCOME_MISS, as_of=BEFORE_EVERYTHING)
_NO_LIMITS = pb.DescribeResponse(max_message_bytes=1 << 62, max_keys_per_call=1 << 62)
_IDLE_SECONDS = 3600


@cache
def turned_off(runtime: type[Runtime]) -> type[Runtime]:
    """The runtime, which still waits in its own way, with no sidecar behind it."""

    class Off(runtime):  # type: ignore[valid-type,misc]
        async def call(
            self,
            method: str,
            request: bytes,
            timeout: float,
            undo: Undo = None,
            watch: Watch = None,
        ) -> Any:
            return _answer(method, request)

        async def stream(
            self, method: str, request: bytes, timeout: float | None
        ) -> AsyncGenerator[bytes]:
            if method == "Watch":
                yield pb.WatchResponse(missed=True).SerializeToString()
                while True:
                    await self.sleep(_IDLE_SECONDS)

    return Off


def _answer(method: str, request: bytes) -> Any:
    match method:
        case "Describe":
            return _NO_LIMITS.SerializeToString()
        case "Get":
            _refuse_lease(pb.GetRequest.FromString(request))
            return _MISS
        case "GetMany":
            _refuse_lease(asked := pb.GetManyRequest.FromString(request))
            return [_MISS] * len(asked.keys)
        case "SetMany":
            count = len(pb.SetManyRequest.FromString(request).sets)
            return pb.SetManyResponse(results=[pb.SetResponse()] * count).SerializeToString()
        case "Add":
            return pb.AddResponse(added=True).SerializeToString()
        case "Increment":
            delta = pb.IncrementRequest.FromString(request).delta
            return pb.IncrementResponse(value=delta).SerializeToString()
    # An empty reply says that nothing was stored and that nothing existed.
    return b""


def _refuse_lease(request: pb.GetRequest | pb.GetManyRequest) -> None:
    """The caller then loads for itself, as it does while a sidecar is away."""
    if request.want_lease:
        raise Unreachable("the cache is off")
