"""Sets, the atomic operations and Invalidate. Each goes on to its end when its caller gives up."""

import asyncio
from collections.abc import Callable
from functools import lru_cache, partial
from math import inf
from typing import Final

from google.protobuf.message import Message

from pannier.v1 import cache_pb2 as pb
from pannier_sidecar.cache.freshness import MAX_TTL
from pannier_sidecar.cache.model import Record
from pannier_sidecar.cache.namespace import Cache
from pannier_sidecar.cache.ports import (
    NAMES_PER_TURN,
    Fleet,
    Invalidation,
    Mode,
    Receipt,
    Token,
    Write,
)
from pannier_sidecar.rpc import replies, requests
from pannier_sidecar.rpc.handlers import continue_after, fail
from pannier_sidecar.rpc.reuse import Grants
from pannier_sidecar.rpc.transport import PREFIX_BYTES, Responder, frame
from pannier_sidecar.tasks import TaskGroup

# About a millisecond of work, after which hits get their turn.
_SETS_PER_TURN: Final = 200


class Writes:
    def __init__(self, cache: Cache, fleet: Fleet, ready: asyncio.Event, grants: Grants) -> None:
        self._cache = cache
        self._limits = cache.context.limits
        self._fleet = fleet
        self._ready = ready
        self._grants = grants
        self._tasks = TaskGroup()

    def set(self, request: pb.SetRequest, now: float, responder: Responder) -> None:
        as_of, is_authoritative = request.as_of, request.authoritative
        write = Write(request.key, _record_in(request, is_original=is_authoritative))
        if is_authoritative:
            if as_of:
                raise requests.invalid("an authoritative Set has no as_of")
            write.mode, write.missed_at = Mode.AUTHORITATIVE, request.missed_at
        elif request.missed_at:
            raise requests.invalid("missed_at is for an authoritative Set; any other takes as_of")
        elif as_of:
            write.mode, write.as_of = Mode.WRITER if request.from_writer else Mode.READER, as_of
        self._write(request.namespace, write, now, responder)

    def set_many(self, request: pb.SetManyRequest, now: float, responder: Responder) -> None:
        name = request.namespace
        self._cache.namespace(name)
        requests.check_count(len(request.sets), self._limits)
        if any(each.namespace not in ("", name) for each in request.sets):
            raise requests.invalid("a Set names another namespace than its SetMany")
        self._set_some(request, _SetManyReply(len(request.sets), responder), 0)

    def _set_some(self, request: pb.SetManyRequest, reply: "_SetManyReply", start: int) -> None:
        """Begins one turn's Sets, and leaves the rest for the next."""
        now, end = self._cache.context.clock(), start + _SETS_PER_TURN
        for index, each in enumerate(request.sets[start:end], start):
            each.namespace, part = request.namespace, _OneOfMany(reply, index)
            try:
                self.set(each, now, part)
            except Exception as error:
                fail(part, error)
        if end < len(request.sets):
            asyncio.get_running_loop().call_soon(self._set_some, request, reply, end)

    def add(self, request: pb.AddRequest, now: float, responder: Responder) -> None:
        record = _record_in(request, is_original=True)
        if record.version or record.no_store:
            raise requests.invalid("an Add's record has no version and no no_store")
        write = Write(request.key, record, Mode.ADD, missed_at=request.missed_at)
        self._write(request.namespace, write, now, responder)

    def increment(self, request: pb.IncrementRequest, now: float, responder: Responder) -> None:
        record = _exact(b"%d" % request.delta, requests.ttl_of(request), may_create=request.create)
        write = Write(request.key, record, Mode.INCREMENT, delta=request.delta)
        self._write(request.namespace, write, now, responder)

    def touch(self, request: pb.TouchRequest, now: float, responder: Responder) -> None:
        write = Write(request.key, _exact(b"", requests.ttl_of(request)), Mode.TOUCH)
        self._write(request.namespace, write, now, responder)

    def delete(self, request: pb.DeleteRequest, now: float, responder: Responder) -> None:
        write = Write(request.key, _exact(b"", None), Mode.DELETE)
        self._write(request.namespace, write, now, responder)

    def invalidate(self, request: pb.InvalidateRequest, now: float, responder: Responder) -> None:
        self._cache.namespace(request.namespace)
        skipped = requests.take_out_invalid(request, self._limits) if request.skip_invalid else []
        if skipped and not (request.keys or request.tags or request.all):
            responder.send(frame(pb.InvalidateResponse(skipped=skipped).SerializeToString()))
            return
        invalidation, is_purge = (
            requests.invalidation_of(request, self._limits),
            request.wait_for_fleet,
        )
        is_long = len(invalidation.keys) + len(invalidation.tags) > NAMES_PER_TURN
        if is_purge or is_long or skipped or not self._grants.opened.is_set():
            work = partial(self._invalidate_in_steps, invalidation, is_purge)
            continue_after(self._tasks, work, partial(_send_receipt, responder, skipped), responder)
        else:
            self._fleet.writer.submit(invalidation, on_end=partial(_on_logged, responder))

    def _write(self, name: str, write: Write, now: float, responder: Responder) -> None:
        if not self._ready.is_set():
            clock = self._cache.context.clock
            continue_after(
                self._tasks,
                self._ready.wait,
                lambda _: self._write(name, write, clock(), responder),
                responder,
            )
            return
        namespace = self._cache.namespace(name)
        requests.check_name("key", write.key, self._limits)
        if limit := namespace.store.broken_limit(write.record):
            namespace.store.stats.not_cached[limit] += 1
            namespace.store.absences.note_record(write.key, limit, write.record, now)
            raise requests.past_limit("the record", limit, namespace.store.limits)
        if write.mode is Mode.ADD or not write.is_atomic:
            namespace.store.stats.set_keys.note(write.key, now)
        namespace.sets.write(write, now, partial(_on_written, responder))

    async def _invalidate_in_steps(self, invalidation: Invalidation, is_purge: bool) -> Receipt:
        await self._grants.opened.wait()
        token = await self._fleet.writer.invalidate(invalidation)
        return await self._fleet.confirmer.purge(token) if is_purge else Receipt(token)


class _SetManyReply:
    """Is sent once each Set has its result."""

    def __init__(self, count: int, responder: Responder) -> None:
        self._results: list[bytes] = [b""] * count
        self._missing = count
        self._responder = responder
        self._send_if_whole()

    def put(self, index: int, result: bytes) -> None:
        self._results[index] = result
        self._missing -= 1
        self._send_if_whole()

    def _send_if_whole(self) -> None:
        if not self._missing:
            self._responder.send(replies.join_results(self._results))


class _OneOfMany:
    """The `Responder` of one of a SetMany's Sets."""

    def __init__(self, reply: _SetManyReply, index: int) -> None:
        self.deadline = inf
        self.on_cancel: Callable[[], object] | None = None
        self._reply = reply
        self._index = index

    def send(self, reply: bytes) -> None:
        self._reply.put(self._index, reply[PREFIX_BYTES:])

    def fail(self, code: int, message: str) -> None:
        result = pb.SetResponse(failure=pb.Failure(code=code, message=message))
        self._reply.put(self._index, result.SerializeToString())


def _record_in(request: pb.SetRequest | pb.AddRequest, *, is_original: bool) -> Record:
    if not request.HasField("record"):
        raise requests.invalid(f"a {request.DESCRIPTOR.name} needs a record")
    return requests.record_of(request.record, is_original=is_original)


def _exact(value: bytes, ttl: float | None, *, may_create: bool = False) -> Record:
    return Record(
        value,
        ttl=ttl,
        no_store=not may_create,
        must_revalidate=True,
        is_exact=True,
        is_original=True,
    )


def _atomic_reply(write: Write, token: str) -> Message:
    match write.mode:
        case Mode.ADD:
            return pb.AddResponse(added=write.outcome == "stored", consistency_token=token)
        case Mode.INCREMENT:
            return pb.IncrementResponse(
                existed=write.existed, value=write.count, consistency_token=token
            )
        case Mode.TOUCH:
            return pb.TouchResponse(
                existed=write.existed,
                consistency_token=token,
                had_no_expiry=write.count > MAX_TTL / 2,
            )
    return pb.DeleteResponse(existed=write.existed, consistency_token=token)


def _on_written(responder: Responder, write: Write) -> None:
    if write.failure is not None:
        fail(responder, write.failure)
    elif write.is_atomic:
        responder.send(frame(_atomic_reply(write, str(write.token or "")).SerializeToString()))
    else:
        responder.send(_set_reply(write.is_applied, write.token))


def _on_logged(responder: Responder, logged: asyncio.Future[Token]) -> None:
    if (error := logged.exception()) is not None:
        fail(responder, error)
    else:
        responder.send(_invalidate_reply(logged.result()))


def _send_receipt(responder: Responder, skipped: list[str], receipt: Receipt) -> None:
    reply = pb.InvalidateResponse(
        consistency_token=str(receipt.token),
        confirmed=receipt.confirmed,
        trust_expired=receipt.trust_expired,
        unconfirmed_regions=receipt.unconfirmed_regions,
        skipped=skipped,
    )
    responder.send(frame(reply.SerializeToString()))


# The calls of one batch share their token, and so their replies.


@lru_cache(maxsize=2)
def _set_reply(is_applied: bool, token: Token | None) -> bytes:
    reply = pb.SetResponse(applied=is_applied, consistency_token=str(token or ""))
    return frame(reply.SerializeToString())


@lru_cache(maxsize=1)
def _invalidate_reply(token: Token) -> bytes:
    return frame(pb.InvalidateResponse(consistency_token=str(token)).SerializeToString())
