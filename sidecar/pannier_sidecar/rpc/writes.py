"""Set, the atomic operations and Invalidate. Each goes on to its end when its caller gives up."""

import asyncio
from functools import lru_cache, partial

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
from pannier_sidecar.rpc import requests
from pannier_sidecar.rpc.handlers import continue_after, fail
from pannier_sidecar.rpc.reuse import Grants
from pannier_sidecar.rpc.transport import Responder, frame
from pannier_sidecar.tasks import TaskGroup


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
        invalidation, is_purge = (
            requests.invalidation_of(request, self._limits),
            request.wait_for_fleet,
        )
        is_long = len(invalidation.keys) + len(invalidation.tags) > NAMES_PER_TURN
        if is_purge or is_long or not self._grants.opened.is_set():
            work = partial(self._invalidate_in_steps, invalidation, is_purge)
            continue_after(self._tasks, work, partial(_send_receipt, responder), responder)
        else:
            self._fleet.submit(invalidation).add_done_callback(partial(_on_logged, responder))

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
        namespace.sets.write(write, now, partial(_on_written, responder))

    async def _invalidate_in_steps(self, invalidation: Invalidation, is_purge: bool) -> Receipt:
        await self._grants.opened.wait()
        token = await self._fleet.invalidate(invalidation)
        return await self._fleet.purge(token) if is_purge else Receipt(token)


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
    elif write.mode.is_atomic:
        responder.send(frame(_atomic_reply(write, str(write.token or "")).SerializeToString()))
    else:
        responder.send(_set_reply(write.is_applied, write.token))


def _on_logged(responder: Responder, logged: asyncio.Future[Token]) -> None:
    if (error := logged.exception()) is not None:
        fail(responder, error)
    else:
        responder.send(_invalidate_reply(logged.result()))


def _send_receipt(responder: Responder, receipt: Receipt) -> None:
    reply = pb.InvalidateResponse(
        consistency_token=str(receipt.token),
        confirmed=receipt.confirmed,
        trust_expired=receipt.trust_expired,
        unconfirmed_regions=receipt.unconfirmed_regions,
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
