"""A gRPC origin that hands each load and write to its namespace's workload."""

import asyncio
from time import monotonic

import grpc

from pannier.v1 import cache_pb2 as pb
from pannier.v1 import origin_pb2, origin_pb2_grpc

SLOW_SHARE = 0.15
LONGEST_LOAD = 0.15


async def dawdle(random):
    """Some loads and writes are slow, so that changes overtake them."""
    if random.random() < SLOW_SHARE:
        await asyncio.sleep(random.uniform(0, LONGEST_LOAD))


class Source(origin_pb2_grpc.OriginServiceServicer):
    def __init__(self, history, random):
        self.workloads = {}
        self._history, self._random = history, random

    async def start(self, world):
        server = grpc.aio.server()
        origin_pb2_grpc.add_OriginServiceServicer_to_server(self, server)
        self._port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        world.push_async_callback(server.stop, 0)
        return self

    def settings(self, **more):
        return {"type": "grpc", "target": f"127.0.0.1:{self._port}", "timeout": 20, **more}

    async def Load(self, request, context):
        workload, reply = self.workloads[request.namespace], origin_pb2.LoadResponse()
        for key in request.keys:
            if key in workload.terms.failing_keys and self._random.random() < 0.5:
                reply.failures[key].CopyFrom(pb.Failure(code=grpc.StatusCode.UNAVAILABLE.value[0]))
            elif (record := workload.load(key)) is None:
                reply.not_found.append(key)
            else:
                reply.records[key].CopyFrom(record)
        await workload.linger("load", request.keys)
        for record in reply.records.values():
            self._history.values[record.value].loaded_until = monotonic()
        return reply

    async def Store(self, request, context):
        workload, reply = self.workloads[request.namespace], origin_pb2.StoreResponse()
        await workload.linger("write", request.records)
        for key, record in request.records.items():
            reply.versions[key] = 0
            if tags := workload.store(key, record):
                reply.tags[key].names.extend(tags)
        await workload.linger("answer", request.records)
        return reply
