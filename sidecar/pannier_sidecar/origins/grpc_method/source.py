"""Calls the method once for each key. The reply is never parsed."""

import asyncio
from collections.abc import AsyncGenerator, Sequence

import grpc

from pannier_sidecar.cache.model import Code, Record
from pannier_sidecar.config.model import LimitSettings
from pannier_sidecar.config.origin import GrpcMethodOriginSettings
from pannier_sidecar.config.templates import KeyTemplate
from pannier_sidecar.origins.grpc_channel import Channel, Status, is_too_large, translate
from pannier_sidecar.origins.grpc_method.descriptors import read_files, reflect_files, request_type
from pannier_sidecar.origins.grpc_method.request import RequestBuilder
from pannier_sidecar.origins.source import Results, SourceError, largest_value, too_large


class GrpcMethodSource:
    batch_keys = 1

    def __init__(
        self, settings: GrpcMethodOriginSettings, template: KeyTemplate, limits: LimitSettings
    ) -> None:
        self._settings = settings
        self._template = template
        self._limits = limits
        self._channel = Channel(settings, limits.max_message_bytes)
        self._builder: RequestBuilder | None = None
        self._describing = asyncio.Lock()

    async def fetch(self, keys: Sequence[str]) -> Results:
        (key,) = keys
        parts = self._template.parts(key)
        assert parts is not None, "the gateway refuses a key that does not fit"
        request = (self._builder or await self._describe()).build(parts)
        try:
            value = await self._channel.call(self._method, request, parts)
        except grpc.aio.AioRpcError as error:
            if error.code() is Status.NOT_FOUND:
                return {key: Record(None)}
            raise too_large(self._limits) if is_too_large(error) else translate(error) from None
        if len(value) > largest_value(self._limits):
            raise too_large(self._limits)
        return {key: Record(value)}

    def list_keys(self) -> AsyncGenerator[list[str]]:
        raise SourceError(Code.FAILED_PRECONDITION, "a grpc_method origin does not list its keys")

    async def close(self) -> None:
        await self._channel.close()

    def _method(self, raw: grpc.aio.Channel) -> "grpc.aio.UnaryUnaryMultiCallable[bytes, bytes]":
        return raw.unary_unary(f"/{self._settings.method}")

    async def _describe(self) -> RequestBuilder:
        settings = self._settings
        async with self._describing:
            if self._builder is None:
                try:
                    files = (
                        read_files(settings.descriptor_set)
                        if settings.descriptor_set
                        else await reflect_files(self._channel, settings.method)
                    )
                except grpc.aio.AioRpcError as error:
                    raise translate(error) from None
                kind = request_type(files, settings.method)
                self._builder = RequestBuilder(kind, settings.request)
            return self._builder
