"""Lets the fleet end the old value of a key whose writer died in the middle of a Set.

1. A sidecar writes v2 to the origin.
2. It is killed before it invalidates the key.
3. Every other sidecar goes on serving v1.

So a writer records each write in Redis before step 1, and removes the record after its
invalidation. The others invalidate the key of any record whose writer has stopped its heartbeats.
"""

import asyncio
import random
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress

from pannier_sidecar.cache.namespace import Cache
from pannier_sidecar.cache.ports import Invalidation, Unavailable
from pannier_sidecar.cache.write import may_yet_land
from pannier_sidecar.fleet.log.entries import new_nonce
from pannier_sidecar.fleet.log.follower import Follower
from pannier_sidecar.fleet.log.writer import Writer
from pannier_sidecar.fleet.redis.manager import ConnectionManager
from pannier_sidecar.fleet.redis.scripts import Script

BEGIN_WRITE = Script("begin_write")
ABANDONED_WRITES = Script("abandoned_writes")
# As shares of D: a writer that has missed two heartbeats counts as gone, and is looked for often.
SILENCE, INTERVAL = 1 / 2, 1 / 4
# With more members than this, each looks less often, so that Redis's load stays the same.
MOST_LOOKING_AT_FULL_RATE = 4


class OriginWrites:
    def __init__(
        self,
        cache: Cache,
        member: str,
        connections: ConnectionManager,
        follower: Follower,
        writer: Writer,
    ) -> None:
        self._cache = cache
        self._member = member
        self._connections = connections
        self._follower = follower
        self._writer = writer
        self._delay = cache.context.trust.delay
        self._silence_ms = int(SILENCE * self._delay * 1000) + 1

    async def begin(self, namespace: str, key: str, seconds: float) -> AbstractContextManager[None]:
        try:
            session = self._connections.session()
            text = f"{int(seconds * 1000)} {self._member} {new_nonce()} {namespace} {key}"
            writes = session.keys.control("writes")
            name = await session.main.run(BEGIN_WRITE, (writes,), text, self._silence_ms)
        except Unavailable:
            return nullcontext()  # Trouble in Redis does not keep a write from its origin.
        return _unless_it_may_land(lambda: session.main.call("ZREM", writes, name))

    async def run(self) -> None:
        while True:
            sharers = max(self._follower.member_count / MOST_LOOKING_AT_FULL_RATE, 1)
            await asyncio.sleep(INTERVAL * self._delay * sharers * random.uniform(0.5, 1))
            if any(each.store.origin is not None for each in self._cache.namespaces.values()):
                with suppress(Unavailable):
                    while await self._invalidate_abandoned():
                        pass

    async def _invalidate_abandoned(self) -> bool:
        session = self._connections.session()
        keys = session.keys.control("writes"), session.keys.members
        delay_ms = int(self._delay * 1000)
        names = await session.main.run(ABANDONED_WRITES, keys, self._silence_ms, delay_ms)
        for name in names:
            with suppress(ValueError):
                *_, namespace, key = name.decode().split(" ", 5)
                self._writer.submit(Invalidation(namespace, (key,), source="set"))
        return bool(names)


@contextmanager
def _unless_it_may_land(remove_record: Callable[[], object]) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        if not may_yet_land(error):
            remove_record()
        raise
    remove_record()
