"""An origin that implements `pannier.v1.OriginService`."""

from collections.abc import Mapping, Sequence
from typing import Final

import grpc

from pannier.v1 import cache_pb2, origin_pb2
from pannier.v1.origin_pb2_grpc import OriginServiceStub
from pannier_sidecar.cache.freshness import MAX_TTL
from pannier_sidecar.cache.model import Code, Record
from pannier_sidecar.cache.ports import OnPage, Written
from pannier_sidecar.config.origin_settings import GrpcOriginSettings
from pannier_sidecar.config.settings import LimitSettings
from pannier_sidecar.origins.grpc_channel import (
    LOAD_CODES,
    WRITE_CODES,
    Channel,
    Status,
    is_too_large,
    key_failure,
    translate,
)
from pannier_sidecar.origins.source import (
    Results,
    Source,
    SourceError,
    Versions,
    largest_value,
    too_large,
)

_FIELD_OVERHEAD_BYTES: Final = 8


class GrpcSource(Source):
    def __init__(self, namespace: str, settings: GrpcOriginSettings, limits: LimitSettings) -> None:
        self._namespace = namespace
        self._limits = limits
        self.write_batch_keys = settings.max_batch_keys
        key_bytes = limits.max_key_bytes + _FIELD_OVERHEAD_BYTES
        self._max_batch_keys = min(settings.max_batch_keys, largest_value(limits) // key_bytes)
        self.batch_keys = max(1, self._max_batch_keys)
        # The largest value must fit together with its key and its tags.
        max_reply_bytes = limits.max_message_bytes + (limits.max_tags_per_record + 1) * key_bytes
        self._channel = Channel(settings, max_reply_bytes)

    async def fetch(self, keys: Sequence[str]) -> Results:
        request = origin_pb2.LoadRequest(namespace=self._namespace, keys=keys)
        try:
            reply = await self._channel.call(lambda raw: OriginServiceStub(raw).Load, request)
        except grpc.aio.AioRpcError as error:
            if is_too_large(error):
                self.batch_keys = max(1, min(self.batch_keys, len(keys) // 2))
                raise too_large(self._limits, may_split=True) from None
            raise translate(error) from None
        # Aim the next reply at half the limit, if its values are like these.
        fitting = len(keys) * self._limits.max_message_bytes // (2 * reply.ByteSize() + 1)
        self.batch_keys = max(1, min(self._max_batch_keys, fitting))
        return self._results(keys, reply)

    async def store(self, records: Mapping[str, Record]) -> Versions:
        encoded = {key: _encode(record) for key, record in records.items()}
        request = origin_pb2.StoreRequest(namespace=self._namespace, records=encoded)
        try:
            reply = await self._channel.call(lambda raw: OriginServiceStub(raw).Store, request)
        except grpc.aio.AioRpcError as error:
            raise _write_failure(error) from None
        return {key: _written(key, reply) for key in records}

    async def list_keys(self, on_page: OnPage) -> None:
        request = origin_pb2.ListKeysRequest(namespace=self._namespace)
        try:
            await self._channel.stream(
                lambda raw: OriginServiceStub(raw).ListKeys,
                request,
                lambda page: on_page(list(page.keys)),
            )
        except grpc.aio.AioRpcError as error:
            raise translate(error) from None

    async def close(self) -> None:
        await self._channel.close()

    def _results(self, keys: Sequence[str], reply: origin_pb2.LoadResponse) -> Results:
        results: dict[str, Record | SourceError] = {}
        find, largest = reply.records.get, largest_value(self._limits)
        not_found = set(reply.not_found)
        for key in keys:
            if (record := find(key)) is None:
                results[key] = Record(None) if key in not_found else _left_out()
            elif len(value := record.value) > largest:
                results[key] = too_large(self._limits)
            else:
                ttl = MAX_TTL if record.no_expiry else record.ttl_ms / 1000 or None
                found = Record(value, record.version, tuple(record.tags[:]), ttl)
                found.no_store = record.no_store
                found.is_exact = found.must_revalidate = record.exact_ttl
                results[key] = found
        for key in reply.failures:
            if key in results:
                results[key] = key_failure("could not load", reply.failures[key], LOAD_CODES)
        return results


def _left_out() -> SourceError:
    return SourceError(Code.UNAVAILABLE, "the origin's reply left the key out")


def _encode(record: Record) -> cache_pb2.CacheRecord:
    return cache_pb2.CacheRecord(
        value=record.value or b"",
        version=record.version,
        tags=record.tags,
        ttl_ms=round((record.ttl or 0) * 1000),
        no_store=record.no_store,
    )


def _written(key: str, reply: origin_pb2.StoreResponse) -> Written | SourceError:
    if key in reply.failures:
        return key_failure("did not store", reply.failures[key], WRITE_CODES)
    if key in reply.versions:
        tags = tuple(reply.tags[key].names) if key in reply.tags else None
        return Written(reply.versions[key], tags)
    return _left_out()


def _write_failure(error: grpc.aio.AioRpcError) -> SourceError:
    if is_too_large(error):
        message = "the record is larger than the origin accepts"
        return SourceError(Code.INVALID_ARGUMENT, message, may_split=True)
    if error.code() is Status.UNIMPLEMENTED:
        return SourceError(Code.FAILED_PRECONDITION, "the origin does not implement Store")
    failure = translate(error, WRITE_CODES)
    if failure.code in (Code.INVALID_ARGUMENT, Code.FAILED_PRECONDITION):
        failure.may_split = True
    return failure
