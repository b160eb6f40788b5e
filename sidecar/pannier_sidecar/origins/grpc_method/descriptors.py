"""Finds a method's request type, in a descriptor set or by asking the server."""

from collections.abc import Iterable
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import grpc
from google.protobuf.descriptor import Descriptor
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest, ServerReflectionResponse

from pannier_sidecar.cache.model import Code
from pannier_sidecar.origins.grpc_channel import Channel, Status
from pannier_sidecar.origins.source import SourceError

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
    ask = raw.stream_stream(
        _REFLECTION.format(version),
        ServerReflectionRequest.SerializeToString,
        ServerReflectionResponse.FromString,
    )
    files: dict[str, FileDescriptorProto] = {}
    questions = [ServerReflectionRequest(file_containing_symbol=service)]
    asked: set[str] = set()
    while questions:
        call = ask(iter(questions), metadata=metadata)
        try:
            async for answer in call:
                for data in answer.file_descriptor_response.file_descriptor_proto:
                    file = FileDescriptorProto.FromString(data)
                    files[file.name] = file
        finally:
            call.cancel()
        missing = {name for file in files.values() for name in file.dependency} - {*files, *asked}
        questions = [ServerReflectionRequest(file_by_filename=name) for name in missing]
        asked |= missing
    return list(files.values())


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
