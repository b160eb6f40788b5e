from itertools import count

import grpc

from pannier.v1 import cache_pb2 as pb
from pannier_sidecar.rpc.transport import PREFIX_BYTES, frame
from tests.support.sidecar import NAMESPACE, TIMEOUT


def read(read_id, key, timeout_ms=0, traceparent="", **fields):
    request = pb.GetRequest(**{"namespace": NAMESPACE, "key": key, **fields})
    return pb.StreamRead(
        id=read_id, request=request, timeout_ms=timeout_ms, traceparent=traceparent
    )


def encode(*reads, cancel=()):
    return frame(pb.GetStreamRequest(reads=reads, cancelled_ids=cancel).SerializeToString())


def answers_in(body):
    answers = []
    while body:
        end = PREFIX_BYTES + int.from_bytes(body[1:PREFIX_BYTES])
        answers += pb.GetStreamResponse.FromString(bytes(body[PREFIX_BYTES:end])).answers
        body = body[end:]
    return answers


class ReadStream:
    """A GetStream call on grpcio's client."""

    def __init__(self, stub, **options):
        self.call = stub.GetStream(timeout=TIMEOUT, **options)
        self.answers = {}
        self._ids = count(1_000_000)

    async def send(self, *reads, cancel=()):
        await self.call.write(pb.GetStreamRequest(reads=reads, cancelled_ids=cancel))

    async def answer(self, read_id):
        while read_id not in self.answers:
            message = await self.call.read()
            assert message is not grpc.aio.EOF
            for answer in message.answers:
                assert answer.id not in self.answers
                self.answers[answer.id] = answer.response
        return self.answers.pop(read_id)

    async def get(self, key, **fields):
        await self.send(read(read_id := next(self._ids), key, **fields))
        return await self.answer(read_id)
