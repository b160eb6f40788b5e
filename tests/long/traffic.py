"""The soak's mix of calls, and the origin that answers them."""

import asyncio
import zlib
from collections import Counter
from contextlib import suppress
from random import Random

import grpc
from aiohttp import web

from pannier.v1 import cache_pb2 as pb
from pannier.v1.cache_pb2_grpc import CacheServiceStub
from tests.support.sidecar import NAMESPACE

ASIDE = "aside"
HOT_KEYS = 200
TAGS = 500
SIZES = (0, 100, 100, 1000, 1000, 4000, 4000, 30_000)


def value_of(key):
    return key.encode() + bytes(SIZES[zlib.crc32(key.encode()) % len(SIZES)])


def tag_of(key):
    return f"tag{zlib.crc32(key.encode()) % TAGS}"


async def answer(request):
    key = request.match_info["key"]
    if key.startswith("slow"):
        await asyncio.sleep(0.2)
    status = {"gone": 404, "fail": 500}.get(key[:4], 200)
    return web.Response(status=status, body=value_of(key), headers={"Cache-Tag": tag_of(key)})


class Traffic:
    """Each public coroutine named in WEIGHTS is one thing that an application does."""

    def __init__(self, pods, seed):
        self.pods = pods
        self.random = Random(seed)
        self.done = Counter()
        self.failed = Counter()
        self.is_redis_troubled = False
        self._fresh_keys = 0
        self._token = ""

    async def run(self, seconds, rate):
        loop = asyncio.get_running_loop()
        began = loop.time()
        async with asyncio.TaskGroup() as group:
            for tick in range(int(seconds * 10)):
                await asyncio.sleep(began + tick / 10 - loop.time())
                for act in self.random.choices(*zip(*WEIGHTS.items(), strict=True), k=rate // 10):
                    group.create_task(self._try(act, self.random.choice(self.pods)))

    async def _try(self, act, pod):
        was_troubled = self.is_redis_troubled
        try:
            await act(self, pod)
            self.done[act.__name__] += 1
        except grpc.aio.AioRpcError as error:
            is_excused = was_troubled or self.is_redis_troubled
            if is_excused and error.code() == grpc.StatusCode.UNAVAILABLE:
                self.done["refused while Redis was away"] += 1
            else:
                self.failed[f"{act.__name__}: {error.code().name} {error.details()}"] += 1

    def _hot(self):
        return f"hot{self.random.randrange(HOT_KEYS)}"

    def _fresh(self, kind="cold"):
        """Never used before, so that whatever is kept for each key shows as growth."""
        self._fresh_keys += 1
        return f"{kind}{self._fresh_keys}"

    def _recent(self):
        return f"cold{self._fresh_keys - self.random.randrange(2000)}"

    def _check(self, key, reply):
        if reply.outcome == pb.OUTCOME_FOUND and reply.value != value_of(key):
            self.failed["a wrong value"] += 1

    async def _read(self, pod, key, **fields):
        self._check(key, reply := await pod.get(key, **fields))
        return reply

    async def hit(self, pod):
        await self._read(pod, self._hot(), want_reuse=self.random.random() < 0.3)

    async def miss(self, pod):
        await self._read(pod, self._fresh(self.random.choice(["cold"] * 9 + ["gone"])))

    async def read_from_redis(self, pod):
        await self._read(pod, self._recent(), consistency_token=self._token)

    async def get_many(self, pod):
        keys = [*(self._hot() for _ in range(20)), self._recent(), self._fresh("fail")]
        for key, reply in zip(keys, await pod.get_many(keys), strict=True):
            self._check(key, reply)

    async def stampede(self, _):
        key = self._fresh("slow")
        await asyncio.gather(*(self._read(pod, key) for pod in self.pods * 2))

    async def cancel(self, pod):
        call = pod.stub.Get(pb.GetRequest(namespace=NAMESPACE, key=self._fresh("slow")))
        await asyncio.sleep(0.05)
        call.cancel()

    async def run_out_of_time(self, pod):
        try:
            await pod.get(self._fresh("slow"), timeout=0.05)
        except grpc.aio.AioRpcError as error:
            # A load that would have to queue past its deadline is refused at once.
            is_refused = "before the call's deadline" in error.details()
            if error.code() != grpc.StatusCode.DEADLINE_EXCEEDED and not is_refused:
                raise

    async def load_aside(self, pod):
        key = self.random.choice([self._hot, self._fresh])()
        reply = await self._read(pod, key, namespace=ASIDE, want_lease=True)
        if reply.lease:
            record = {"value": value_of(key), "tags": [tag_of(key)]}
            await pod.call("Fill", namespace=ASIDE, key=key, lease=reply.lease, record=record)

    async def abandon_lease(self, pod):
        key = self._fresh()
        await pod.get(key, namespace=ASIDE, want_lease=True)
        if self.random.random() < 0.3:
            await self.random.choice(self.pods).get(key, namespace=ASIDE, want_lease=True)

    async def set(self, pod):
        key = self.random.choice([self._hot, self._fresh])()
        record = {"value": value_of(key), "version": self._fresh_keys + 1}
        self._token = (
            await pod.call("Set", namespace=ASIDE, key=key, record=record)
        ).consistency_token

    async def invalidate_keys(self, pod):
        gone = self._fresh()
        await pod.invalidate(self._hot(), gone, min_versions={gone: 1})
        await pod.invalidate(self._hot(), namespace=ASIDE)

    async def invalidate_tags(self, pod):
        await pod.invalidate(tags=[tag_of(self._hot()), self._fresh("tag")])

    async def invalidate_all(self, pod):
        await pod.invalidate(namespace=self.random.choice([NAMESPACE, ASIDE]), all=True)

    async def purge(self, pod):
        await pod.invalidate(self._hot(), wait_for_fleet=True)

    async def prewarm(self, pod):
        await pod.prewarm([self._fresh() for _ in range(10)], fleet=True)

    async def reconnect(self, pod):
        """A new client reads, watches, and leaves with a load and the watch under way."""
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
        async with grpc.aio.insecure_channel(pod.address, options) as channel:
            stub = CacheServiceStub(channel)
            await stub.Watch(pb.WatchRequest(namespace=NAMESPACE)).read()
            with suppress(TimeoutError):
                async with asyncio.timeout(0.05):
                    await stub.Get(pb.GetRequest(namespace=NAMESPACE, key=self._fresh("slow")))


WEIGHTS = {
    Traffic.hit: 500,
    Traffic.miss: 150,
    Traffic.read_from_redis: 80,
    Traffic.get_many: 20,
    Traffic.stampede: 10,
    Traffic.cancel: 20,
    Traffic.run_out_of_time: 10,
    Traffic.load_aside: 80,
    Traffic.abandon_lease: 20,
    Traffic.set: 40,
    Traffic.invalidate_keys: 30,
    Traffic.invalidate_tags: 10,
    Traffic.invalidate_all: 0.2,
    Traffic.purge: 5,
    Traffic.prewarm: 2,
    Traffic.reconnect: 10,
}
