import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.resources import files

import grpc
import pytest
from google.protobuf import descriptor_pool, message_factory, text_format
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from grpc_reflection.v1alpha import reflection, reflection_pb2
from grpc_tools import protoc

from pannier_sidecar.cache.model import Code, Record
from tests.origins.checks import failure_of, load, load_all, load_once_it_works
from tests.support.waiting import free_port

PROTO = """
syntax = "proto3";
package shop;
import "google/protobuf/empty.proto";
import "google/protobuf/field_mask.proto";
service Shop {
  rpc Find(Query) returns (Query);
  rpc Watch(google.protobuf.Empty) returns (stream Query);
}
message Query {
  message Item { int32 id = 1; bytes code = 2; }
  enum View { SHORT = 0; FULL = 1; }
  string name = 1;
  Item item = 2;
  View view = 3;
  bool deleted = 4;
  repeated string labels = 5;
  google.protobuf.FieldMask mask = 6;
}
"""


@pytest.fixture
def descriptor_set(tmp_path):
    (tmp_path / "shop.proto").write_text(PROTO)
    folders = [f"-I{tmp_path}", f"-I{files('grpc_tools') / '_proto'}"]
    for name, options in (("shop.pb", ["--include_imports"]), ("bare.pb", [])):
        assert protoc.main(["", *folders, *options, f"-o{tmp_path / name}", "shop.proto"]) == 0
    return tmp_path / "shop.pb"


@pytest.fixture
def pool(descriptor_set):
    pool = descriptor_pool.DescriptorPool()
    for file in FileDescriptorSet.FromString(descriptor_set.read_bytes()).file:
        pool.Add(file)
    return pool


@pytest.fixture
def query_type(pool):
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("shop.Query"))


@pytest.fixture
def serve_shop(stack, pool, query_type):
    """`Find` echoes its request, with the header x-tenant as one more label."""

    async def find(data, context):
        query = query_type.FromString(data)
        if query.name in grpc.StatusCode.__members__:
            await context.abort(grpc.StatusCode[query.name], "secret")
        query.labels.extend(v for name, v in context.invocation_metadata() if name == "x-tenant")
        return query.SerializeToString()

    async def describe(version, questions, context):
        """As v1, it answers with one file, so that each import must be asked for."""
        servicer = reflection.aio.ReflectionServicer(["shop.Shop"], pool)
        async for answer in servicer.ServerReflectionInfo(questions, context):
            if version == "v1":
                del answer.file_descriptor_response.file_descriptor_proto[1:]
            yield answer

    async def serve_shop(version="v1alpha", port=0):
        server = grpc.aio.server()
        services = {"shop.Shop": {"Find": grpc.unary_unary_rpc_method_handler(find)}}
        services[f"grpc.reflection.{version}.ServerReflection"] = {
            "ServerReflectionInfo": grpc.stream_stream_rpc_method_handler(
                partial(describe, version),
                reflection_pb2.ServerReflectionRequest.FromString,
                reflection_pb2.ServerReflectionResponse.SerializeToString,
            )
        }
        server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(*service) for service in services.items()]
        )
        port = server.add_insecure_port(f"127.0.0.1:{port}")
        await server.start()
        stack.push_async_callback(server.stop, None)
        return f"127.0.0.1:{port}"

    return serve_shop


def method(target, **more):
    request = {"name": "{key}"}
    return {
        "type": "grpc_method",
        "target": target,
        "method": "shop.Shop/Find",
        "request": request,
        **more,
    }


@pytest.mark.parametrize("version", ["v1", "v1alpha", "none"])
async def test_a_key_fills_the_request_and_the_reply_is_the_value(
    world, serve_shop, descriptor_set, query_type, version
):
    request = {
        "name": "shops/{tenant}",
        "item.id": "{id}",
        "item.code": "{tenant}",
        "view": "FULL",
        "deleted": "true",
        "labels": "{id}",
        "mask": "name,view",
    }
    origin = method(await serve_shop(version), request=request, headers={"X-Tenant": "{tenant}"})
    if version == "none":
        origin["descriptor_set"] = descriptor_set
    sidecar = await world.sidecar(origin=origin, namespace={"key": "{tenant}/{id}"})
    expected = """name: "shops/é" item {id: 7 code: "é"} view: FULL deleted: true
        labels: ["7", "%C3%A9"] mask {paths: ["name", "view"]}"""
    assert query_type.FromString(await sidecar.value("é/7")) == text_format.Parse(
        expected, query_type()
    )


async def test_only_not_found_means_not_found(gateway_to, serve_shop):
    gateway = gateway_to(**method(await serve_shop()), limits={"max_message_bytes": 2000})
    empty, missing, denied, large = await load_all(
        gateway, ["", "NOT_FOUND", "PERMISSION_DENIED", "x" * 3000]
    )
    assert (missing, empty.code) == (Record(None), Code.INVALID_ARGUMENT)
    assert denied.message == "the call to the origin ended with PERMISSION_DENIED"
    assert "max_message_bytes" in large.message


async def test_a_key_that_is_no_value_of_its_field_is_refused(gateway_to, serve_shop):
    gateway = gateway_to(**method(await serve_shop(), request={"item.id": "{key}"}))
    fitting, *misfits = await load_all(gateway, ["-7", "x", "007", "1e3", "2147483648"])
    assert fitting.value
    assert {(error.code, "item.id" in error.message) for error in misfits} == {
        (Code.INVALID_ARGUMENT, True)
    }


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"method": "shop.Store/Find"}, "service shop.Store was not found"),
        ({"method": "/shop.Shop/Fnd"}, "no method Fnd; it has Find, Watch"),
        ({"method": "shop.Shop/Watch"}, "streams"),
        ({"request": {"item.di": "{key}"}}, "shop.Query.Item has no di; it has id, code"),
        ({"request": {"name.id": "{key}"}}, "name is not a single message"),
        ({"request": {"name": "{key}", "view": "LONG"}}, "origin.request.view"),
    ],
)
async def test_wrong_settings_are_reported_by_name(gateway_to, serve_shop, change, named):
    error = await failure_of(load(gateway_to(**method(await serve_shop(), **change)), "k"))
    assert error.code is Code.FAILED_PRECONDITION
    assert named in error.message


async def test_missing_descriptors_are_explained(gateway_to, serve_shop, descriptor_set):
    target = await serve_shop("none")
    for file, named in {
        None: "set origin.descriptor_set",
        descriptor_set.with_name("bare.pb"): "--include_imports",
        descriptor_set.with_name("shop.proto"): "not a readable FileDescriptorSet",
    }.items():
        gateway = gateway_to(**method(target, descriptor_set=file))
        assert named in (await failure_of(load(gateway, "k"))).message


async def test_an_origin_that_starts_late_is_described_then(gateway_to, serve_shop):
    port = free_port()
    gateway = gateway_to(**method(f"127.0.0.1:{port}"))
    assert "cannot connect" in (await failure_of(load(gateway, "k"))).message
    await serve_shop(port=port)
    assert (await load_once_it_works(gateway, "k")).value == b"\n\x01k"


async def test_a_busy_sidecar_hears_that_a_version_of_reflection_is_missing(gateway_to):
    """The origin has threads of its own, so it refuses a call between two turns of the loop."""
    server, loop = grpc.server(ThreadPoolExecutor(1)), asyncio.get_running_loop()
    target = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()

    def stay_busy():
        nonlocal busy
        time.sleep(0.005)
        busy = loop.call_soon(stay_busy)

    busy = loop.call_soon(stay_busy)
    try:
        failure = await failure_of(load(gateway_to(**method(target)), "k"))
    finally:
        busy.cancel()
        server.stop(None)
    assert "offers no reflection" in failure.message
