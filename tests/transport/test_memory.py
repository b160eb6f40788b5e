import asyncio
import gc

from pannier.v1 import cache_pb2 as pb
from pannier_sidecar.rpc.transport.sender import Sender
from tests.support.sidecar import NAMESPACE
from tests.support.waiting import eventually
from tests.transport.raw_client import RawClient


def senders():
    return sum(type(each) is Sender for each in gc.get_objects())


async def test_unsent_replies_are_freed_as_their_connection_ends(world):
    """The budget stops counting them then, so they must not wait for the collector."""
    sidecar = await world.sidecar()
    await sidecar.call("Set", key="key", record={"value": bytes(500_000)})
    request = pb.GetRequest(namespace=NAMESPACE, key="key").SerializeToString()

    def ask_and_leave():
        with RawClient(sidecar.address, window=0) as client:
            for _ in range(40):
                body = b"\0" + len(request).to_bytes(4) + request
                client.begin(body, path="/pannier.v1.CacheService/Get")
            client.sync()
            return senders()

    gc.collect()
    gc.disable()
    try:
        before = senders()
        assert await asyncio.to_thread(ask_and_leave) == before + 1
        await eventually(lambda: senders() == before, within=5)
    finally:
        gc.enable()
