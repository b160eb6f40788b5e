"""The servicer that both transports run. As a program: KIND ADDRESS..., until stdin closes."""

import asyncio
import functools
import json
import math
import resource
import sys
import zlib
from collections import defaultdict

import grpc
import uvloop

from pannier_sidecar.rpc.servicer import servicer_methods
from pannier_sidecar.rpc.transport import (
    PREFIX_BYTES,
    Method,
    StatusError,
    create_server,
    frame,
    parse_request,
)

pb, services = grpc.protos_and_services("tests/transport/interop.proto")

MAX_MESSAGE_BYTES = 2 << 20
UNARY = "/interop.Interop/Unary"
DIRECT = "/interop.Interop/Direct"
HIT = b"hit"
CODES = {code.value[0]: code for code in grpc.StatusCode}
parse = functools.partial(parse_request, pb.Request.FromString)


class Interop:
    def __init__(self):
        self.gates = defaultdict(pb.Gate)
        self.opened = defaultdict(asyncio.Event)
        self.changed = asyncio.Event()

    async def unary(self, framed, now, stream):
        request = parse(framed[PREFIX_BYTES:])
        await self.obey(request)
        reply = pb.Reply(
            payload=bytes(sum(request.reply_sizes)),
            received_bytes=len(request.payload),
            received_crc=zlib.crc32(request.payload),
            seconds_left=stream.deadline - now if stream.deadline < math.inf else 0,
        )
        stream.send(frame(reply.SerializeToString()))

    def direct(self, framed, now, responder):
        request = pb.Request.FromString(framed[PREFIX_BYTES:])
        if request.crash:
            raise ValueError("asked to crash")

        def answer(_=None):
            if request.status_code:
                responder.fail(request.status_code, request.status_message)
                return
            reply = pb.Reply(
                payload=bytes(sum(request.reply_sizes)),
                received_bytes=len(request.payload),
                received_crc=zlib.crc32(request.payload),
                seconds_left=responder.deadline - now if responder.deadline < math.inf else 0,
            )
            responder.send(frame(reply.SerializeToString()))

        def count_cancellation():
            gate.cancelled += 1
            self.changed.set()

        if not request.gate:
            answer()
            return
        gate = self.gates[request.gate]
        gate.arrived += 1
        self.changed.set()
        responder.on_cancel = count_cancellation
        # It answers cancelled calls too, which the transport must ignore.
        asyncio.ensure_future(self.opened[request.gate].wait()).add_done_callback(answer)

    async def upload(self, _, now, stream):
        reply = pb.Reply()
        async for message in stream:
            request = parse(message)
            await self.obey(request)
            reply.received_bytes += len(request.payload)
            reply.received_crc = zlib.crc32(request.payload, reply.received_crc)
        stream.send(frame(reply.SerializeToString()))

    async def Download(self, request):
        for size in request.reply_sizes:
            self.gates[request.counter].replies += 1
            yield pb.Reply(payload=bytes(size))
        await self.obey(request)

    async def duplex(self, _, now, stream):
        async for message in stream:
            request = parse(message)
            for size in request.reply_sizes:
                reply = pb.Reply(payload=bytes(size), received_crc=zlib.crc32(request.payload))
                await stream.write([reply.SerializeToString()])
            await self.obey(request)

    async def Open(self, request):
        self.opened[request.name].set()
        return self.gates[request.name]

    async def Observe(self, request):
        gate = self.gates[request.name]
        while gate.arrived < request.arrived or gate.cancelled < request.cancelled:
            self.changed.clear()
            await self.changed.wait()
        return gate

    async def obey(self, request):
        if request.gate:
            gate = self.gates[request.gate]
            gate.arrived += 1
            self.changed.set()
            try:
                await self.opened[request.gate].wait()
            except asyncio.CancelledError:
                gate.cancelled += 1
                self.changed.set()
                raise
        if request.crash:
            raise ValueError("asked to crash")
        if request.status_code:
            raise StatusError(request.status_code, request.status_message)


@functools.cache
def hit_reply(size):
    return frame(pb.Reply(payload=bytes(size), from_shortcut=True).SerializeToString())


def shortcut(request, now):
    if not request.startswith(pb.Request(payload=HIT).SerializeToString(), PREFIX_BYTES):
        return None
    return hit_reply(sum(pb.Request.FromString(request[PREFIX_BYTES:]).reply_sizes))


def make_server(kind):
    interop = Interop()
    service = pb.DESCRIPTOR.services_by_name["Interop"]
    methods = {
        "Unary": Method(interop.unary, shortcut, awaits=True),
        "Direct": Method(interop.direct, shortcut),
        "Upload": Method(interop.upload, awaits=True, streams_requests=True),
        "Duplex": Method(interop.duplex, awaits=True, streams_requests=True, streams_replies=True),
        **servicer_methods(service, interop),
    }
    server = create_server(kind, MAX_MESSAGE_BYTES)
    server.add_service(service.full_name, methods)
    return server


def allow_many_sockets():
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 8192), hard))


async def main(kind, *addresses):
    allow_many_sockets()
    server = make_server(kind)
    print(json.dumps(await server.start(addresses)), flush=True)
    sys.stdout = sys.stderr
    await asyncio.to_thread(sys.stdin.read)
    await server.stop(0)


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
