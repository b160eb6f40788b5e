"""An origin that is any unary gRPC method."""

import asyncio
import base64
import re
from collections.abc import Iterable, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

import grpc
from google.protobuf import json_format, message_factory
from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest, ServerReflectionResponse

from pannier_sidecar.cache.model import Code, Record
from pannier_sidecar.config.origin_settings import GrpcMethodOriginSettings
from pannier_sidecar.config.settings import LimitSettings
from pannier_sidecar.config.templates import KeyTemplate, fill, placeholders
from pannier_sidecar.origins.grpc_channel import Channel, Status, is_too_large, translate
from pannier_sidecar.origins.source import Results, Source, SourceError, largest_value, too_large

# Finds a method's request type, in a descriptor set or by asking the server.


# The two versions have the same messages, and many servers offer only one.
_REFLECTION = "/grpc.reflection.{}.ServerReflection/ServerReflectionInfo"
_VERSIONS = ("v1", "v1alpha")


def wrong(message: str) -> SourceError:
    return SourceError(Code.FAILED_PRECONDITION, message)


def read_files(path: Path) -> Iterable[FileDescriptorProto]:
    try:
        return FileDescriptorSet.FromString(path.read_bytes()).file
    except (OSError, DecodeError):
        raise wrong("origin.descriptor_set is not a readable FileDescriptorSet") from None


async def reflect_files(channel: Channel, method: str) -> Iterable[FileDescriptorProto]:
    """The service's file and all that it imports. Raises AioRpcError if the server is away."""
    for version in _VERSIONS:
        try:
            async with channel.use() as raw:
                return await _reflect(raw, channel.metadata(), version, method.partition("/")[0])
        except grpc.aio.AioRpcError as error:
            if error.code() is not Status.UNIMPLEMENTED:
                raise
    raise wrong("the origin offers no reflection: set origin.descriptor_set")


async def _reflect(
    raw: grpc.aio.Channel, metadata: tuple[tuple[str, str], ...], version: str, service: str
) -> list[FileDescriptorProto]:
    # Each question is a call of its own. On a stream of requests, grpcio reports INTERNAL in place
    # of the origin's status if the call ends before a request is written.
    ask = raw.unary_stream(
        _REFLECTION.format(version),
        ServerReflectionRequest.SerializeToString,
        ServerReflectionResponse.FromString,
    )
    files: dict[str, FileDescriptorProto] = {}
    question = ServerReflectionRequest(file_containing_symbol=service)
    asked: set[str] = set()
    while True:
        call = ask(question, metadata=metadata)
        try:
            async for answer in call:
                for data in answer.file_descriptor_response.file_descriptor_proto:
                    file = FileDescriptorProto.FromString(data)
                    files[file.name] = file
        finally:
            call.cancel()
        missing = {name for file in files.values() for name in file.dependency} - {*files, *asked}
        if not missing:
            return list(files.values())
        question = ServerReflectionRequest(file_by_filename=min(missing))
        asked.add(question.file_by_filename)


def request_type(files: Iterable[FileDescriptorProto], method: str) -> Descriptor:
    service_name, _, name = method.partition("/")
    try:
        service = _pool_of(files).FindServiceByName(service_name)
    except KeyError:
        raise wrong(f"origin.method: the service {service_name} was not found") from None
    if (found := service.methods_by_name.get(name)) is None:
        known = ", ".join(service.methods_by_name)
        raise wrong(f"origin.method: {service_name} has no method {name}; it has {known}")
    if found.client_streaming or found.server_streaming:
        raise wrong(f"origin.method: {method} streams, and only a unary method can be an origin")
    kind: Descriptor = found.input_type
    return kind


def _pool_of(files: Iterable[FileDescriptorProto]) -> DescriptorPool:
    pool, by_name = DescriptorPool(), {file.name: file for file in files}
    imports = {name: file.dependency for name, file in by_name.items()}
    try:
        for name in TopologicalSorter(imports).static_order():
            if name not in by_name:
                raise wrong(
                    f"the origin's descriptors lack {name}: "
                    "make origin.descriptor_set with protoc --include_imports"
                )
            pool.Add(by_name[name])
    except (TypeError, CycleError) as error:
        raise wrong(f"the origin's descriptors are not valid: {error}") from None
    return pool


# Builds a method's request from a key's parts.


_INTEGERS = (
    FieldDescriptor.CPPTYPE_INT32,
    FieldDescriptor.CPPTYPE_INT64,
    FieldDescriptor.CPPTYPE_UINT32,
    FieldDescriptor.CPPTYPE_UINT64,
)
# One spelling, or an invalidation of 7 would leave 007 cached.
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,19}")


class RequestBuilder:
    """Text becomes a field's value as in protobuf's JSON form, except that bytes are the text's."""

    def __init__(self, kind: Descriptor, templates: Mapping[str, str]) -> None:
        self._message = message_factory.GetMessageClass(kind)
        self._fields = [(path, _find(kind, path), text) for path, text in templates.items()]
        for path, fields, text in self._fields:
            if not placeholders(text) and not self._set(self._message(), fields, text):
                raise wrong(f"origin.request.{path}: is not a value of the field's type")

    def build(self, parts: Mapping[str, str]) -> bytes:
        message = self._message()
        for path, fields, template in self._fields:
            if not self._set(message, fields, fill(template, parts)):
                problem = f"the key does not fit the type of the request's field {path}"
                raise SourceError(Code.INVALID_ARGUMENT, problem)
        data: bytes = message.SerializePartialToString()
        return data

    @staticmethod
    def _set(message: Any, fields: list[FieldDescriptor], text: str) -> bool:
        leaf = fields[-1]
        value: Any = text
        if leaf.cpp_type in _INTEGERS and not _INTEGER.fullmatch(text):
            return False
        if leaf.type == FieldDescriptor.TYPE_BYTES:
            value = base64.b64encode(text.encode()).decode()
        elif leaf.type == FieldDescriptor.TYPE_BOOL:
            value = {"true": True, "false": False}.get(text, text)
        try:
            for field in fields[:-1]:
                message = getattr(message, field.name)
            json_format.ParseDict({leaf.name: [value] if leaf.is_repeated else value}, message)
        except json_format.ParseError:
            return False
        return True


def _find(kind: Descriptor, path: str) -> list[FieldDescriptor]:
    fields: list[FieldDescriptor] = []
    for name in path.split("."):
        if fields:
            if fields[-1].message_type is None or fields[-1].is_repeated:
                raise wrong(f"origin.request.{path}: {fields[-1].name} is not a single message")
            kind = fields[-1].message_type
        if (field := kind.fields_by_name.get(name)) is None:
            known = ", ".join(kind.fields_by_name)
            raise wrong(f"origin.request.{path}: {kind.full_name} has no {name}; it has {known}")
        fields.append(field)
    return fields


# Calls the method once for each key. The reply is never parsed.


class GrpcMethodSource(Source):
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
