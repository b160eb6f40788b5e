"""Get and GetMany. A hit is answered inside the socket callback, with no task and no encoding."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Final
from zlib import crc32

from google.protobuf.message import DecodeError

from pannier.v1 import cache_pb2 as pb
from pannier_sidecar.cache.callers import BatchCall
from pannier_sidecar.cache.flight import Call
from pannier_sidecar.cache.model import NEVER, Answer, Entry, ReadOptions
from pannier_sidecar.cache.namespace import Cache, Namespace
from pannier_sidecar.cache.ports import Fleet
from pannier_sidecar.cache.store import Store
from pannier_sidecar.rpc import replies, requests
from pannier_sidecar.rpc.handlers import continue_after, direct_handler
from pannier_sidecar.rpc.reuse import Grants
from pannier_sidecar.rpc.transport import PREFIX_BYTES, Responder, frame
from pannier_sidecar.tasks import TaskGroup

_parse_get: Final = pb.GetRequest.FromString
_PLAIN: Final = ReadOptions()
# A longer value is not copied on its way into a GetMany's reply.
_COPIED_BYTES: Final = 2048
MAX_UNDECODABLE_PER_KEY: Final = 4

Results = list[bytes | memoryview]
Grant = Callable[[Store, str, bytes], bytes]
"""Gives the bytes that let a near cache reuse a key's reply."""
# How GetRequest's first two fields begin, and the longest length that protobuf writes in one byte.
_NAMESPACE_TAG: Final = 0x0A
_KEY_TAG: Final = 0x12
ONE_BYTE_LENGTH: Final = 127


class Reads:
    def __init__(self, cache: Cache, fleet: Fleet, ready: asyncio.Event, grants: Grants) -> None:
        self._cache = cache
        self._namespaces = cache.namespaces
        self._limits = cache.context.limits
        self._clock = cache.context.clock
        self._fleet = fleet
        self._ready = ready
        self._grants = grants
        self._tasks = TaskGroup()
        self._max_key_bytes = self._limits.max_key_bytes
        self._parse_and_get = direct_handler(pb.GetRequest, self.get)

    def hit(self, framed: bytes, now: float) -> bytes | None:
        """The reply to a Get that is a plain L1 hit. Any other goes on to `get`."""
        if key_at := plain_key_at(framed, PREFIX_BYTES, len(framed)):
            return self._plain_hit(framed, PREFIX_BYTES, key_at, len(framed), now)
        try:
            request = _parse_get(framed[PREFIX_BYTES:])
        except DecodeError:
            return None
        return self.hit_for(request, now)

    def hit_in(self, data: bytes, start: int, end: int, now: float) -> bytes | None:
        """Like `hit`, for a request inside other data. It answers only the usual Get."""
        key_at = plain_key_at(data, start, end)
        return self._plain_hit(data, start, key_at, end, now) if key_at else None

    def _plain_hit(
        self, data: bytes, start: int, key_at: int, end: int, now: float
    ) -> bytes | None:
        try:
            name, key = data[start + 2 : key_at - 2].decode(), data[key_at:end].decode()
        except UnicodeDecodeError:
            return None
        namespace = self._namespaces.get(name)
        return None if namespace is None else namespace.hit(key, now)

    def get_framed(self, framed: bytes, now: float, responder: Responder) -> None:
        needs_no_check = (
            len(framed) <= self._max_key_bytes and framed.isascii() and self._ready.is_set()
        )
        key_at = plain_key_at(framed, PREFIX_BYTES, len(framed)) if needs_no_check else 0
        if key_at and (
            namespace := self._namespaces.get(framed[PREFIX_BYTES + 2 : key_at - 2].decode())
        ):
            self._get(namespace, framed[key_at:].decode(), None, responder, _PLAIN, now)
        else:
            self._parse_and_get(framed, now, responder)

    def hit_for(self, request: pb.GetRequest, now: float) -> bytes | None:
        namespace = self._namespaces.get(request.namespace)
        if namespace is None or request.consistency_token or request.no_admit:
            return None
        is_choosy = request.required_tag or request.undecodable
        reply = None if is_choosy else namespace.hit(request.key, now)
        if reply is None or not request.want_reuse:
            return reply
        store, near_hits = namespace.store, request.near_hits
        store.stats.near_hits += near_hits + request.other_near_hits
        terms = self._grants.grant(store, request.key, reply, near_hits)
        return frame(reply[PREFIX_BYTES:] + terms)

    def get(self, request: pb.GetRequest, now: float, responder: Responder) -> None:
        namespace, key = self._cache.namespace(request.namespace), request.key
        if request.want_reuse:
            namespace.store.stats.near_hits += request.near_hits + request.other_near_hits
        requests.check_name("key", key, self._limits)
        options, grant = self._options_of(request, namespace), None
        if tag := request.required_tag:
            requests.check_name("tag", tag, self._limits)
            if namespace.store.origin is not None:
                raise requests.invalid("required_tag is for a namespace with no origin")
            options = replace(options, required_tag=tag)
        if request.want_reuse and options.admit:
            grant = partial(self._grants.grant, near_hits=request.near_hits)
        if request.consistency_token or not self._ready.is_set():
            read = partial(self._get, namespace, key, grant, responder)
            self._when_current(request, options, read, responder)
        else:
            self._get(namespace, key, grant, responder, options, now)

    def get_many(self, request: pb.GetManyRequest, now: float, responder: Responder) -> None:
        namespace = self._cache.namespace(request.namespace)
        requests.check_count(len(request.keys), self._limits)
        if request.want_reuse:
            near_hits = sum(request.near_hits[: len(request.keys)])
            namespace.store.stats.near_hits += near_hits + request.other_near_hits
        read = partial(self._get_many, namespace, request, responder)
        self._when_current(request, self._options_of(request, namespace), read, responder)

    def _options_of(
        self, request: pb.GetRequest | pb.GetManyRequest, namespace: Namespace
    ) -> ReadOptions:
        options = requests.options_of(request)
        if not request.undecodable:
            return options
        if namespace.store.origin is not None:
            raise requests.invalid("undecodable is for a namespace with no origin")
        if len(request.undecodable) > MAX_UNDECODABLE_PER_KEY * self._limits.max_keys_per_call:
            raise requests.past_limit("undecodable", "max_keys_per_call", self._limits)
        return replace(options, cannot_decode=partial(_is_among, frozenset(request.undecodable)))

    def _when_current(
        self,
        request: pb.GetRequest | pb.GetManyRequest,
        options: ReadOptions,
        read: Callable[[ReadOptions, float], None],
        responder: Responder,
    ) -> None:
        """Reads once the sidecar has started, and has applied the change that the token names."""
        token = requests.token_of(text) if (text := request.consistency_token) else None
        if self._ready.is_set() and (token is None or self._fleet.confirmer.has_passed(token)):
            read(options, self._clock())
            return

        async def catch_up() -> float:
            await self._ready.wait()
            return NEVER if token is None else await self._fleet.confirmer.catch_up(token)

        def then(not_before: float) -> None:
            # A reload may have removed the namespace, which then heard no more invalidations.
            self._cache.namespace(request.namespace)
            read(replace(options, not_before=not_before), self._clock())

        responder.on_cancel = continue_after(self._tasks, catch_up, then, responder).cancel

    def _get(
        self,
        namespace: Namespace,
        key: str,
        grant: Grant | None,
        responder: Responder,
        options: ReadOptions,
        now: float,
    ) -> None:
        call = _Get(namespace, options, now, responder, grant)
        responder.on_cancel = call.cancel
        namespace.reader.read(call, key, now)

    def _get_many(
        self,
        namespace: Namespace,
        request: pb.GetManyRequest,
        responder: Responder,
        options: ReadOptions,
        now: float,
    ) -> None:
        keys, max_bytes = request.keys[:], self._limits.max_message_bytes
        near_hits = requests.near_hits_of(request, keys)
        results: Results = [b""] * len(keys)
        room = max_bytes
        if options.admit and options.not_before == NEVER and options.cannot_decode is None:
            room = self._take_hits(namespace, keys, near_hits, results, now)
        if all(results):
            responder.send(_reply_of(results, max_bytes))
            return
        missed = list({key: None for key, result in zip(keys, results, strict=True) if not result})
        # A key that was a hit has passed this check before.
        requests.check_names("key", missed, self._limits)
        call = _GetMany(
            namespace.store,
            options,
            now,
            len(missed),
            deadline=responder.deadline,
            room=room,
            held_bytes=requests.memory_of(request) + max_bytes - room,
        )
        call.send = partial(self._send_many, namespace, keys, near_hits, results, responder)
        responder.on_cancel = partial(namespace.reader.cancel, call)
        namespace.reader.read_many(call, missed)

    def _take_hits(
        self,
        namespace: Namespace,
        keys: list[str],
        near_hits: dict[str, int],
        results: Results,
        now: float,
    ) -> int:
        """Puts the hits' results in their places. Returns the room that is left in the reply."""
        room = self._limits.max_message_bytes
        for index, key in enumerate(keys):
            if (reply := namespace.hit(key, now)) is None:
                continue
            if (size := len(reply)) > room:
                results[index] = replies.NO_ROOM_RESULT
                continue
            room -= size
            if near_hits:
                terms = self._grants.grant(namespace.store, key, reply, near_hits[key])
                results[index] = reply[PREFIX_BYTES:] + terms
            else:
                results[index] = (reply if size < _COPIED_BYTES else memoryview(reply))[
                    PREFIX_BYTES:
                ]
        return room

    def _send_many(
        self,
        namespace: Namespace,
        keys: list[str],
        near_hits: dict[str, int],
        results: Results,
        responder: Responder,
        answers: dict[str, Answer],
    ) -> None:
        store, encoded = namespace.store, {}
        for key, answer in answers.items():
            if answer.error is not None:
                encoded[key] = replies.failed_result(answer.error)
            elif near_hits:
                grant = partial(self._grants.grant, near_hits=near_hits[key])
                encoded[key] = _encode(store, key, answer, grant)
            else:
                encoded[key] = _encode(store, key, answer, None)
        results = [result or encoded[key] for key, result in zip(keys, results, strict=True)]
        responder.send(_reply_of(results, self._limits.max_message_bytes))
        # A lease that came with a value might not have fitted.
        for key, result in zip(keys, results, strict=True):
            if result is replies.NO_ROOM_RESULT and key in answers and answers[key].lease:
                namespace.reader.give_back(key, answers[key].lease)


class _Get(Call):
    def __init__(
        self,
        namespace: Namespace,
        options: ReadOptions,
        now: float,
        responder: Responder,
        grant: Grant | None,
    ) -> None:
        super().__init__(namespace.store, options, now, responder.deadline)
        self.responder = responder
        self.grant = grant
        self.leased: tuple[str, bytes] | None = None
        self._reader = namespace.reader

    def cancel(self) -> None:
        self._reader.cancel(self)

    def take(self, key: str, answer: Answer) -> None:
        entry, lease, error = answer.entry, answer.lease, answer.error
        if error is not None:
            self.responder.fail(error.code, error.message)
        elif entry is None or answer.stale or lease or self.grant is not None:
            self.leased = (key, lease) if lease else None
            self.responder.send(frame(_encode(self.store, key, answer, self.grant)))
        else:
            self.responder.send(entry.reply[:-1] + replies.TIER_BYTES[answer.served])

    def abandon(self) -> list[tuple[str, bytes]]:
        """Returns the leases that the caller will never see.

        On a stream, a read can be cancelled while its answer waits to be sent.
        """
        return [self.leased] if self.leased else []


class _GetMany(BatchCall):
    send: Callable[[dict[str, Answer]], None]

    def finish(self) -> None:
        self.send(self.answers)


def _is_among(checksums: frozenset[int], entry: Entry) -> bool:
    return entry.found and crc32(replies.value_of(entry.reply)) in checksums


def _encode(store: Store, key: str, answer: Answer, grant: Grant | None) -> bytes:
    encoded = replies.encode_answer(answer, store.settings.lease_ttl, store.trust)
    if grant is None or answer.entry is None or answer.stale or answer.lease:
        return encoded
    return encoded + grant(store, key, answer.entry.reply)


def _reply_of(results: Results, max_bytes: int) -> bytes:
    """Replaces in `results` those that do not fit."""
    # A result's header has at most six bytes.
    if sum(map(len, results)) + 6 * len(results) > max_bytes:
        results[:] = replies.fit(results, max_bytes)
    return replies.join_results(results)


def plain_key_at(data: bytes, start: int, end: int) -> int:
    """Recognises the usual Get: a short namespace, a short key, and nothing else.

    Returns where its key begins, or 0 if protobuf has to read it, which takes far longer.
    """
    if start + 2 > end or data[start] != _NAMESPACE_TAG or data[start + 1] > ONE_BYTE_LENGTH:
        return 0
    key_at = start + 4 + data[start + 1]
    if not 0 < end - key_at <= ONE_BYTE_LENGTH:
        return 0
    return key_at if data[key_at - 2] == _KEY_TAG and data[key_at - 1] == end - key_at else 0
